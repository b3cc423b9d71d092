"""model.json: everything about a trained model but its weights."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from shardsage import storage
from shardsage.derive.features import Transforms
from shardsage.derive.labels import Labels
from shardsage.job.schema import Aggregator, Kind, Loss, Normalize, Objective, Schedule
from shardsage.records import Record
from shardsage.sampling.batch import Limits
from shardsage.workdir import Workdir

CARD = "model.json"
WEIGHTS = "weights.safetensors"
_BATCH_BYTES, _BATCH_EDGES = 768 << 20, 30_000_000


class Architecture(Record):
    """The job's `model` section with every default filled in."""

    kind: Kind
    aggregator: Aggregator
    fanouts: list[int]
    dim: int
    dense_layers: int
    normalize: Normalize
    dropout: float
    input_dropout: float
    layer_norm: bool
    residual: bool
    replace: bool
    weighted: bool
    id_types: list[str]
    """The node types whose ids have learned vectors."""
    id_rows: int
    id_dropout: float
    walks: int
    walk_length: int
    restart: float
    neighborhood: int
    importance: bool

    @property
    def linear(self) -> bool:
        """Whether the first layer sees its neighbours' features only through their mean."""
        return self.aggregator in ("mean", "gcn") and not self.id_rows

    @property
    def smoothed_ids(self) -> bool:
        """Whether the output also gets the mean of the neighbours' encoded rows, past PinSage's ReLUs."""
        return self.kind == "pinsage" and self.id_rows > 0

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
    negative_weight: float
    temperature: float
    walk_weight: float
    smoothness: float
    loss: Loss
    margin: float
    recency: float
    hard_negatives: int
    id_learning_rate: float
    id_weight_decay: float


class Design(Record):
    """What is known of a model before it is trained."""

    architecture: Architecture
    recipe: Recipe
    transforms: Transforms
    labels: Labels | None
    item_type: str | None
    """What link training ranked, and so what PinSage's walks count."""

    @property
    def batch_limits(self) -> Limits:
        """Outside training, where nothing else bounds a batch. An LSTM keeps six vectors for each edge."""
        row_bytes = 4 * (2 * self.transforms.width + self.architecture.dim * len(self.architecture.fanouts))
        rows = _BATCH_BYTES // row_bytes
        return Limits(rows, rows if self.architecture.aggregator == "lstm" else _BATCH_EDGES)


class Epoch(Record):
    epoch: int
    loss: float
    validation: dict[str, float] = {}


class ModelCard(Design):
    """A trained model."""

    version: Literal[1] = 1
    id: Annotated[str, Field(pattern=r"^\w+$")]
    graph: str
    """The id of the graph store that it was trained on."""
    settings: str = ""
    """A digest of the job's settings that it depends on."""
    parent: str | None = None
    """The model whose weights it started from."""
    weights_checksum: str
    history: list[Epoch]
    best_epoch: int
    """The epoch whose weights were kept."""
    validation: dict[str, Any]
    """That epoch's score, the number of nodes behind it, and whether they used all their neighbours."""


@dataclass(frozen=True)
class Model:
    """A model in storage."""

    folder: str
    card: ModelCard

    @staticmethod
    def find(url: str) -> "Model | None":
        """`url` is a model's folder, or a workdir for its current model."""
        shelf = Workdir(url).models
        folder = shelf.entry(current) if (current := shelf.current()) else url
        card = ModelCard.find(f"{folder}/{CARD}")
        return Model(folder, card) if card else None

    def copied_to(self, workdir: Workdir) -> "Model":
        """So that every host can read it, and a run's model stays beside the run."""
        folder = workdir.models.entry(self.card.id)
        if not storage.exists(f"{folder}/{CARD}"):
            for name in (WEIGHTS, CARD):
                storage.write_bytes(f"{folder}/{name}", storage.read_bytes(f"{self.folder}/{name}"))
        return Model(folder, ModelCard.read(f"{folder}/{CARD}"))
