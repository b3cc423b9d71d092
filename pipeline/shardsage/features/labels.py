"""From the user's labels to training targets, and from a model's outputs back to the user's labels."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.features.encoders import Encoder, check_columns, phases
from shardsage.features.questions import Asked, Questions
from shardsage.job.tables import LabelKind
from shardsage.sampling.splits import member_rows, rows_in
from shardsage.sampling.times import Times, pair_keys
from shardsage.storage.records import Record
from shardsage.store.cache import Artifact, Store
from shardsage.store.csr import CSR, extend_frontier, offsets_of
from shardsage.store.files import ragged, vectors
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Split

MAX_CLASSES = 20_000
MAX_FLOAT_CLASSES = 100  # whole numbers stored as floats, as pandas stores integers with nulls
NO_CHANCE = -1e4  # as a logit
_MAX_DEVIATIONS = 1e15  # of a label from the training mean; beyond it, squared errors overflow float32
_COMMON_CLASS, _RARE_LABELS = 0.9, 0.05  # shares beyond which a head starts from the base rates
_HOMOPHILY_NODES, _HOMOPHILY_FANOUT, _HOMOPHILY_EDGES = 10_000, 100, 20


class Labels(Record):
    """How one of a model's heads relates to its questions and their labels. Fitted on training rows alone."""

    table: str | None = None
    """The name of its entry under `labels`. None for the label of a node table."""
    node_type: str
    other_type: str | None = None
    """Of a pair's second end."""
    dated: bool = False
    """Whether each question sees the graph as of its own time."""
    features: dict[str, Encoder] = {}
    """The row's own, in input order."""
    cycles: list[float] = []
    """The periods, such as a day, within which the head reads a question's time after those features."""
    task: LabelKind
    value_type: str
    """The Arrow type of one label value."""
    values: list[bool | int | float | str] = []
    """The label that each output stands for."""
    indicators: int = 0
    """If not zero, a label is a vector of this many zeros and ones, not a list of values."""
    mean: float = 0.0
    std: float = 1.0
    """A regression model predicts (label − mean) / std."""
    prior: list[float] = []
    """Where labels are rare: the logits of the base rates, from which training starts."""
    never_empty: bool = False
    """Whether every training row has at least one of its several labels. So then has every prediction."""

    @property
    def types(self) -> list[str]:
        return [self.node_type, *filter(None, [self.other_type])]

    @property
    def _key(self) -> str:
        return f"labels.{self.table}" if self.table else f"nodes.{self.node_type}"

    @property
    def width(self) -> int:
        """Of a question's own inputs."""
        return sum(encoder.width for encoder in self.features.values()) + 2 * len(self.cycles)

    @property
    def in_batches(self) -> bool:
        """Whether a question sees less than the published embeddings do, and so needs its own."""
        return self.dated or bool(self.other_type)

    @property
    def reads_embedding_alone(self) -> bool:
        return not (self.in_batches or self.features)

    def asked(self, ends: Array, times: Array, features: Array | None) -> Asked:
        """`features` are the rows' own, encoded."""
        if self.cycles:
            on_circles = phases(self.cycles, times).astype(np.float32)
            features = on_circles if features is None else np.hstack([features, on_circles])
        return Asked(ends, self._seeing(ends, times), features)

    def _seeing(self, ends: Array, times: Array) -> Times | None:
        """What these questions may see. A pair without a time never sees an edge between its two ends."""
        if not self.in_batches:
            return None
        undated = np.isnan(times := times if self.dated else np.full(len(times), np.nan))
        without = pair_keys(*ends) * undated if self.other_type and undated.any() else None
        return Times(times, own_instant=not self.table, without=without)

    @property
    def is_binary(self) -> bool:
        return self.task == "classes" and self.outputs == 2

    @property
    def common_class(self) -> int | None:
        """The one that nearly all training rows have, if any."""
        return int(np.argmax(self.prior)) if self.prior and self.task == "classes" else None

    @property
    def outputs(self) -> int:
        return self.indicators or len(self.values) or 1

    @property
    def _vocabulary(self) -> pa.Array:
        return pa.array(self.values, pa.type_for_alias(self.value_type))

    def encode(self, labels: pa.Array) -> dict[str, pa.Array]:
        """The columns that `targets` reads. Lists of values stay lists, as there may be 20,000 values."""
        if not len(labels):  # a column of nulls may have any type
            kind = pa.type_for_alias(self.value_type)
            labels = pa.array([], pa.large_list(kind) if self.task == "multilabel" else kind)
        try:
            if self.task == "regression":
                return {
                    "target": pa.array(self._standardized(labels.cast(pa.float64(), safe=False).to_numpy()))
                }
            if self.task == "classes":
                return {"target": pa.array(self._indices(labels))}
            if self.indicators:
                flags = labels.flatten().cast(pa.uint8()).to_numpy()
                return {"target": vectors(flags.reshape(len(labels), self.indicators))}
            lists = CSR(offsets_of(pc.list_value_length(labels).to_numpy()), self._indices(labels.flatten()))
            known = lists.where(lists.nodes >= 0)
            return {"neighbors": ragged(known.offsets, known.nodes)}
        except (pa.ArrowException, ValueError, AttributeError):
            raise JobError(
                f"The labels of {self._key} ({labels.type}) do not have the form of the model's "
                f"training labels ({self.task}, {self.outputs} outputs, {self.value_type})."
            ) from None

    def targets(self, reader: Reader, table: Artifact, rows: Array) -> Array:
        """int64 [rows] classes, −1 for one unseen in training; uint8 [rows, outputs]; or float32 [rows]."""
        if self.task != "multilabel" or self.indicators:
            return reader.gather(table.column("target"), rows)
        lists, flags = (
            reader.sample(Adjacency(table.table, reader.keys), rows),
            np.zeros((len(rows), self.outputs), np.uint8),
        )
        flags[lists.targets, lists.nodes] = 1
        return flags

    def is_comparable(self, other: "Labels") -> bool:
        """Whether another head predicts the same kind of label, and some of the same values."""
        if (self.task, self.indicators, self.dated) != (other.task, other.indicators, other.dated):
            return False
        return not self.values or bool(set(self.values) & set(other.values))

    def fits(self, other: "Labels", questions: Questions) -> bool:
        """Whether this head can go on learning the questions that `other` was fitted on."""
        try:
            check_columns(questions.key, self.features, questions.stored)
        except JobError:
            return False
        return self.is_comparable(other) and self.values == other.values

    def translated(self, other: "Labels", logits: Array) -> Array:
        """A comparable head's outputs as this one's. A value that it never saw has no chance."""
        if self.task == "regression" and (self.mean, self.std) != (other.mean, other.std):
            shifted = logits.astype(np.float64) * (other.std / self.std) + (other.mean - self.mean) / self.std
            return shifted.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).astype(np.float32)
        if self.values == other.values:
            return logits
        theirs = {value: index for index, value in enumerate(other.values)}
        padded = np.pad(logits, ((0, 0), (0, 1)), constant_values=NO_CHANCE)
        return padded[:, [theirs.get(value, -1) for value in self.values]]

    def _standardized(self, values: Array) -> Array:
        targets = (values - self.mean) / self.std
        if (far := np.abs(targets) > _MAX_DEVIATIONS).any():
            raise JobError(
                f"{self._key}.label holds {values[far][0]:g}, but the training labels are "
                f"{self.mean:g} ± {self.std:g}. Correct it, or use null for a missing label."
            )
        return targets.astype(np.float32)

    def _indices(self, values: pa.Array) -> Array:
        return pc.index_in(values, self._vocabulary).fill_null(-1).to_numpy().astype(np.int64)

    @property
    def columns(self) -> list[str]:
        """The names of the published columns."""
        return list(self.decode(np.zeros((0, self.outputs), np.float32)))

    def chosen(self, logits: Array) -> Array:
        """bool [rows, outputs]: the labels that are predicted, where a row may have several."""
        chosen = logits > 0
        if self.never_empty:
            chosen[np.arange(len(logits)), logits.argmax(axis=1)] = True
        return chosen

    def decode(self, logits: Array) -> dict[str, pa.Array]:
        """The published `prediction` and `score`, and with two classes the greater one's `probability`."""
        if self.task == "regression":
            return {"prediction": pa.array(logits[:, 0].astype(np.float64) * self.std + self.mean)}
        if self.task == "classes":
            best = logits.argmax(axis=1)  # NumPy's max and sum are slow along short rows
            odds = np.exp(logits - np.take_along_axis(logits, best[:, None], axis=1))
            score = 1 / np.einsum("ij->i", odds)
            columns = {"prediction": self._vocabulary.take(best), "score": pa.array(score)}
            return columns | ({"probability": pa.array(odds[:, 1] * score)} if self.is_binary else {})
        chosen, scores = self.chosen(logits), (1 + np.tanh(logits / 2)) / 2
        if self.indicators:
            values = pa.array(chosen.reshape(-1).astype(np.uint8)).cast(pa.type_for_alias(self.value_type))
            chosen = np.ones_like(chosen)
        else:
            values = self._vocabulary.take(np.nonzero(chosen)[1])
        offsets = pa.array(offsets_of(chosen.sum(axis=1)), pa.int32())
        return {
            "prediction": pa.ListArray.from_arrays(offsets, values),
            "score": pa.ListArray.from_arrays(offsets, pa.array(scores[chosen])),
        }


