"""model.json: everything about a trained model but its weights."""

from typing import Any, Literal

from shardsage.derive.features import Transforms
from shardsage.derive.labels import Labels
from shardsage.job.schema import Aggregator, Normalize, Objective, Schedule
from shardsage.records import Record

CARD = "model.json"
WEIGHTS = "weights.safetensors"


class Architecture(Record):
    """The job's `model` section with every default filled in."""

    kind: Literal["graphsage"]
    aggregator: Aggregator
    fanouts: list[int]
    dim: int
    normalize: Normalize
    dropout: float
    input_dropout: float
    layer_norm: bool
    residual: bool
    replace: bool
    weighted: bool

    @property
    def linear(self) -> bool:
        """Whether the first layer sees its neighbours' features only through their mean."""
        return self.aggregator in ("mean", "gcn")

    @property
    def pooled(self) -> bool:
        """Whether a node passes through a dense layer before it is sent to its neighbours."""
        return self.aggregator in ("pool", "meanpool")


class Recipe(Record):
    """The job's `train` section with every default filled in, less what does not change the model."""

    seed: int
    objective: Objective
    epochs: int
    max_steps: int | None
    batch_size: int
    patience: int | None
    learning_rate: float
    schedule: Schedule
    warmup: float
    weight_decay: float
    inductive: bool
    walk_length: int
    negatives: int
    temperature: float
    walk_weight: float


class Design(Record):
    """What is known of a model before it is trained."""

    architecture: Architecture
    recipe: Recipe
    transforms: Transforms
    labels: Labels | None


class Epoch(Record):
    epoch: int
    loss: float
    validation: dict[str, float] = {}


class ModelCard(Design):
    """A trained model."""

    version: Literal[1] = 1
    id: str
    graph: str
    """The id of the graph store that it was trained on."""
    weights_checksum: str
    history: list[Epoch]
    best_epoch: int
    """The epoch whose weights were kept."""
    validation: dict[str, Any]
    """That epoch's score, the number of nodes behind it, and whether they used all their neighbours."""
