"""Which head answers a set of questions, and the batches for those that see less than the whole graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from shardsage.features.labels import Labels
from shardsage.features.questions import Asked, Questions
from shardsage.features.transforms import model_inputs
from shardsage.nn.card import ModelConfig
from shardsage.nn.hops import training_hops
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.block import Hop
from shardsage.sampling.times import Times
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.native import Array
from shardsage.store.reader import Reader

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

_MAX_SEEDS = 2048


def head_for(config: ModelConfig, questions: Questions) -> int | None:
    """Its place among the model's heads. An only node type may have been renamed."""
    table, types = None if questions.own else questions.name, questions.stored.types
    for index, labels in enumerate(config.labels):
        alike = len(labels.types) == len(types) if len(config.transforms.types) == 1 else labels.types == types
        if labels.table == table and alike:
            return index
    return None


def labels_for(config: ModelConfig, questions: Questions) -> Labels | None:
    """That head's, under the graph's names for the types."""
    index = head_for(config, questions)
    names = dict(zip(("node_type", "other_type"), questions.stored.types, strict=False))
    return None if index is None else config.labels[index].model_copy(update=names)


@dataclass(frozen=True)
class Answering:
    """Each question gets a neighbourhood of its own: one fixed draw of the fanouts, whatever else is asked."""

    sampler: Sampler
    size: int  # seeds that fit a batch however many neighbours they have

    @staticmethod
    def over(config: ModelConfig, hops: tuple[Hop, ...], features: StoredFeatures) -> "Answering":
        """`hops` are those of training."""
        hops = tuple(replace(hop, fixed=True) for hop in hops)
        size = config.batch_limits.rows // math.prod(1 + hop.widest for hop in hops)
        sampler = Sampler(hops, features, config.architecture.linear, config.train.seed)
        return Answering(sampler, int(np.clip(size, 2, _MAX_SEEDS)))

    @staticmethod
    def published(store: Store, config: ModelConfig) -> "Answering":
        """In float32, so that every host and `predict` agree."""
        view = GraphView(config.architecture.weighted)
        features = StoredFeatures(model_inputs(store, config.transforms, view.neighbors(store)), np.float32)
        return Answering.over(config, training_hops(store, config, view), features)

    def embed(self, network: "Network", reader: Reader, seeds: Array, times: Times | None) -> "Tensor":
        """At most `size` seeds."""
        return network.in_eval_mode(self.sampler.batch(reader, seeds, times=times))

    def runs(self, asked: Asked) -> Iterator[Asked]:
        """Each fits a batch."""
        step = self.size // len(asked.ends)
        return (asked[start : start + step] for start in range(0, len(asked), step))

    def logits(self, network: "Network", head: int, reader: Reader, asked: Asked) -> Iterator[Array]:
        """Of one run of the questions after another."""
        for own in self.runs(asked):
            embeddings = self.embed(network, reader, own.seeds, own.seed_times)
            yield network.heads[head].answer(embeddings, own.inputs).cpu().numpy()
