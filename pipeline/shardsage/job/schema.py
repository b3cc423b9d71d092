"""Every key of the job file. `None` means that shardsage chooses from the data (train/defaults.py)."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shardsage.errors import suggest

MAX_FANOUT_PRODUCT = 1_000_000
MAX_SHARDS = 16_384

Aggregator = Literal["mean", "gcn", "pool", "meanpool", "lstm"]
Normalize = Literal["end", "each", "none"]
Objective = Literal["supervised", "unsupervised", "joint"]
Task = Literal["classes", "multilabel", "regression"]
Schedule = Literal["cosine", "exponential", "constant"]
Precision = Literal["auto", "fp32", "bf16"]

# Type and relation names become folder names.
Name = Annotated[str, Field(pattern=r"^[^\W_][\w.-]*$", max_length=100)]
Columns = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])]
Count = Annotated[int, Field(ge=1, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return {} if data is None else data


class NodeTable(Section):
    path: str
    """A Parquet file, a folder or a glob; any fsspec URL."""
    id: str = "id"
    """The column of ids: integers or strings, unique within the type."""
    features: Columns = []
    """Columns of numbers, booleans or vectors. Without any, nodes get degree features."""
    label: str | None = None
    """The column to predict. Rows with a null label are skipped."""
    task: Task | None = None
    """What the label is. Default: lists are `multilabel`, fractions `regression`, the rest `classes`."""
    split: str | None = None
    """A column of `train`, `val`, `test` or null. Without it, 10% each are held out for val and test."""
    timestamp: str | None = None
    """Without a `split`, the newest nodes by this column are the ones held out."""

    @model_validator(mode="after")
    def _no_leak(self) -> Self:
        for role in ("label", "split"):
            if getattr(self, role) in self.features:
                raise ValueError(f"'{getattr(self, role)}' is the {role}, so it cannot be a feature too")
        if len(set(self.features)) < len(self.features):
            raise ValueError("a column is listed twice under features")
        return self


class EdgeTable(Section):
    path: str
    """A Parquet file, a folder or a glob; any fsspec URL."""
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
    """A column of times or numbers."""
    split: str | None = None
    """A column of `train`, `val`, `test` or null. `val` and `test` edges never carry messages."""
    unknown_nodes: Literal["error", "drop", "add"] = "error"
    """What to do with an edge whose end is not in its node table. Added nodes have average features."""


class GraphSettings(Section):
    shards: Annotated[Count, Field(le=MAX_SHARDS)] | None = None
    """Default: one per 128 MB of graph, at least 4, fixed by the first ingest."""
    access: Literal["auto", "remote"] = "auto"
    """`auto` maps the shards on the reader's host; `remote` sends every read through the shard actors."""
    id_salt: int = 0
    """Changes the hash of ids. Needed only if ingest reports two string ids with one hash."""


