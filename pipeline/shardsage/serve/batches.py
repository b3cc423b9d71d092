"""A split's examples as DGL blocks, for a training loop of the user's own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardsage.errors import JobError, suggest
from shardsage.features.questions import Asked
from shardsage.features.transforms import model_inputs
from shardsage.job import Job
from shardsage.nn.hops import training_hops
from shardsage.nn.stock import NID, dgl_block
from shardsage.sampling.batch import EdgeSet, Sampler, StoredFeatures
from shardsage.sampling.block import Block
from shardsage.sampling.times import Frontier
from shardsage.store import id_types, ids
from shardsage.store.cache import Store
from shardsage.store.csr import offsets_of
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.examples import LabelExamples
from shardsage.tasks.registry import task_to_train
from shardsage.train.plan import configure

_SPLITS = {"train": Split.TRAIN, "val": Split.VAL, "test": Split.TEST}


class Minibatch(NamedTuple):
    blocks: list[Any]  # DGL's, the first layer's first
    inputs: Tensor  # float32 [the first block's source nodes, in_feats]
    labels: Tensor | None
    """Of the last block's destination nodes, or for questions about pairs of each two in turn.

    For links, int64 [2, pairs]: queries and items among those nodes.
    """


class Batches:
    """Each pass over it is an epoch, with new neighbours and, for `train`, a new order."""

    def __init__(self, job: Job, store: Store, split: str, name: str | None = None) -> None:
        if split not in _SPLITS:
            raise JobError(f"The split is train, val or test, not {split!r}.")
        if name and name not in job.label_names:
            raise JobError(f"The job has no label '{name}'. {suggest(name, job.label_names)}")
        model = job.model.model_copy(update={"kind": "graphsage", "typed": bool(job.model.typed)})
        task = task_to_train(job.model_copy(update={"model": model}), store)
        sets = task.example_sets(_SPLITS[split])
        index = job.label_names.index(name) if name and task.labels else 0
        if not (sets and (examples := sets[index])):
            raise JobError(f"The job has no {split} examples for the objective {job.objective}.")
        config, view = configure(task)[0], task.view(_SPLITS[split])
        shared = config.transforms.model_copy(update={"reading": "shared"})  # a block has one kind of node
        features = StoredFeatures(model_inputs(store, shared, view.neighbors(store)), np.float32)
        self._sampler = Sampler(training_hops(store, config, view), features, False, job.seed)
        self._examples, self._store, self._reader = examples, store, store.reader()
        self._size, self._shuffles, self._epochs = config.train.batch_size, split == "train", count()
        self.in_feats: int = config.transforms.width
        self.row_feats: int = config.labels[index].width if config.labels else 0
        """The width of a question's own features: `dstdata["row"]` of the last block."""
        self.classes: list[Any] = config.labels[index].values if config.labels else []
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
        step = epoch * len(self) + index
        if isinstance(examples, LabelExamples):
            return self._questions(examples.asked(reader, rows), examples.targets(reader, rows), step)
        ends = examples.seeds(reader, rows)
        seeds, places = sampler.frontier(ends.ravel())
        are_pairs = len(ends) == 2
        left_out = EdgeSet(*ends) if are_pairs and self._shuffles else None
        labels = places.reshape(ends.shape) if are_pairs else examples.targets(reader, rows)
        return self._minibatch(*sampler.expand(reader, seeds, step, left_out), labels)

    def _questions(self, asked: Asked, labels: Array, step: int) -> Minibatch:
        """Each end of each question is a destination node of its own, however often it is asked about."""
        seeds, places = self._sampler.frontier(asked.seeds, asked.seed_times)
        frontier, blocks = self._sampler.expand(self._reader, seeds, step)
        if len(places) > len(seeds):
            frontier, blocks = _led_by(places, frontier, blocks)
        batch = self._minibatch(frontier, blocks, labels)
        if asked.inputs is not None:
            batch.blocks[-1].dstdata["row"] = torch.from_numpy(np.repeat(asked.inputs, len(asked.ends), axis=0))
        return batch

    def _minibatch(self, frontier: Frontier, blocks: list[Block], labels: Array | None) -> Minibatch:
        graphs = list(map(dgl_block, blocks, [len(frontier), *map(len, blocks)]))
        for graph in graphs:
            graph.srcdata[NID] = torch.from_numpy(frontier.nodes[: graph.num_src_nodes()])
            graph.dstdata[NID] = graph.srcdata[NID][: graph.num_dst_nodes()]
        inputs = torch.from_numpy(self._sampler.inputs(self._reader, frontier)[0])
        return Minibatch(graphs, inputs, None if labels is None else torch.tensor(labels))


def _led_by(places: Array, frontier: Frontier, blocks: list[Block]) -> tuple[Frontier, list[Block]]:
    """With copies of these rows in front of every layer's, and as the last layer's only targets."""
    copied = []
    for block in blocks:
        rows = np.append(places, np.arange(0 if block is blocks[-1] else len(block)))
        offsets = offsets_of(counts := block.counts[rows])
        block = block.take(
            offsets, np.arange(offsets[-1]) + np.repeat(block.offsets[rows] - offsets[:-1], counts)
        )
        copied.append(replace(block, nodes=block.nodes + len(places)))
    rows = np.append(places, np.arange(len(frontier)))
    return Frontier(frontier.nodes[rows], frontier.times and frontier.times[rows]), copied
