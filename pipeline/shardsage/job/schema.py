"""Every key of the job file. `None` means that shardsage chooses from the data (train/defaults.py)."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from shardsage.errors import suggest
from shardsage.job.objectives import Objective
from shardsage.job.section import Added, Count, Name, Positive, Section, Share, modules_in
from shardsage.job.tables import EdgeTable, LabelTable, NodeTable, TableFile

MAX_FANOUT_PRODUCT = 1_000_000
MAX_SHARDS = 16_384

_DATED_QUANTILES = 8
SAGE_AGGREGATORS = ("mean", "gcn", "pool", "meanpool", "lstm")  # they read each neighbour once; others, events
AGGREGATORS = tuple(dict.fromkeys([*SAGE_AGGREGATORS, *modules_in("nn/aggregators")]))

if TYPE_CHECKING:
    Aggregator = str
else:
    Aggregator = Literal[AGGREGATORS]
Normalize = Literal["end", "each", "none"]
Kind = Literal["graphsage", "pinsage"]
Loss = Literal["softmax", "margin"]
Schedule = Literal["cosine", "exponential", "constant"]
Precision = Literal["auto", "fp32", "bf16"]


def _class_name(name: str) -> str:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise ValueError(f"write it as module:Class, such as my_layers:MyConv, not '{name}'")
    return name


class GraphSettings(Section):
    shards: Annotated[Count, Field(le=MAX_SHARDS)] | None = None
    """Default: one per 128 MB of graph, a multiple of 4, fixed by the first ingest."""
    access: Literal["auto", "remote"] = "auto"
    """`auto` maps the shards on the reader's host; `remote` sends every read through the shard actors."""
    replicate: Annotated[Annotated[float, Field(ge=0, le=1)] | None, Added] = None
    """The largest share of other hosts' rows and lists that a host may copy. Default: what fits."""
    id_salt: int = 0
    """Changes the hash of ids. Needed only if ingest reports two string ids with one hash."""


class ClusterSettings(Section):
    cpus: Count | None = None
    """Ask Ray's autoscaler for this many CPUs in all, and wait for them before starting."""
    gpus: Annotated[int, Field(ge=0, le=4096)] | None = None
    """The same for GPUs. Those that Ray has are used in any case, unless this is 0. One GPU needs no Ray."""
    wait_seconds: Annotated[float, Field(ge=0)] = 900
    """How long to wait for them."""


