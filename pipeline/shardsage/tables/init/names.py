"""What columns tend to be called. Patterns match a name's `words`, joined by _."""

import re
from collections.abc import Container
from itertools import chain, count

SOURCES = r"(src|source|from|u|head|start|subject|payer|sender)(_node)?(_?id)?|node_?1"
TARGETS = r"(dst|dest|destination|target|to|v|tail|end|object|payee|receiver)(_node)?(_?id)?|node_?2"
USER = r"(user|customer|member|visitor|account|buyer|viewer|reviewer|listener|player|session|uid)"
ITEM = (
    r"(item|movie|film|product|song|track|book|place|venue|business|article|game|artist|video|"
    r"isbn|sku|asin|title|iid|merchant)"
)
USERS, ITEMS = f"{USER}.*", f"{ITEM}.*"
PEOPLE = f"{USER}|person|employee|client|author"
ACTORS = (
    r"payer|payee|sender|receiver|recipient|buyer|seller|owner|author|creator|follower|followee|friend|"
    r"borrower|lender|assignee|rater|ratee|trustor|trustee|caller|callee|\w+ed_by"
)
KIN = r"parent|manager|supervisor|boss|referrer|referred_by|reports?_to|reply_to"  # mostly of the same table
SYNONYMS = {  # of a column, and of the table that it may then mean
    "user|uid": PEOPLE,
    "item|iid": ITEM,
    "customer|client|member|reviewer|viewer|visitor": "user|person|customer|client",
}
ROLES = rf"{SOURCES}|{TARGETS}|{ACTORS}|{KIN}|node|child|citing|cited"
CODES = r"code|sku|isbn|asin|upc|ean|name|title|email|ref|node"  # keys that do not say of what
MEASURES = r"(n|num|number_of|total|count|avg|max|min)_.*|(.*_)?(qty|amount|price|total|age|year)"
RATINGS = r"(.*_)?(rating|stars|overall)"
WEIGHTS = rf"{RATINGS}|(.*_)?(weight|score|count|plays|playcount|quantity)|w"
TIMES = r"(.*_)?(time|timestamp|date|datetime|ts)(_.*)?|.*_(at|on)"
EVENT_TIMES = r"(.*_)?timestamp(_.*)?|((event|transaction|txn)_)?(time|date|datetime|ts)|created(_.*)?"
LABELS = r"(.*_)?(labels?|class)|target|y|topic"
OUTCOMES = r"(.*_)?(fraud\w*|churn\w*|spam|illicit|anomaly|laundering|malicious|defaulted|bot|outcome)(_flag)?"
ANSWERS = rf"(.*_)?labels?|label_.*|target(_.*)?|y|{OUTCOMES}"
FUTURE = r"(.*_)?(next|future|will)(_.*)?"
AFTERMATH = (
    rf"{OUTCOMES}|{FUTURE}|(.*_)?(chargebacks?|charged_back|disputed?|investigat\w+|verdict|resolution|"
    r"recover(ed|y|ies)|written_off|cancell?(ed|ation))(_.*)?"
)
PAST = r"(.*_)?(prev|previous|past|prior|last|lag\d*)(_.*)?"
FILLERS = rf"is|has|was|will|did|in|of|to|next|days?|\d\w*|labels?|target|y|flag|class|{USER}|{ITEM}"
QUESTIONS = r"(.*_)?(labels?|targets?|tasks?|ground_truth)(_.*)?"  # tables
LINKS = r"(.*_)?(edges?|links?|cites)(_.*)?"  # tables
AS_OF = r"as_?of(_.*)?|(cut_?off|snapshot|prediction|seed)(_.*)?"
BIRTHS = r"dob|(.*_)?(birth\w*|born)(_.*)?"
BEGINNINGS = rf"{BIRTHS}|(.*_)?(creat|sign_?up|signed|join|regist|open|found|releas|launch|since|hire|first)\w*"
ENDINGS = r"(.*_)?(updated|modified|last|closed|deleted|expir\w+|end|ended)(_.*)?"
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
_ID_WORDS = r"(ids?|uuid|guid|key|pk|fk|sk|code|no|nr|number|ref)"
_JOINED = (
    r"(?!(.*_)?(in)?(val|pa|prepa|unpa|gr|hybr|andro|liqu|flu|sol|rap|hum|cov|ac|avo|overb)id$).{3,}"  # userid
)
_PADDING = r"dim|fact|fct|tbl|table|stg|raw|dataset|data"
_PLURALS = {
    r"people$": "person",
    r"(movie|cookie|serie)s$": r"\1",
    r"(?<=..)ies$": "y",
    r"(ss|us|x|ch|sh)es$": r"\1",
    r"(?<=..)(?<![su])s$": "",
}


def words(name: str) -> list[str]:
    """movieId, movie_id, Movie ID and RecBole's movie_id:token alike."""
    name = re.sub(r":(token|float|int|long|double|string)(_seq)?$", "", name)
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def stem(name: str) -> str:
    """What a column or a file is about: movie for movieId, userid and movies.csv alike."""
    kept = [word for word in words(name) if word not in ("id", "ids")]
    return re.sub(r"(?<=...)(id|(?<!s)s)$", "", "_".join(kept))


def is_id(name: str) -> bool:
    return bool(re.fullmatch(rf"(.*_)?{_ID_WORDS}|(id|fk)_.*|.{{3,}}key|{_JOINED}id", "_".join(words(name))))


def singular(name: str) -> str:
    """What a column or a table lists: customer for customerId, o_customerkey and dim_customers alike."""
    kept = [word for word in words(name) if not re.fullmatch(f"{_ID_WORDS}|{_PADDING}", word)]
    kept = kept[1:] if len(kept) > 1 and len(kept[0]) == 1 else kept
    joined = re.sub(rf"^({_JOINED})id$|(?<=...)key$", r"\1", "_".join(kept))
    for plural, one in _PLURALS.items():
        if re.search(plural, joined):
            return re.sub(plural, one, joined)
    return joined


def is_about(name: str, thing: str) -> bool:
    """billing_customer_id and customer are about a customer, but `orders` counts them."""
    is_plural = not is_id(name) and singular(name) != "_".join(words(name))
    own = singular(name)
    return (
        bool(thing)
        and not is_plural
        and (own.endswith(f"_{thing}") or own.replace("_", "") == thing.replace("_", ""))
    )


def unused(name: str, taken: Container[str]) -> str:
    """Fit for a key of the job."""
    name = re.sub(r"[^\w-]+", "_", name).strip("_-")[:90] or "node"
    return next(own for own in chain([name], (f"{name}_{n}" for n in count(2))) if own not in taken)


def is_a(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, "_".join(words(name))))