@dataclass(frozen=True)
class _Seen:
    """One part's training labels."""

    kind: pa.DataType
    count: int
    values: Counter[Any]  # cut off past the limit
    flags: Array | int  # if all lists have one length: how many have a value other than zero at each place
    lengths: list[int]  # distinct lengths of lists
    blank: bool  # if they have one length: whether one is all zeros
    mean: float
    std: float


def fit_labels(store: Store, questions: Questions, splits: Column, task: LabelKind | None) -> Labels:
    """Without the encoders of the rows' features."""
    seen = store.map_parts("labels", partial(_see, questions, splits), questions.table.parts)
    counts = np.array([part.count for part in seen])
    key, where, noun = questions.key, f"{questions.key}.label", questions.noun
    if not counts.sum():
        raise JobError(
            f"{where}: no {noun} of the train split has a label. {_where_else(store, questions, splits)}"
        )
    kind, tally = seen[0].kind, Counter[Any]()
    for part in seen:
        tally.update(part.values)
    values = sorted(tally)
    listed = pa.types.is_large_list(kind)
    element = kind.value_type if listed else kind
    if not task and pa.types.is_large_string(element):
        _check_spellings(values, where, f"{key}.task to {'multilabel' if listed else 'classes'}")
    task = task or _guess_task(listed, element, values)
    if listed != (task == "multilabel") or (task == "regression" and pa.types.is_large_string(element)):
        raise JobError(f"{where} holds {kind}, which does not fit the task {task}.")
    value_type = "string" if pa.types.is_large_string(element) else str(element)
    first, *other = questions.stored.types
    labels = partial(
        Labels,
        table=None if questions.own else questions.name,
        node_type=first,
        other_type=next(iter(other), None),
        dated=questions.is_dated,
        task=task,
        value_type=value_type,
    )
    if task == "regression":
        mean, std = _moments(np.array([p.mean for p in seen]), np.array([p.std for p in seen]), counts)
        return labels(mean=mean, std=std or 1.0)
    lengths = {length for part in seen for length in part.lengths}
    if len(lengths) == 1 and set(values) <= {0, 1} and min(lengths) > 1:
        prior = _prior(task, sum(part.flags for part in seen), counts.sum())
        return labels(indicators=min(lengths), prior=prior, never_empty=not any(part.blank for part in seen))
    if listed and pa.types.is_floating(element) and not all(value.is_integer() for value in values):
        raise JobError(f"{where} holds lists of fractions. Regression takes one number for each {noun}.")
    if len(values) > MAX_CLASSES:
        raise JobError(
            f"{where} has more than {MAX_CLASSES:,} distinct values, the limit for classes. "
            f"If it is a quantity, set {key}.task to regression."
        )
    if len(values) < 2 - listed:
        by_time = questions.is_dated and "split" not in questions.stored.attributes
        advice = " They are the oldest four fifths; a split column can choose others." * by_time
        raise JobError(
            f"{where}: all training {noun}s have the same label, so there is nothing to learn.{advice}"
        )
    prior = _prior(task, [tally[value] for value in values], counts.sum())
    return labels(values=values, prior=prior, never_empty=listed and min(lengths) > 0)


