"""All that a trainer needs, worked out before the trainers take every CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardsage import progress, storage
from shardsage.features.learned_ids import LearnedIds, choose_ids
from shardsage.features.pretrained import identity_of
from shardsage.features.sentences import check_has_text
from shardsage.features.transforms import coarse_inputs, model_inputs
from shardsage.job import Job
from shardsage.job.schema import Precision
from shardsage.nn.backend import Backend
from shardsage.nn.card import CARD, Epoch, Model, ModelCard, ModelConfig, ModelDraft
from shardsage.nn.hops import inference_hops, training_hops
from shardsage.nn.inputs import fit_inputs, fitted_to, is_typed, with_identities
from shardsage.sampling.batch import NeighborDropout
from shardsage.sampling.block import Hop
from shardsage.storage.records import digest
from shardsage.store.native import CACHE_LINE, CACHED_VALUES
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import Snapshot, Split
from shardsage.tasks.base import Task
from shardsage.tasks.examples import Term
from shardsage.tasks.scoring import Validation, merit
from shardsage.train import defaults

_READS_TO_PAY = 20  # of each row


@dataclass(frozen=True)
class TrainingPlan:
    """What a step is made of."""

    examples: int  # in an epoch
    terms: list[Term]
    hops: list[tuple[Hop, ...]]  # steps take turns among them
    inputs: Column
    coarse: Column | None  # the inputs in 8 bits, where that pays
    neighbor_dropout: NeighborDropout | None
    part_rows: list[int]


@dataclass(frozen=True)
class ValidationPlan:
    """Held-out rows, and the graph as one model sees it for them."""

    draw: Callable[[Reader], Validation]
    hops: tuple[Hop, ...]
    sampled_hops: tuple[Hop, ...]  # for when `hops` reach too far
    inputs: Column


@dataclass(frozen=True)
class Output:
    folder: str
    roster: bytes | None
    checkpoints: str
    checkpoint_seconds: float
    guard: Callable[[], None]  # the lease's check
    card: str = CARD  # the name of its last file, which under this one completes the model


@dataclass(frozen=True)
class Plan:
    config: ModelDraft
    training: TrainingPlan
    validation: ValidationPlan | None
    precision: Precision
    parent: Model | None  # whose weights training starts from
    learned_ids: LearnedIds | None
    output: Output
    validated: ModelCard | None = None  # if this is that model's refit
    rival: tuple[list[float], ...] = ()  # the leading candidate's best `merits` up to each of its epochs

    @property
    def examples(self) -> int:
        return self.training.examples

    @property
    def id_bytes(self) -> int:
        """Of all learned id vectors."""
        return 4 * self.config.architecture.id_rows * self.config.architecture.dim

    @property
    def may_keep_start(self) -> bool:
        """Whether the network before the first step competes with the epochs."""
        if self.config.architecture.reads_history:  # whose untrained layer would win only by chance
            return not self.steps
        return bool(self.learned_ids and self.learned_ids.start)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.config.train.batch_size)

    @property
    def steps(self) -> int:
        train_config = self.config.train
        return min(train_config.epochs * self.steps_per_epoch, train_config.max_steps or 1 << 62)


def merits(epoch: Epoch) -> list[float]:
    """Its validation scores, the deciding one first. Higher is better."""
    return [merit(name, score) for name, score in epoch.validation.items()]


def settings_of(job: Job, snapshot: Snapshot) -> str:
    train = job.train.model_dump(exclude={"workers", "checkpoint_seconds", "warm_start", "promotion_margin"})
    text = [identity_of(job.text_encoder)] if job.text_encoder else []
    return digest(snapshot.manifest.settings, job.seed, job.model, train, *Backend.of(job).identity, *text)


def make_plan(task: Task, model_id: str, run_id: str | None = None) -> Plan:
    job, store, parent = task.job, task.store, task.parent
    config, learned_ids = configure(task)
    roster = task.roster.to_bytes() if task.roster else None
    draft = ModelDraft(
        **dict(config),
        id=model_id,
        graph=store.snapshot.manifest.id,
        settings=settings_of(job, store.snapshot),
        parent=parent and parent.card.id,
        run_id=run_id,
        ids=store.snapshot.id_space,
        splits=task.splits().model_copy(update={"roster": roster and storage.hash_of(roster)}),
    )
    held_out = task.validation(Split.VAL, task.rosters)
    return Plan(
        config=draft,
        training=plan_training(task, config, task.terms(config)),
        validation=plan_validation(task, config, held_out) if held_out else None,
        precision=job.train.precision,
        parent=parent,
        learned_ids=learned_ids,
        output=Output(
            folder=store.workdir.models.entry(model_id),
            roster=roster,
            checkpoints=f"{store.workdir.checkpoints}/{model_id}",
            checkpoint_seconds=job.train.checkpoint_seconds,
            guard=store.workdir.lease.check,
        ),
    )


def configure(task: Task) -> tuple[ModelConfig, LearnedIds | None]:
    """The layers and transforms are the parent's, or follow from the data."""
    store, _ = task.store, task.count  # which refuses data that there is nothing to learn from
    if task.parent:
        architecture, transforms = task.parent.card.architecture, task.parent.card.transforms
    else:
        view = task.view(Split.TRAIN)
        typed = is_typed(job := task.job, task.aggregator, wanted=task.wants_types)
        transforms = fit_inputs(
            store, task.node_splits, view, job, task.aggregator, task.last_time, typed=typed
        )
        if typed:
            transforms = with_identities(store, transforms, task.category_types)
        architecture = defaults.choose_architecture(task, transforms.width, typed=typed)
        transforms, architecture = fitted_to(transforms, architecture)
        for name, columns in transforms.types.items():
            if transforms.has_degrees and not (columns or name in architecture.id_types):
                progress.say(f"The job names no features for {name}, so its nodes get degree features")
    learned_ids = None
    if architecture.id_types:
        learned_ids = choose_ids(store, task.id_edges(), architecture.id_types, task.job.model.max_ids)
        if architecture.spectral_start and not task.parent:
            learned_ids = task.started(learned_ids, architecture.dim, transforms)
    architecture = architecture.model_copy(update={"id_rows": len(learned_ids.chosen) if learned_ids else 0})
    config = ModelConfig(
        architecture=architecture,
        train=defaults.choose_train_config(task, architecture),
        transforms=transforms,
        labels=task.labels,
        item_type=task.item_type,
    )
    check_has_text(task.job, config)
    return config, learned_ids and task.placed(learned_ids, config)


