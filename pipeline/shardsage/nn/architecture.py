"""The shape of a network."""

from shardsage.job.schema import Aggregator, Kind, Normalize
from shardsage.storage.records import Record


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