def _where_else(store: Store, questions: Questions, splits: Column) -> str:
    """Why training has no labels."""
    if not (rows := sum(questions.stored.rows)):
        return "The table has no rows."
    counts = {split: len(rows_in(store, splits, questions.table, split, labelled=True)) for split in Split}
    found = [
        f"{count:,} in {'no split' if split == Split.NONE else split.name.lower()}"
        for split, count in counts.items()
        if count
    ]
    return f"Its labels are: {', '.join(found)}." if found else f"It is null in all {rows:,} rows."


def _prior(task: LabelKind, counts: Any, rows: int) -> list[float]:
    shares = np.clip(np.array(counts) / rows, 0.5 / rows, 1 - 0.5 / rows)
    if task == "classes":
        return np.log(shares).round(3).tolist() if shares.max() > _COMMON_CLASS else []
    return np.log(shares / (1 - shares)).round(3).tolist() if shares.mean() < _RARE_LABELS else []


def _moments(means: Array, stds: Array | float = 0, counts: Array | None = None) -> tuple[float, float]:
    """The mean and standard deviation of groups together, at a scale where no square overflows or vanishes."""
    _, exponent = np.frexp(np.maximum(np.abs(means), stds).max())
    means, stds = np.ldexp(means, -exponent), np.ldexp(stds, -exponent)
    mean = np.average(means, weights=counts)
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=counts))
    return float(np.ldexp(mean, exponent)), float(np.ldexp(std, exponent))


