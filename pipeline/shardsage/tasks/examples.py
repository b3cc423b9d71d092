"""A split's examples, and the terms of the loss that draw a step's seeds from them."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from shardsage.sampling.batch import EdgeSet, IdVectors
from shardsage.sampling.times import Times
from shardsage.store.cache import Artifact
from shardsage.store.native import Array
from shardsage.store.reader import Reader

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network


@dataclass(frozen=True)
class Examples:
    """A table with one row for each example. `rows` come from `table.pick` or `table.sample`."""

    table: Artifact
    ends: tuple[str, ...] = ("node",)  # its columns of node numbers: one for a node, two for a pair

    def __len__(self) -> int:
        return len(self.table)

    def seeds(self, reader: Reader, rows: Array) -> Array:
        """int64 [ends, rows]: the nodes to embed."""
        return np.stack([reader.gather(self.table.column(name), rows) for name in self.ends])

    def targets(self, reader: Reader, rows: Array) -> Array | None:
        """A subclass has them, if its task has labels."""
        return None

    def times(self, reader: Reader, rows: Array) -> Times | None:
        """Of each example, if they see less than the whole graph."""
        return None

    def tags(self, reader: Reader, rows: Array) -> Array | int:
        """uint64 [rows]: what tells examples with the same ends apart."""
        return 0


@dataclass(frozen=True)
class StepIndex:
    """Where a step stands. Its examples are a run of positions in the epoch's random order."""

    step: int
    epoch: int
    index: int  # of the step in its epoch
    mine: Array  # this trainer's positions
    everyone: Array  # all trainers' positions


@dataclass(frozen=True)
class Draw:
    """What one term needs in one step."""

    seeds: Array  # the nodes to embed
    extra: Any = None  # what else the loss needs
    _: KW_ONLY
    limit: float = math.inf  # the step sees only the events before this time
    id_vectors: IdVectors | None = None  # that it reads in place of the model's own
    times: Times | None = None  # of each seed, if they are questions that see less than the whole graph
    left_out: EdgeSet | None = None  # edges that must carry no message in this step
    eval_mode: bool = False  # if set, `extra` becomes (extra, the seeds' embeddings without dropout)
    replayable: bool = False
    """Whether each step of the term sees the whole view, and its loss can be recorded as a CUDA graph.

    It then takes tensors for the arrays in `extra`, and reads no other array and no value of a tensor.
    """


class Term(Protocol):
    """One summand of the loss."""

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        """Runs in the sampling threads, and depends on `at` and the seed alone."""

    def loss(self, network: "Network", embeddings: "Tensor", extra: Any) -> "Tensor":
        """Summed over this trainer's examples."""