class ModelSettings(Section):
    kind: Kind = "graphsage"
    """`pinsage` replaces a node's neighbours by the nodes that random walks from it visit most."""
    aggregator: Aggregator | None = None
    """See [Layers](layers.md). Default: `mean`; `meanpool` for PinSage; `attention` with edge features."""
    layer: Annotated[Annotated[str, AfterValidator(_class_name)] | None, Added] = None
    """[Your own layer](layers.md#your-own-layer) in place of the aggregator, as `module:Class`."""
    backend: Annotated[Literal["fused", "dgl"] | None, Added] = None
    """`dgl` runs stock `SAGEConv` on DGL's blocks. Default: `fused` kernels, which are equal and faster."""
    typed: Annotated[bool | None, Added] = None
    """[Weights and a fanout for each relation](layers.md#relations). Default: if there are several."""
    quantiles: Annotated[Annotated[int, Field(ge=0, le=64, strict=True)] | None, Added] = None
    """[Intervals for each number](tables.md#features). Default: 8 for `recency`; else 0, or by validation."""
    fanouts: Annotated[list[Count], Field(min_length=1, max_length=16)] | None = None
    """Neighbours per hop, outward from the target; one layer each. Default: `[10, 25]`; fewer for `link`,
    or with [many relations](layers.md#relations)."""
    dim: Annotated[Count, Field(le=8192)] | None = None
    """The width of every layer and of the embeddings. Default: 256; by the data for `link` and ids alone."""
    dense_layers: Annotated[int, Field(ge=0, le=16)] | None = None
    """Layers after the last hop that read no neighbours: cheap depth. Default: 0; PinSage's head is 2."""
    normalize: Normalize | None = None
    """Scale to unit length after the last layer (`end`), after `each`, or never. Default: mostly `end`."""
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
    id_embeddings: bool | None = None
    """Learn a vector for each id. Default: in `link` for types with under 64 features; in walks without any."""
    max_ids: Count | None = None
    """The most ids that get a vector; those with most edges win. Default: what fits in 256 MB."""
    id_dropout: Share = 0.1
    """How often training hides an id's vector, which teaches the model to embed new nodes."""
    walks: Annotated[Count, Field(le=100_000)] = 200
    """PinSage: random walks from each node."""
    walk_length: Annotated[Count, Field(le=100)] = 4
    """PinSage: the most steps in a walk. Item → user → item is two."""
    restart: Share = 0.5
    """PinSage: the chance that a walk ends at each item it visits."""
    neighborhood: Annotated[Count, Field(le=10_000)] = 50
    """PinSage: how many of the most visited nodes are kept."""
    importance: bool = True
    """PinSage: weigh them by their visit counts."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if (product := math.prod(self.fanouts or ())) > MAX_FANOUT_PRODUCT:
            raise ValueError(f"the fanouts multiply to {product:,}; the limit is {MAX_FANOUT_PRODUCT:,}")
        if self.kind == "pinsage" and self.aggregator not in (
            None,
            "mean",
            "gcn",
            "pool",
            "meanpool",
            "history",
        ):
            raise ValueError(f"PinSage pools its neighbours, so its aggregator cannot be {self.aggregator}")
        if self.typed and (self.layer or self.kind == "pinsage" or self.aggregator in ("gcn", "history")):
            raise ValueError(
                f"{self.layer or self.aggregator or self.kind} has no typed form, so leave `typed` out"
            )
        if self.typed is False and self.aggregator not in (None, "history", *SAGE_AGGREGATORS):
            raise ValueError(f"{self.aggregator} always tells relations apart, so leave `typed` out")
        if self.layer and self.aggregator:
            raise ValueError("a layer of your own takes the aggregator's place, so name only one of them")
        return self


class TrainSettings(Section):
    objective: Objective | None = None
    """Default: `supervised` with a label, `link` with edges between two types, else `unsupervised`."""
    relation: Name | None = None
    """`link`: the edges to predict, from `src` (the query) to `dst` (the item). Needed if several could be."""
    loss: Loss = "softmax"
    """`link`: sampled softmax with popularity correction, or PinSage's max-margin loss."""
    margin: Positive = 0.2
    """`link`: how far the margin loss wants an item to score above a negative."""
    recency: Annotated[float, Field(ge=1, le=1e6)] = 30
    """`link`, with a `timestamp`: how many times more the newest edge counts than the oldest."""
    hard_negatives: Annotated[int, Field(ge=0, le=16)] = 0
    """`link`: epoch n adds n − 1 negatives from the query's personalised PageRank, up to this many."""
    id_learning_rate: Annotated[Positive, Field(le=1)] = 0.02
    """The peak rate for the id vectors."""
    id_weight_decay: Share = 0.1
    """An id vector shrinks by this times the rate whenever it is updated."""
    epochs: Count | None = None
    """Passes over the training examples. Default: more for small data."""
    max_steps: Count | None = None
    """Stop after this many steps, even within an epoch: training on a sample of a large graph."""
    batch_size: Annotated[Count, Field(le=2**20)] | None = None
    """Examples per step, over all workers together. Default: up to 1,024, or 8,192 for `link`."""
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
    l2: Annotated[Annotated[float, Field(ge=0)] | None, Added] = None
    """A penalty on the weights, which holds back rare inputs most. Default: 0, or as validation prefers."""
    neighbor_l2: Annotated[Annotated[float, Field(ge=0)] | None, Added] = None
    """A further penalty on the weights that read neighbours. Default: 0, or as validation prefers."""
    inductive: bool = False
    """Hide `val` and `test` nodes, and their edges, from training."""
    walk_length: Annotated[Count, Field(le=100)] = 5
    """Without labels: a node is paired with one up to this many random steps away."""
    negatives: Annotated[Count, Field(le=2**16)] | None = None
    """Negatives shared by a batch. Default: 20 for walks, 500 for the margin loss, 1,024 for softmax."""
    negative_weight: Positive = 1
    """Walks: the weight of all negatives together. The GraphSAGE paper has their number, 20."""
    temperature: Positive | None = None
    """Inner products are divided by this in the loss. The GraphSAGE paper has 1."""
    walk_weight: Positive = 0.1
    """`joint`: the weight of the walk loss beside the label loss."""
    smoothness: Annotated[float, Field(ge=0)] | None = None
    """Classes: the weight of making neighbours' predictions agree. Default: 0 unless labels are few."""
    precision: Precision = "auto"
    """Of matrix products, in training and inference. `auto` is bf16 where the hardware has it.
    `fp32` also keeps a large graph's neighbours from being [read in 8 bits](layers.md#rows-in-8-bits)."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30
    """The time between checkpoints."""
    warm_start: bool = False
    """Start from the current model's weights and transforms, if the `model` section is unchanged."""
    average_weights: Annotated[bool | None, Added] = None
    """Validate and keep a running average of the weights, which varies less. Default: for dated models."""
    keep_space: Annotated[bool | None, Added] = None
    """Rotate a new model's output onto the latest run, which changes no inner product. Default: true."""
    promotion_margin: Annotated[float, Field(ge=0)] | None = 0.05
    """The share by which a new model may validate worse than the current and replace it. `null`: any."""


