"""All that a trainer needs, worked out before the trainers take every CPU."""

import math
from dataclasses import dataclass

from shardsage import progress
from shardsage.errors import JobError
from shardsage.features.labels import examples, fit_labels, is_homophilous
from shardsage.features.learned_ids import LearnedIds, choose_ids
from shardsage.features.transforms import coarse_inputs, fit_transforms, model_inputs
from shardsage.job import Job
from shardsage.job.schema import Precision
from shardsage.nn.card import Model, ModelConfig
from shardsage.nn.hops import inference_hops, training_hops
from shardsage.sampling.batch import Hop, NeighborDropout
from shardsage.sampling.links import Fold
from shardsage.sampling.splits import node_splits
from shardsage.sampling.views import GraphView, HiddenNodes, Withheld
from shardsage.sampling.walks import Connected
from shardsage.storage.records import digest
from shardsage.store.cache import Artifact, Store
from shardsage.store.native import CACHE_LINE
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Snapshot, Split
from shardsage.train import defaults
from shardsage.train.link_plan import LinkPlan

_CACHED_VALUES = 1 << 24  # fewer inputs than this stay in the processor's caches
_READS_TO_PAY = 20  # of each row


@dataclass(frozen=True)
class View:
    """The graph as training or validation sees it."""

    edges: Adjacency
    hops: tuple[Hop, ...]
    inputs: Column
    sampled_hops: tuple[Hop, ...] = ()  # for validation, where `hops` reach too far


@dataclass(frozen=True)
class Plan:
    id: str
    graph: str
    settings: str
    parent: Model | None  # whose weights training starts from
    config: ModelConfig
    folder: str  # where the model goes
    checkpoints: str
    checkpoint_seconds: float
    precision: Precision
    training: list[View]  # steps take turns among them
    coarse: Column | None  # their inputs in 8 bits, where that pays
    validation: View | None
    labelled: Artifact | None  # training nodes and their targets
    held_out: Artifact | None  # validation nodes and their targets
    unlabelled: Artifact | None  # nodes with a neighbour, for the smoothness loss
    connected: Connected | None  # where walks start and negatives come from
    links: LinkPlan | None
    learned_ids: LearnedIds | None
    neighbor_dropout: NeighborDropout | None
    part_rows: list[int]
    examples: int  # in an epoch

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.config.train.batch_size)

    @property
    def steps(self) -> int:
        train_config = self.config.train
        return min(train_config.epochs * self.steps_per_epoch, train_config.max_steps or 1 << 62)


def settings_of(job: Job, snapshot: Snapshot) -> str:
    train = job.train.model_dump(exclude={"workers", "checkpoint_seconds", "warm_start", "promotion_margin"})
    return digest(snapshot.manifest.settings, job.seed, job.model, train)


def _coarse_pays(job: Job, store: Store, config: ModelConfig, examples: int) -> bool:
    """Averaging the outer hop waits for memory, so its time follows the cache lines in a row."""
    architecture, train_config, width = config.architecture, config.train, config.transforms.width
    nodes = store.snapshot.node_count
    seeds = min(train_config.epochs * examples, (train_config.max_steps or math.inf) * train_config.batch_size)
    return (
        job.train.precision != "fp32"
        and architecture.linear
        and not store.cluster.gpus
        and width > CACHE_LINE // 2
        and nodes * width > _CACHED_VALUES
        and seeds * math.prod(architecture.fanouts) > _READS_TO_PAY * nodes
    )