def plan_training(task: Task, config: ModelConfig, terms: list[Term]) -> TrainingPlan:
    store, layout, transforms = task.store, task.store.layout, config.transforms
    views = [replace(view, weighted=config.architecture.weighted) for view in task.training_views()]
    inputs, names = model_inputs(store, transforms, task.edges), transforms.names_in(store.snapshot)
    described = tuple(part for part in layout.parts if transforms.types[names[layout.type_of(part)]])
    dropout = NeighborDropout(described, task.job.model.id_dropout / 2)
    return TrainingPlan(
        examples=task.count,
        terms=terms,
        hops=[training_hops(store, config, view) for view in views],
        inputs=inputs,
        coarse=coarse_inputs(store, inputs) if _coarse_pays(task, config) else None,
        neighbor_dropout=dropout if task.hides_neighbors and described else None,
        part_rows=store.snapshot.part_rows,
    )


def plan_validation(task: Task, config: ModelConfig, draw: Callable[[Reader], Validation]) -> ValidationPlan:
    store, view = task.store, replace(task.view(Split.VAL), weighted=config.architecture.weighted)
    return ValidationPlan(
        draw=draw,
        hops=inference_hops(store, config, view, task.job.embed.neighbors),
        sampled_hops=training_hops(store, config, view),
        inputs=model_inputs(store, config.transforms, view.neighbors(store)),
    )


def _coarse_pays(task: Task, config: ModelConfig) -> bool:
    """Averaging the outer hop waits for memory, so its time follows the cache lines in a row."""
    architecture, train_config, width = config.architecture, config.train, config.transforms.model_width
    nodes = task.store.snapshot.node_count
    seeds = min(
        train_config.epochs * task.count, (train_config.max_steps or math.inf) * train_config.batch_size
    )
    return (
        task.job.train.precision != "fp32"
        and architecture.linear
        and not task.store.executor.gpus
        and width > CACHE_LINE // 2
        and nodes * width > CACHED_VALUES
        and seeds * math.prod(architecture.fanouts) > _READS_TO_PAY * nodes
    )