def _check_spellings(values: list[str], where: str, setting: str) -> None:
    first: dict[str, str] = {}
    for value in values:
        if (other := first.setdefault(normalize("NFKC", value).casefold().strip(" ."), value)) != value:
            raise JobError(
                f"{where} has both {other!r} and {value!r}. Spell them alike or, if they differ, set {setting}."
            )


def _guess_task(listed: bool, element: pa.DataType, values: list[Any]) -> LabelKind:
    if listed:
        return "multilabel"
    if pa.types.is_floating(element) and (
        len(values) > MAX_FLOAT_CLASSES or not all(value.is_integer() for value in values)
    ):
        return "regression"
    return "classes"


def _see(questions: Questions, splits: Column, _: Reader, part: int) -> _Seen:
    labels = questions.table.read(part)["label"].take(member_rows(splits, Split.TRAIN, questions.table, part))
    flags: Array | int = 0
    flat, lengths, blank, mean, std = labels, [], False, 0.0, 0.0
    if pa.types.is_large_list(labels.type):
        flat, lengths = labels.flatten(), pc.list_value_length(labels).unique().to_pylist()
        if len(lengths) == 1 and not pa.types.is_large_string(flat.type):
            rows = np.asarray(flat.cast(pa.bool_()).fill_null(False)).reshape(len(labels), *lengths)
            flags, blank = rows.sum(axis=0), not rows.any(axis=1).all()
    elif len(labels) and not pa.types.is_large_string(labels.type):
        mean, std = _moments(labels.cast(pa.float64(), safe=False).to_numpy())
    counts = flat.drop_null().value_counts()[: MAX_CLASSES + 1].flatten() if len(flat) else ()
    values = Counter(dict(zip(*(column.to_pylist() for column in counts), strict=True)))
    return _Seen(labels.type, len(labels), values, flags, lengths, blank, mean, std)


def is_homophilous(store: Store, edges: Adjacency, labelled: Artifact) -> bool:
    """Whether neighbours share their class well above chance, as they are taken to if labels seldom touch."""
    if len(store.layout.types) > 1:
        return False
    reader, rows = store.reader(), labelled.sample(_HOMOPHILY_NODES, salt("homophily"))
    nodes, classes = (reader.gather(labelled.column(name), rows) for name in ("node", "target"))
    lists = reader.sample(edges, nodes, _HOMOPHILY_FANOUT)
    _, positions = extend_frontier(nodes, lists.nodes)
    both = positions < len(nodes)
    if both.sum() < _HOMOPHILY_EDGES:
        return True
    agreement = np.mean(classes[lists.targets[both]] == classes[positions[both]])
    chance = np.square(np.bincount(classes) / len(classes)).sum()
    return bool(agreement - chance > 0.4 * (1 - chance))