def make_plan(
    job: Job, store: Store, model_id: str, *, parent: Model | None = None, given: ModelConfig | None = None
) -> Plan:
    """The config is `given`, or takes the parent's layers and transforms, or follows from the data."""
    splits = node_splits(store, job.seed, inductive=job.train.inductive)
    links = LinkPlan.make(job, store) if job.objective == "link" else None

    def view_without(lowest_hidden: Split, fold: Fold | None = None) -> GraphView:
        hidden = HiddenNodes(splits, lowest_hidden) if job.train.inductive else None
        return GraphView(job.model.weighted, hidden, Withheld(links.links, Split.VAL, fold) if links else None)

    edges = view_without(Split.VAL).neighbors(store)
    labels = labelled = held_out = connected = None
    count = links.count if links else 0
    if job.objective in ("unsupervised", "joint"):
        connected = Connected.find(store, edges)
        if not (count := len(connected.nodes)):
            raise JobError("Training on walks needs edges, but the graph that training sees has none.")
    if job.objective in ("supervised", "joint"):
        assert job.labelled_type
        labels = given.labels if given else None
        labels = labels or fit_labels(store, splits, job.labelled_type, job.nodes[job.labelled_type].task)
        if parent and parent.card.labels and labels.task == parent.card.labels.task == "regression":
            labels = parent.card.labels  # its head predicts on that scale
        labelled, held_out = (examples(store, splits, labels, split) for split in (Split.TRAIN, Split.VAL))
        count = len(labelled)
    if links and job.train.hard_negatives:
        links = links.with_hard_negatives(store, edges, job.seed)

    earlier = given or (parent.card if parent else None)
    id_types = earlier.architecture.id_types if earlier else defaults.id_types(job, store.snapshot)
    learned_ids = None
    if id_types:
        trained_on = [edges, links.by_query, links.by_item] if links else [edges]
        learned_ids = choose_ids(store, trained_on, id_types, defaults.max_ids(job))
    transforms = earlier.transforms if earlier else fit_transforms(store, splits, job)
    for name in (
        name for name, columns in transforms.types.items() if not (columns or name in id_types or earlier)
    ):
        progress.say(f"The job names no features for {name}, so its nodes get degree features")
    id_rows = learned_ids.rows if learned_ids else 0
    config = given or ModelConfig(
        architecture=earlier.architecture.model_copy(update={"id_rows": id_rows})
        if earlier
        else defaults.choose_architecture(job, count, transforms.width, id_types, id_rows),
        train=defaults.choose_train_config(
            job, count, labels, lambda: bool(labelled and is_homophilous(store, edges, labelled)), bool(id_rows)
        ),
        transforms=transforms,
        labels=labels,
        item_type=links.links.relation.dst_type if links else None,
    )

    unlabelled = None
    if labels and labels.task == "classes" and config.train.smoothness:
        unlabelled = Connected.find(store, edges).nodes
    inputs = model_inputs(store, transforms, edges)
    training = [view_without(Split.VAL, fold) for fold in (links.folds if links else [None])]
    validation = None
    if held_out or (links and links.held_out):
        seen = view_without(Split.TEST)  # validation picks the weights, so test nodes must not sway it
        hops = inference_hops(store, config, seen, job.embed.neighbors)
        visible = seen.neighbors(store)
        validation = View(
            visible, hops, model_inputs(store, transforms, visible), training_hops(store, config, seen)
        )
    described = tuple(part for part in store.layout.parts if transforms.types[store.layout.type_of(part)])
    return Plan(
        id=model_id,
        graph=store.snapshot.manifest.id,
        settings=settings_of(job, store.snapshot),
        parent=parent,
        config=config,
        folder=store.workdir.models.entry(model_id),
        checkpoints=f"{store.workdir.checkpoints}/{model_id}",
        checkpoint_seconds=job.train.checkpoint_seconds,
        precision=job.train.precision,
        training=[View(view.neighbors(store), training_hops(store, config, view), inputs) for view in training],
        coarse=coarse_inputs(store, inputs) if _coarse_pays(job, store, config, count) else None,
        validation=validation,
        labelled=labelled,
        held_out=held_out,
        unlabelled=unlabelled,
        connected=connected,
        links=links,
        learned_ids=learned_ids,
        neighbor_dropout=NeighborDropout(described, job.model.id_dropout / 2) if links and described else None,
        part_rows=store.snapshot.part_rows,
        examples=count,
    )
