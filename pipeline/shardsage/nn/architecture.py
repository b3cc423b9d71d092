"""The shape of a network."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator
from pydantic.json_schema import SkipJsonSchema

from shardsage.errors import JobError
from shardsage.job.schema import SAGE_AGGREGATORS, Kind, Normalize
from shardsage.nn.backend import Backend
from shardsage.storage.records import Record
from shardsage.store.shard import Reducer

# Under a spectral start, what places a node that has no id vector. More would blur those that have one.
FALLBACK_GAIN = 0.05


@dataclass(frozen=True)
class Traits:
    """What planning has to know of a layer without importing torch."""

    reducer: Reducer | None = None  # what owners can do for it
    has_message: bool = False  # whether a node passes through a dense layer before that
    ordered: bool = False  # whether the order of a list matters


_TRAITS = {
    "mean": Traits("mean"),
    "gcn": Traits("mean"),
    "pool": Traits("max", has_message=True),
    "meanpool": Traits("mean", has_message=True),
    "lstm": Traits(ordered=True),
    "sum": Traits("mean"),
}


def _never_from_a_file(value: Any) -> Backend:
    return value if isinstance(value, Backend) else Backend()


class Architecture(Record):
    """The job's `model` section with every default filled in."""

    kind: Kind
    aggregator: Annotated[str, Field(pattern=r"^\w+$")]
    layer: str | None = None
    """The user's class, in place of the aggregator. Only a job that names it too can load the model."""
    backend: Annotated[SkipJsonSchema[Backend], PlainValidator(_never_from_a_file), Field(exclude=True)] = (
        Backend()
    )
    typed: bool = False
    """Whether the layers have weights for each relation and each node type."""
    encoder: bool = False
    """Whether a typed model's inputs pass through an encoder for each node type first."""
    edge_messages: bool = False
    """Whether a message depends on its edge's features or age, so that owners cannot reduce it."""
    quantiles: int = 0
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
    spectral_start: bool = False
    """Whether the id vectors began as the nodes' places in the graph, and not at random."""
    walks: int
    walk_length: int
    restart: float
    neighborhood: int
    importance: bool

    def on(self, backend: Backend) -> Self:
        """With the job's code for its layers."""
        if self.layer and self.layer != (backend.layer and backend.layer.name):
            raise JobError(
                f"The model was trained with model.layer: {self.layer}. Only the job can name code to import, "
                "so give it that key, or train a new model."
            )
        return self.model_copy(update={"backend": backend if self.layer else Backend(backend.stock)})

    @property
    def traits(self) -> Traits:
        return Traits() if self.layer or self.edge_messages else _TRAITS.get(self.aggregator, Traits())

    @property
    def reducer(self) -> Reducer | None:
        """The reduction that owners do. Stock DGL does its own."""
        return None if self.backend.stock else self.traits.reducer

    @property
    def averages(self) -> bool:
        """Whether a layer sees its sources only through their mean."""
        return self.reducer == "mean" and not self.traits.has_message

    @property
    def linear(self) -> bool:
        """Whether the first layer sees its neighbours' features only through their mean."""
        return self.averages and not self.encodes

    @property
    def encodes(self) -> bool:
        """Whether the first layer reads rows of the width `dim`, and not the inputs themselves."""
        return bool(self.id_rows) or self.encoder

    @property
    def reads_slots(self) -> bool:
        """Whether a batch that a GPU has drawn will do. Id vectors are looked up on the host, once for each."""
        is_sage = self.aggregator in SAGE_AGGREGATORS and not (self.typed or self.layer or self.backend.stock)
        return is_sage and not self.id_rows

    @property
    def reads_history(self) -> bool:
        return self.aggregator == "history"

    @property
    def smoothed_ids(self) -> bool:
        """Whether the output gets the mean of the neighbours' encoded rows, past PinSage's ReLUs."""
        hands_on = self.reads_history or (self.spectral_start and self.normalize == "none")
        return self.kind == "pinsage" and bool(self.id_rows) and not hands_on