class ModelSettings(Section):
    kind: Literal["graphsage"] = "graphsage"
    """The method."""
    aggregator: Aggregator | None = None
    """How a node sums up its neighbours. Default: `mean`."""
    fanouts: Annotated[list[Count], Field(min_length=1, max_length=16)] | None = None
    """Neighbours drawn per hop, outward from the target; one layer each. Default: `[10, 25]`."""
    dim: Annotated[Count, Field(le=8192)] | None = None
    """The width of every layer and of the embeddings. Default: 256."""
    normalize: Normalize | None = None
    """Scale to unit length after the last layer (`end`, the default), after `each`, or never."""
    dropout: Share | None = None
    """On hidden layers. Default: more with fewer labels."""
    input_dropout: Share | None = None
    """On the features. Default: more with fewer labels per feature."""
    layer_norm: bool | None = None
    """Layer normalisation in hidden layers. Default: chosen from the data."""
    residual: bool | None = None
    """Add each layer's input to its output, where the widths match. Default: from three layers up."""
    replace: bool = False
    """Draw exactly the fanout, with replacement. Otherwise a node with few neighbours uses each once."""
    weighted: bool = True
    """Draw and average neighbours by edge weight, where the edges have one."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if (product := math.prod(self.fanouts or ())) > MAX_FANOUT_PRODUCT:
            raise ValueError(f"the fanouts multiply to {product:,}; the limit is {MAX_FANOUT_PRODUCT:,}")
        return self


class TrainSettings(Section):
    objective: Objective | None = None
    """Default: `supervised` with a label, else `unsupervised`."""
    epochs: Count | None = None
    """Passes over the training examples. Default: more for small data."""
    max_steps: Count | None = None
    """Stop after this many steps, even within an epoch: training on a sample of a large graph."""
    batch_size: Annotated[Count, Field(le=2**20)] | None = None
    """Examples per step, over all workers together. Default: up to 1,024."""
    workers: Count | None = None
    """DDP processes. The model does not depend on their number. Default: what the cluster and batch allow."""
    patience: Count | Literal["auto"] | None = "auto"
    """Stop after this many epochs without a better validation score. `null` never stops early."""
    learning_rate: Positive | None = None
    """AdamW's peak rate. Default: chosen from the objective and the data."""
    schedule: Schedule = "cosine"
    """How the rate decays after its warm-up."""
    warmup: Share = 0.02
    """The share of steps over which the rate rises from zero."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """AdamW's decay. Default: more with fewer labels."""
    inductive: bool = False
    """Hide `val` and `test` nodes, and their edges, from training."""
    walk_length: Annotated[Count, Field(le=100)] = 5
    """Without labels: a node is paired with one up to this many random steps away."""
    negatives: Annotated[Count, Field(le=2**16)] | None = None
    """Negatives shared by a batch, drawn by degree^0.75. Default: 20."""
    temperature: Positive | None = None
    """Inner products are divided by this in the loss. The GraphSAGE paper has 1."""
    walk_weight: Positive = 0.1
    """`joint`: the weight of the walk loss beside the label loss."""
    precision: Precision = "auto"
    """Of matrix products, in training and inference. `auto` is bf16 where the hardware has it."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30
    """The time between checkpoints."""


class EmbedSettings(Section):
    neighbors: Literal["all", "sampled"] = "all"
    """`sampled` keeps the fanout's worth of neighbours, the same ones every night."""
    dtype: Literal["float32", "float16"] = "float32"
    """Of the published vectors."""


class Job(Section):
    """A shardsage job."""

    workdir: str
    """Where the graph store, models and embeddings go. Relative paths start at the job file."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The same job and seed give the same embeddings."""
    nodes: dict[Name, NodeTable] = {}
    """Node tables by type name. A type without a table consists of the ids seen in edges."""
    edges: Annotated[dict[Name, EdgeTable], Field(min_length=1)]
    """Edge tables by relation name."""
    graph: GraphSettings = GraphSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    embed: EmbedSettings = EmbedSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.edges:
            self.end_types(name)
        labelled = [name for name, table in self.nodes.items() if table.label]
        if len(labelled) > 1:
            raise ValueError(f"only one node type may have a label, but {' and '.join(labelled)} do")
        if self.train.objective in ("supervised", "joint") and not labelled:
            raise ValueError(f"train.objective is {self.train.objective}, but no node table names a label")
        return self

    def end_types(self, relation: str) -> tuple[str, str]:
        """The node types of a relation's sources and destinations."""
        table = self.edges[relation]
        named = {t for e in self.edges.values() for t in (e.src_type, e.dst_type) if t}
        types = sorted(named | set(self.nodes)) or ["node"]
        if table.src_type and table.dst_type:
            ends = table.src_type, table.dst_type
        elif len(types) == 1:
            ends = types[0], types[0]
        else:
            raise ValueError(
                f"edges.{relation} needs src_type and dst_type: there are several node types "
                f"({', '.join(types)})"
            )
        unused = set(self.nodes) - named
        for end in ends:
            if end not in self.nodes and unused:  # a table that no edge uses, beside a type without a table
                raise ValueError(f"edges.{relation}: no node table is named '{end}'. {suggest(end, unused)}")
        return ends

    @property
    def node_types(self) -> list[str]:
        return sorted({*self.nodes, *(end for name in self.edges for end in self.end_types(name))})

    @property
    def labelled_type(self) -> str | None:
        return next((name for name, table in self.nodes.items() if table.label), None)
