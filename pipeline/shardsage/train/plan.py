"""All that a trainer needs, worked out before the trainers take every CPU."""

from dataclasses import dataclass

from shardsage import progress
from shardsage.derive.features import fit_transforms, model_inputs
from shardsage.derive.labels import examples, fit_labels
from shardsage.derive.splits import node_splits
from shardsage.derive.store import Derived, Store
from shardsage.derive.views import message_edges
from shardsage.errors import JobError
from shardsage.graph.shard import Adjacency, Column
from shardsage.graph.snapshot import Split
from shardsage.job import Job
from shardsage.job.schema import Precision
from shardsage.model.card import Design
from shardsage.sampling.batch import Hop
from shardsage.sampling.hops import inference_hops, training_hops
from shardsage.sampling.walks import Connected
from shardsage.train.defaults import choose_architecture, choose_recipe, objective_of


@dataclass(frozen=True)
class View:
    """The graph as training or validation sees it."""

    edges: Adjacency
    hops: tuple[Hop, ...]
    inputs: Column


@dataclass(frozen=True)
class Plan:
    id: str
    graph: str
    design: Design
    folder: str  # where the model goes
    checkpoints: str
    checkpoint_seconds: float
    precision: Precision
    training: View
    validation: View | None
    labelled: Derived | None  # training nodes and their targets
    held_out: Derived | None  # validation nodes and their targets
    connected: Connected | None  # where walks start and negatives come from
    examples: int  # in an epoch

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.design.recipe.batch_size)

    @property
    def steps(self) -> int:
        recipe = self.design.recipe
        return min(recipe.epochs * self.steps_per_epoch, recipe.max_steps or 1 << 62)


def make_plan(job: Job, store: Store, model_id: str) -> Plan:
    objective, inductive = objective_of(job), job.train.inductive
    splits = node_splits(store, job.seed, inductive=inductive)

    def edges_without(lowest_hidden: Split) -> Adjacency:
        hidden = (splits, lowest_hidden) if inductive else None
        return message_edges(store, weighted=job.model.weighted, hidden=hidden)

    edges = edges_without(Split.VAL)
    labels = labelled = held_out = connected = None
    if objective != "supervised":
        connected = Connected.find(store, edges)
        if not (count := len(connected.nodes)):
            raise JobError("Training on walks needs edges, but the graph that training sees has none.")
    if objective != "unsupervised":
        assert job.labelled_type
        labels = fit_labels(store, splits, job.labelled_type, job.nodes[job.labelled_type].task)
        labelled, held_out = (examples(store, splits, labels, split) for split in (Split.TRAIN, Split.VAL))
        count = len(labelled)

    transforms = fit_transforms(store, splits, job.seed)
    for name in (name for name, columns in transforms.types.items() if not columns):
        progress.say(f"The job names no features for {name}, so its nodes get degree features")
    design = Design(
        architecture=choose_architecture(job, count, transforms.width),
        recipe=choose_recipe(job, count),
        transforms=transforms,
        labels=labels,
    )
    validation = None
    if held_out:
        seen = edges_without(Split.TEST)  # validation picks the weights, so test nodes must not sway it
        hops = inference_hops(store, design, seen, job.embed.neighbors)
        validation = View(seen, hops, model_inputs(store, transforms, seen))
    return Plan(
        id=model_id,
        graph=store.snapshot.manifest.id,
        design=design,
        folder=store.workdir.models.entry(model_id),
        checkpoints=f"{store.workdir.checkpoints}/{model_id}",
        checkpoint_seconds=job.train.checkpoint_seconds,
        precision=job.train.precision,
        training=View(edges, training_hops(store, design, edges), model_inputs(store, transforms, edges)),
        validation=validation,
        labelled=labelled,
        held_out=held_out,
        connected=connected,
        examples=count,
    )
