"""model.json: everything about a trained model but its weights."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from shardsage import storage
from shardsage.features.labels import Labels
from shardsage.features.sentences import with_files
from shardsage.features.transforms import Transforms
from shardsage.job import Job
from shardsage.job.schema import Loss, Schedule
from shardsage.nn.architecture import Architecture
from shardsage.nn.backend import Backend
from shardsage.sampling.batch import Limits
from shardsage.sampling.splits import Splits
from shardsage.storage.records import Record
from shardsage.storage.workdir import Workdir
from shardsage.store.snapshot import IdSpace

CARD = "model.json"
WEIGHTS = "weights.safetensors"
IDS = "ids"  # the folder of the learned id vectors
ROSTER = "splits.safetensors"
VALIDATED = "validated"  # the folder, within a refitted model's, of the model before that
_BATCH_BYTES, _BATCH_EDGES = 768 << 20, 30_000_000


class TrainConfig(Record):
    """The job's `train` section with every default filled in, less what does not change the model."""

    seed: int
    objective: str
    epochs: int
    max_steps: int | None
    batch_size: int
    patience: int | None
    learning_rate: float
    schedule: Schedule
    warmup: float
    weight_decay: float
    l2: float = 0
    neighbor_l2: float = 0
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
    average_weights: bool = False


class ModelConfig(Record):
    """All that shapes a network and its training."""

    architecture: Architecture
    train: Annotated[TrainConfig, Field(validation_alias=AliasChoices("train", "recipe"))]
    transforms: Transforms
    labels: Annotated[list[Labels], BeforeValidator(lambda own: [own] if isinstance(own, dict) else own or [])]
    """One for each head. Version 1 has a single one, or null."""
    item_type: str | None
    """What link training ranked, and so what PinSage's walks count."""

    @property
    def batch_limits(self) -> Limits:
        """Outside training, where nothing else bounds a batch. Without a reduction, each edge holds vectors."""
        row_bytes = 4 * (
            2 * self.transforms.model_width + self.architecture.dim * len(self.architecture.fanouts)
        )
        rows = _BATCH_BYTES // row_bytes
        return Limits(rows, _BATCH_EDGES if self.architecture.reducer else rows)


class Epoch(Record):
    epoch: int
    loss: float
    validation: dict[str, float] = {}


class IdPart(Record):
    """A file with the learned vectors of the keys from `first_key` up to the next part's."""

    file: Annotated[str, Field(pattern=r"^(\w+/)?[\w-]+\.safetensors$")]
    first_key: Annotated[int, Field(ge=0, lt=2**64)]
    checksum: str

    @staticmethod
    def within(file: str, checksum: str) -> "IdPart":
        """Version 1 kept all id vectors in the file of the other weights."""
        return IdPart(file=file, first_key=0, checksum=checksum)


class ModelDraft(ModelConfig):
    """What is known of a model before it is trained."""

    id: Annotated[str, Field(pattern=r"^\w+$")]
    graph: str
    """The id of the graph store that it was trained on."""
    settings: str = ""
    """A digest of the job's settings that it depends on."""
    parent: str | None = None
    """The model whose weights it started from."""
    run_id: str | None = None
    """The run id of the command that trained it."""
    ids: IdSpace | None = None
    """Those of that graph, by which its learned vectors are found. The first release saved none."""
    splits: Splits | None = None
    """The first release saved none. It is then worked out again from `train`'s seed and `inductive`."""

    chosen: dict[str, Any] = {}
    """The settings that validation preferred to their defaults, by dotted key."""

    @property
    def split_seed(self) -> int:
        return self.splits.seed if self.splits else self.train.seed


class ModelCard(ModelDraft):
    """A trained model."""

    version: Literal[1, 2] = 2
    """Version 1 calls `train` `recipe`, and has no `splits` or `id_parts`."""
    weights_checksum: str
    id_parts: list[IdPart] = []
    history: list[Epoch]
    best_epoch: int
    """The epoch whose weights were kept; 0 if none validated better than the spectral start."""
    validation: dict[str, Any]
    """That epoch's score, the number of nodes behind it, and whether they used all their neighbours."""
    refit_steps: int | None = None
    """The steps on all examples, shardsage's held-out ones too, that followed. No score is of these weights."""
    rotated_onto: str | None = None
    """The run whose vector space its output was rotated onto."""

    @property
    def checksums(self) -> dict[str, str]:
        """Of the files that hold its weights, by name."""
        return {WEIGHTS: self.weights_checksum} | {part.file: part.checksum for part in self.id_parts}


@dataclass(frozen=True)
class Model:
    """A model in storage."""

    folder: str
    card: ModelCard

    @staticmethod
    def find(url: str) -> "Model | None":
        """`url` is a model's folder, or a workdir for its current model."""
        directory = Workdir(url).models
        folder = directory.entry(current) if (current := directory.current()) else url
        card = ModelCard.find(f"{folder}/{CARD}")
        return Model(folder, card) if card else None

    @property
    def _is_refitted(self) -> bool:
        return self.card.refit_steps is not None

    @property
    def validated(self) -> "Model":
        """The model as it was before it learned the held-out examples, and so the one to score on them."""
        folder = f"{self.folder}/{VALIDATED}"
        return Model(folder, ModelCard.read(f"{folder}/{CARD}")) if self._is_refitted else self

    def on(self, job: Job) -> "Model":
        """Ready to compute, with the code that the job names for its layers, and its text encoder."""
        architecture = self.card.architecture.on(Backend.of(job))
        return Model(self.folder, with_files(self.card, job).model_copy(update={"architecture": architecture}))

    @property
    def files(self) -> list[str]:
        """The names of its files, in the order of writing."""
        if self._is_refitted:
            before = ModelCard.find_whole(f"{self.folder}/{VALIDATED}/{CARD}")
            names = Model(self.folder, before).files if before else []
            return [*(f"{VALIDATED}/{name}" for name in names), *self.card.checksums, CARD]
        return [*self.card.checksums, *([ROSTER] if self.card.splits and self.card.splits.roster else []), CARD]

    def copied_to(self, workdir: Workdir) -> "Model":
        """So that every host can read it, and a run's model stays beside the run."""
        folder = workdir.models.entry(self.card.id)
        if not storage.exists(f"{folder}/{CARD}"):
            self.copy(folder)
        return Model(folder, ModelCard.read(f"{folder}/{CARD}"))

    def copy(self, folder: str, card: str = CARD) -> None:
        for name in self.files:
            storage.write_bytes(
                f"{folder}/{card if name == CARD else name}", storage.read_bytes(f"{self.folder}/{name}")
            )
