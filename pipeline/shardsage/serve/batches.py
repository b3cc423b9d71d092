"""A split's examples as DGL blocks, for a training loop of the user's own."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardsage.errors import JobError
from shardsage.features.transforms import model_inputs
from shardsage.job import Job
from shardsage.nn.hops import training_hops
from shardsage.nn.stock import NID, dgl_block
from shardsage.sampling.batch import EdgeSet, Sampler, StoredFeatures
from shardsage.store import id_types, ids
from shardsage.store.cache import Store
from shardsage.store.hashing import salt
from shardsage.store.snapshot import Split
from shardsage.tasks.registry import task_to_train
from shardsage.train.plan import configure

_SPLITS = {"train": Split.TRAIN, "val": Split.VAL, "test": Split.TEST}


class Minibatch(NamedTuple):
    blocks: list[Any]  # DGL's, the first layer's first
    inputs: Tensor  # float32 [the first block's source nodes, in_feats]
    labels: Tensor | None
    """Of the last block's destination nodes. For links, int64 [2, pairs]: queries and items among those."""


class Batches:
    """Each pass over it is an epoch, with new neighbours and, for `train`, a new order."""

    def __init__(self, job: Job, store: Store, split: str) -> None:
        if split not in _SPLITS:
            raise JobError(f"The split is train, val or test, not {split!r}.")
        model = job.model.model_copy(update={"kind": "graphsage", "typed": bool(job.model.typed)})
        task = task_to_train(job.model_copy(update={"model": model}), store)
        if not (examples := task.examples(_SPLITS[split])):
            raise JobError(f"The job has no {split} examples for the objective {job.objective}.")
        config, view = configure(task)[0], task.view(_SPLITS[split])
        shared = config.transforms.model_copy(update={"reading": "shared"})  # a block has one kind of node
        features = StoredFeatures(model_inputs(store, shared, view.neighbors(store)), np.float32)
        self._sampler = Sampler(training_hops(store, config, view), features, False, job.seed)
        self._examples, self._store, self._reader = examples, store, store.reader()
        self._size, self._shuffles, self._epochs = config.train.batch_size, split == "train", count()
        self.in_feats: int = config.transforms.width
        self.classes: list[Any] = config.labels[0].values if config.labels else []
        """The label that each class index stands for."""

    def __len__(self) -> int:
        return -(-len(self._examples) // self._size)

    def __iter__(self) -> Iterator[Minibatch]:
        epoch = next(self._epochs)
        return (self._batch(epoch, index) for index in range(len(self)))

    def ids(self, block: Any) -> list[Any]:
        """The user's id of each of a block's destination nodes."""
        nodes, layout, found = block.dstdata[NID].numpy(), self._store.layout, []
        for part, rows in ids.by_part(np.sort(nodes)).items():
            kind = self._store.snapshot.id_types[layout.type_of(part)]
            found += id_types.as_published(layout.nodes.read(part)["id"].take(rows), kind).to_pylist()
        return [found[place] for place in np.argsort(np.argsort(nodes))]

    def _batch(self, epoch: int, index: int) -> Minibatch:
        examples, reader, sampler = self._examples, self._reader, self._sampler
        positions = np.arange(index * self._size, min((index + 1) * self._size, len(examples)))
        rows = examples.table.pick(positions, salt(sampler.seed, "order", epoch * self._shuffles))
        ends, labels = examples.seeds(reader, rows), examples.targets(reader, rows)
        seeds, places = sampler.frontier(ends.ravel())
        if are_pairs := len(ends) == 2:
            labels = places.reshape(ends.shape)
        left_out = EdgeSet(*ends) if are_pairs and self._shuffles else None
        frontier, blocks = sampler.expand(reader, seeds, epoch * len(self) + index, left_out)
        graphs = list(map(dgl_block, blocks, [len(frontier), *map(len, blocks)]))
        for graph in graphs:
            graph.srcdata[NID] = torch.from_numpy(frontier.nodes[: graph.num_src_nodes()])
            graph.dstdata[NID] = graph.srcdata[NID][: graph.num_dst_nodes()]
        inputs = torch.from_numpy(sampler.inputs(reader, frontier)[0])
        return Minibatch(graphs, inputs, None if labels is None else torch.tensor(labels))
