"""The job file's keys for the user's tables."""

import codecs
import operator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from shardsage.errors import suggest
from shardsage.job.section import Added, Columns, Name, Positive, Section

LabelKind = Literal["classes", "multilabel", "regression"]
Kinds = dict[str, Literal["number", "time", "category", "tags", "text"]]
Delimiter = Annotated[str, Field(min_length=1, max_length=4), AfterValidator(lambda d: d.replace("\\t", "\t"))]
Nulls = list[str | int | float]


def _known_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"there is no encoding '{name}'. Try utf-8, cp1252 or utf-16") from None


def _check_features(features: list[str], kinds: Kinds, **answers: str | None) -> None:
    for role, column in answers.items():
        if (column or "").casefold() in map(str.casefold, features):
            raise ValueError(f"'{column}' is the {role}, so it cannot be a feature too")
    for name in set(kinds) - set(features):
        raise ValueError(f"kinds: '{name}' is not among the features. {suggest(name, features)}")
    if len(set(features)) < len(features):
        raise ValueError("a column is listed twice under features")


class TableFile(Section):
    path: str
    """A file, folder, glob, or Delta or Iceberg table, at any fsspec URL. `{run_id}` stands for the run id."""
    columns: Columns = []
    """Names for the columns of text files that have no header."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """Of text files."""
    time_format: str | None = None
    """How times are spelt, such as `%d/%m/%Y`. Needed only where that is ambiguous."""
    delimiter: Annotated[Delimiter | None, Added] = None
    """Between the cells of text files. A space stands for any white space. Default: found from the header."""
    quote: Annotated[str | None, Added, Field(pattern=r"^[!-~]?$")] = None
    """Around a cell that holds the delimiter. `""` if quotes are ordinary characters. Default: `"`."""
    escape: Annotated[str | None, Added, Field(pattern=r"^[!-~]$")] = None
    """Before a quote within quotes. Default: another quote or, if only that fits, `\\`."""
    decimal: Annotated[Literal[".", ","] | None, Added] = None
    """The decimal mark of numbers in text. Needed only where that is ambiguous."""
    null_values: Annotated[Nulls | dict[str, Nulls] | None, Added] = None
    """More values that stand for a missing one, in any format: `[unknown]`, or by column, `{label: [-1]}`."""
    adjacency: Annotated[bool | None, Added] = None
    """Whether each line of a text file is a source followed by all its destinations."""

    def nulls_of(self, column: str) -> Nulls:
        nulls = self.null_values or []
        if isinstance(nulls, dict):
            return [null for name, own in nulls.items() if name.casefold() == column.casefold() for null in own]
        return nulls


class NodeTable(TableFile):
    id: str = "id"
    """The column of ids: whole numbers, strings, UUIDs or bytes, unique within the type."""
    features: Columns = []
    """Columns of numbers, booleans, vectors, times, categories, tags or text. Without any: degree features."""
    kinds: Kinds = {}
    """By feature: `number`, `time`, `category`, `tags` or `text`, where the guess from its values is wrong."""
    label: str | None = None
    """The column to predict: short for a `labels` entry on this table, under the type's name."""
    task: LabelKind | None = None
    """What the label is. Default: lists are `multilabel`, fractions `regression`, the rest `classes`."""
    split: str | None = None
    """A column of `train`, `val`, `test` or null. Without it, 10% each are held out for val and test."""
    timestamp: str | None = None
    """When the node came to be, and so the time of its `label`'s question."""
    display: str | None = None
    """A column, such as the title, that `similar` shows beside each id."""

    @model_validator(mode="after")
    def _no_leak(self) -> Self:
        _check_features(self.features, self.kinds, label=self.label, split=self.split)
        return self


class EdgeTable(TableFile):
    src: str = "src"
    """The column of source ids."""
    dst: str = "dst"
    """The column of destination ids."""
    src_type: Name | None = None
    """The sources' node type. Needed with several node types."""
    dst_type: Name | None = None
    """The destinations' node type. Needed with several node types."""
    directed: bool = False
    """If true, messages flow from `src` to `dst` only."""
    weight: str | None = None
    """A column of weights, zero or more. An edge of weight zero carries no message."""
    timestamp: str | None = None
    """A column of times or numbers. With it or `features`, each row is an event, and repeats stay apart."""
    features: Annotated[Columns, Field(exclude_if=operator.not_)] = []
    """Columns that describe an event, of the same kinds as a node's. `attention` reads them."""
    kinds: Annotated[Kinds, Field(exclude_if=operator.not_)] = {}
    """As for nodes."""
    split: str | None = None
    """A column of `train`, `val`, `test` or null. `val` and `test` edges never carry messages."""
    unknown_nodes: Literal["error", "drop", "add"] = "error"
    """What to do with an edge whose end is not in its node table. Added nodes have average features."""
    min_weight: Positive | None = None
    """Link training predicts only edges of this weight or more. The others still carry messages."""
    messages: bool = True
    """`false` for a table of pairs that is only there to be predicted."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_features(self.features, self.kinds, split=self.split)
        if self.min_weight and not self.weight:
            raise ValueError("min_weight needs a weight column")
        return self


class LabelTable(TableFile):
    """Each row is a question, about a node or about a pair."""

    id: str | None = None
    """Questions about nodes: the column of their ids. Default: `id`."""
    type: Name | None = None
    """Their node type. Needed with several node types."""
    src: str | None = None
    """Questions about pairs: the column of the first ends' ids. Default: `src`."""
    dst: str | None = None
    """The same for the second ends. Default: `dst`."""
    src_type: Name | None = None
    """The first ends' node type. Needed with several node types."""
    dst_type: Name | None = None
    """The same for the second ends."""
    label: str = "label"
    """The column to predict. A row with a null label is predicted, and not trained on."""
    task: LabelKind | None = None
    """As for nodes."""
    timestamp: str | None = None
    """When the question is asked. It sees only the nodes and edges that are dated strictly before."""
    split: str | None = None
    """A column of `train`, `val`, `test` or null. Without it, 10% each are held out: the newest, if dated."""
    features: Columns = []
    """The row's own columns that the answer may use, of the same kinds as a node's."""
    kinds: Kinds = {}
    """As for nodes."""
    keep: Columns = []
    """Columns that are copied into the predictions, such as a payment's own id."""
    unknown_nodes: Literal["error", "drop", "add"] = "error"
    """What to do with a row whose id is not in its node table. Added nodes have average features."""

    @property
    def ends(self) -> dict[str, tuple[str, str | None]]:
        """The column and the node type of each end, by its name in the predictions."""
        if self.src or self.dst or self.src_type or self.dst_type:
            return {"src": (self.src or "src", self.src_type), "dst": (self.dst or "dst", self.dst_type)}
        return {"id": (self.id or "id", self.type)}

    @property
    def kept(self) -> dict[str, str]:
        """The other columns that are copied, by their names in the predictions."""
        return ({"timestamp": self.timestamp} if self.timestamp else {}) | {name: name for name in self.keep}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_features(self.features, self.kinds, label=self.label, split=self.split)
        if len(self.ends) == 2 and (self.id or self.type):
            raise ValueError("name id and type for questions about nodes, or src and dst for pairs, not both")
        for name in {*self.ends, "timestamp", "prediction", "score", "probability"} & set(self.keep):
            raise ValueError(f"keep: the predictions have a column '{name}' of their own")
        return self
