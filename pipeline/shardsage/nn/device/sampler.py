"""`sampling.Sampler` on the device, for many steps at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.device import hashing
from shardsage.nn.device.columns import Resident
from shardsage.nn.device.graph import DeviceAdjacency, Drawn
from shardsage.nn.device.slots import Slots
from shardsage.nn.tensors import beside
from shardsage.sampling.batch import Batch, Sampler
from shardsage.sampling.block import Hop
from shardsage.store.native import Array
from shardsage.store.reader import Reader

_MAX_FANOUT = 128  # drawing takes its square
_BYTES_FOR_A_SLOT = 48  # while it is drawn


class DeviceSampler:
    """Draws the very neighbours that `sampler` would, into Slots, and never waits for the device."""

    def __init__(self, sampler: Sampler, features: Resident, reader: Reader) -> None:
        self._sampler, self._table, self._numbering = sampler, features.table, features.numbering
        self._keys = self._numbering.load(lambda nodes: reader.gather(reader.keys, nodes).view(np.int64))
        self._lists = DeviceAdjacency(sampler.hops[0].edges, self._numbering)

    @staticmethod
    def can_draw(sampler: Sampler) -> bool:
        """Plain hops over one table of lists."""
        edges = sampler.hops[0].edges
        return not (sampler.neighbor_dropout or edges.most_runs) and all(
            hop == Hop(edges, hop.fanout, hop.replace, hop.shuffle) and hop.fanout <= _MAX_FANOUT
            for hop in sampler.hops
        )

    @staticmethod
    def rows(sampler: Sampler, seeds: int) -> int:
        """Of a batch's inputs."""
        return seeds * math.prod(
            1 + hop.fanout for hop in sampler.hops[: -1 if sampler.average_outer else None]
        )

    def batch_bytes(self, seeds: int) -> int:
        slots = seeds * math.prod(1 + hop.fanout for hop in self._sampler.hops)
        row_bytes = self._table[0].nbytes * (1 + self._sampler.average_outer)
        return slots * _BYTES_FOR_A_SLOT + self.rows(self._sampler, seeds) * row_bytes

    def batches(self, seeds: Sequence[Array], steps: Sequence[int]) -> list[Batch]:
        """One for each step. All have as many rows as that of the most seeds."""
        sampler, table, depths = self._sampler, self._table, range(len(self._sampler.hops))
        padded = np.zeros((len(steps), max(map(len, seeds))), np.int64)
        for row, own in zip(padded, seeds, strict=True):
            row[: len(own)] = own
        salts = [[sampler.neighbors_key(step, depth) for step in steps] for depth in depths]
        salts.append([sampler.dropout_key(step) for step in steps])
        *rng_keys, dropout_keys = beside(np.array(salts).view(np.int64), table)
        frontier, hops = self._numbering.rows(padded).int(), []  # [steps, rows]
        for depth, hop, rng_key in zip(depths, sampler.hops, rng_keys, strict=True):
            drawn = self._draw(hop, frontier, rng_key[:, None])
            filled, shares = drawn.filled.view_as(frontier), drawn.shares(table.dtype)
            if sampler.is_averaged(depth):
                means = nn.functional.embedding_bag(drawn.rows, table, mode="sum", per_sample_weights=shares)
                each = zip(filled, means.unflatten(0, frontier.shape), strict=True)
                hops.append([Slots(filled=own, shares=None, reduced=mean) for own, mean in each])
            else:
                each = zip(filled, shares.unflatten(0, frontier.shape), strict=True)
                hops.append([Slots(filled=own, shares=share) for own, share in each])
                frontier = torch.cat([frontier, drawn.rows.unflatten(0, frontier.shape).flatten(1)], dim=1)
        places: Any = torch.arange(
            padded.shape[1], device=table.device
        )  # layers take tensors for a Batch's arrays
        step_keys: list[Any] = [hashing.RngKey(own) for own in dropout_keys]
        rows = zip(
            seeds, self._keys[frontier], nn.functional.embedding(frontier, table), step_keys, *hops, strict=True
        )
        return [
            Batch(places[: len(own)], keys, inputs, blocks[::-1], rng_key)
            for own, keys, inputs, rng_key, *blocks in rows
        ]

    def _draw(self, hop: Hop, targets: Tensor, rng_keys: Tensor) -> Drawn:
        keys = self._keys[targets]
        shuffle = hashing.mix_(keys ^ ~rng_keys).flatten() if hop.shuffle else None
        streams = hashing.mix_(keys ^ rng_keys).flatten()
        return self._lists.sample(targets.flatten(), streams, hop.fanout, hop.replace, shuffle)
