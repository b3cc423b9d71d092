"""What columns tend to be called. Patterns match a name's `words`, joined by _."""

import re

SOURCES = r"(src|source|from|u|head|start|subject|payer|sender)(_node)?(_?id)?|node_?1"
TARGETS = r"(dst|dest|destination|target|to|v|tail|end|object|payee|receiver)(_node)?(_?id)?|node_?2"
USERS = r"(user|customer|member|visitor|account|buyer|viewer|reviewer|listener|player|session|uid).*"
ITEMS = (
    r"(item|movie|film|product|song|track|book|place|venue|business|article|game|artist|video|"
    r"isbn|sku|asin|title|iid|merchant).*"
)
RATINGS = r"(.*_)?(rating|stars|overall)"
WEIGHTS = rf"{RATINGS}|(.*_)?(weight|score|count|plays|playcount|quantity)|w"
TIMES = r"(.*_)?(time|timestamp|date|datetime|ts)(_.*)?|.*_(at|on)"
EVENT_TIMES = r"(.*_)?timestamp(_.*)?|((event|transaction|txn)_)?(time|date|datetime|ts)|created(_.*)?"
LABELS = r"(.*_)?(labels?|class)|target|y|topic"
OUTCOMES = r"(.*_)?(fraud\w*|churn\w*|spam|illicit|anomaly|laundering|malicious|defaulted|bot|outcome)(_flag)?"
FLAGS = r"(is|has|was|will)_.*"
SPLITS = r"split|set|subset|fold"
DISPLAYS = r"(.*_)?(title|name)"
IDS = r"(.*_)?(id|url|uuid)"
INDEXES = r"index_level_\d+|unnamed_\d+|index|row|edge(_id)?"
KNOWN = "|".join(
    [
        SOURCES,
        TARGETS,
        USERS,
        ITEMS,
        WEIGHTS,
        TIMES,
        LABELS,
        SPLITS,
        DISPLAYS,
        IDS,
        "node|relation|type|parent|child|follower|followee|friend|citing|cited|author|paper",
    ]
)


def words(name: str) -> list[str]:
    """movieId, movie_id, Movie ID and RecBole's movie_id:token alike."""
    name = re.sub(r":(token|float|int|long|double|string)(_seq)?$", "", name)
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def stem(name: str) -> str:
    """What a column or a file is about: movie for movieId, userid and movies.csv alike."""
    kept = [word for word in words(name) if word not in ("id", "ids")]
    return re.sub(r"(?<=...)(id|(?<!s)s)$", "", "_".join(kept))


def is_a(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, "_".join(words(name))))