class EmbedSettings(Section):
    neighbors: Literal["all", "sampled"] = "all"
    """`sampled` keeps the fanout's worth of neighbours, the same ones every night."""
    dtype: Literal["float32", "float16"] = "float32"
    """Of the published vectors."""


class PublishSettings(Section):
    max_shrink: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of any type's nodes or any relation's edges that may be gone since the latest run."""
    max_growth: Annotated[float, Field(ge=0)] | None = None
    """The same for growth: 1 allows twice as many."""
    max_drift: Annotated[float, Field(ge=0, le=2)] = 0.25
    """The mean cosine distance that nodes may move from the latest run, if it has the same model."""
    min_spread: Annotated[float, Field(ge=0, le=1)] = 1e-4
    """The least mean cosine distance between nodes. Below it, the vectors have collapsed."""
    keep: Count | None = None
    """After a publish, delete all but this many of the newest runs. Without it, none is deleted."""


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
    labels: Annotated[dict[Name, LabelTable], Field(exclude_if=operator.not_)] = {}
    """[Tables of questions](labels.md), by the name under which their predictions are published."""
    text_encoder: Annotated[Annotated[str, Field(min_length=1)] | None, Added] = None
    """A [sentence encoder](tables.md#text) for `text` features: a folder, or a name on Hugging Face."""
    graph: GraphSettings = GraphSettings()
    cluster: ClusterSettings = ClusterSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    embed: EmbedSettings = EmbedSettings()
    publish: PublishSettings = PublishSettings()

    @property
    def tables(self) -> dict[str, NodeTable | EdgeTable | LabelTable]:
        """By their key, such as `edges.cites`."""
        sections = ("nodes", "edges", "labels")
        return {f"{key}.{name}": table for key in sections for name, table in getattr(self, key).items()}

    @property
    def is_dated(self) -> bool:
        return any("{run_id}" in table.path for table in self.tables.values())

    def with_paths(self, change: Callable[[str], str]) -> Self:
        def changed(tables: Mapping[str, TableFile]) -> dict[str, TableFile]:
            return {
                name: table.model_copy(update={"path": change(table.path)}) for name, table in tables.items()
            }

        return self.model_copy(
            update={key: changed(getattr(self, key)) for key in ("nodes", "edges", "labels")}
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.edges:
            self.end_types(name)
        for name in self.labels:
            self.asked_types(name)
            if name in self.nodes and self.nodes[name].label:
                raise ValueError(f"labels.{name} needs another name: nodes.{name}.label is published as that")
        if self.train.objective in ("supervised", "joint") and not self.label_names:
            raise ValueError(f"train.objective is {self.train.objective}, but no table names a label")
        if self.labels and self.train.inductive:
            raise ValueError("train.inductive hides nodes by their own split. Use nodes.<type>.label with it")
        if self.has_edge_features and self.aggregator in SAGE_AGGREGATORS:
            raise ValueError(
                f"{self.aggregator} cannot read edge features. Use GraphSAGE with attention or sum"
            )
        if self.model.backend == "dgl" and not (self.model.layer or self.aggregator in SAGE_AGGREGATORS):
            raise ValueError(f"model.backend is dgl, but DGL's SAGEConv has no {self.aggregator} aggregator")
        if not any(table.messages for table in self.edges.values()):
            raise ValueError("at least one edge table has to carry messages")
        if self.train.relation and self.train.relation not in self.edges:
            problem = f"train.relation: no edge table is named '{self.train.relation}'"
            raise ValueError(f"{problem}. {suggest(self.train.relation, self.edges)}")
        if self.objective == "link" and not self.target_relation:
            raise ValueError(f"set train.relation to the edges to predict: {' or '.join(self.edges)}")
        if self.objective == "link" and self.train.inductive:
            raise ValueError("train.inductive hides nodes, but link training holds out edges. Leave it out")
        return self

    @property
    def has_edge_features(self) -> bool:
        return any(table.features and table.messages for table in self.edges.values())

    @property
    def aggregator(self) -> str:
        model = self.model
        if model.aggregator or model.kind == "pinsage":
            return model.aggregator or "meanpool"
        has_times = self.has_dated_questions or any(t.timestamp and t.messages for t in self.edges.values())
        is_open = not (model.layer or model.backend == "dgl" or model.typed is False)
        if has_times and is_open and self.label_names and self.objective not in ("link", "unsupervised"):
            return "recency"
        return "attention" if self.has_edge_features else "mean"

    def quantiles(self, width: int) -> int:
        """For a column with so many numbers in a row. They bound the values that later times bring."""
        usual = _DATED_QUANTILES if width == 1 and self.aggregator == "recency" else 0
        return usual if self.model.quantiles is None else self.model.quantiles

    @property
    def objective(self) -> Objective:
        if self.train.objective or self.label_names:
            return self.train.objective or "supervised"
        return "link" if self.train.relation or self._likely_targets else "unsupervised"

    @property
    def _likely_targets(self) -> list[str]:
        silent = [name for name, table in self.edges.items() if not table.messages]
        return silent or [name for name in self.edges if len(set(self.end_types(name))) == 2]

    @property
    def target_relation(self) -> str | None:
        """The edges that link training predicts and `recommend` extends, unless that is ambiguous."""
        candidates = self._likely_targets or list(self.edges)
        return self.train.relation or (candidates[0] if len(candidates) == 1 else None)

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
    def label_names(self) -> list[str]:
        """Of all sets of questions: the node types that have a label, then the label tables."""
        return [*sorted(name for name, table in self.nodes.items() if table.label), *sorted(self.labels)]

    @property
    def has_dated_questions(self) -> bool:
        return any((self.labels.get(name) or self.nodes[name]).timestamp for name in self.label_names)

    def asked_types(self, name: str) -> tuple[str, ...]:
        """The node type of each end of a label table's questions."""
        types, ends = self.node_types, self.labels[name].ends
        for end, (_, named) in ends.items():
            key = f"labels.{name}.{'type' if end == 'id' else f'{end}_type'}"
            if named and named not in types:
                raise ValueError(f"{key}: there is no node type '{named}'. {suggest(named, types)}")
            if not named and len(types) > 1:
                raise ValueError(f"{key} is needed: there are several node types ({', '.join(types)})")
        return tuple(named or types[0] for _, named in ends.values())

    @property
    def labelled_type(self) -> str | None:
        return next((name for name, table in self.nodes.items() if table.label), None)
