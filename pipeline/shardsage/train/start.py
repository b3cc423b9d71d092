"""The network before the first step: random, from given id vectors, or from a parent."""

import psutil
import torch

from shardsage.errors import RunError
from shardsage.nn.architecture import FALLBACK_GAIN
from shardsage.nn.files import load_network
from shardsage.nn.id_table import IdTable
from shardsage.nn.network import Network
from shardsage.progress import size
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.train.plan import Plan
from shardsage.train.process_group import ProcessGroup

_POPULAR = 0.01  # the last value of a node of which nothing is known
_POOLED_GAIN = 0.1  # of PinSage's neighbourhood. Much more would blur the vectors
_BYTES_BESIDE_A_VECTOR = 64  # its key, optimiser state and place in the index, and what building that takes


def first_network(plan: Plan, reader: Reader, process_group: ProcessGroup) -> Network:
    """With this trainer's share of the id vectors."""
    config = plan.config
    torch.manual_seed(config.train.seed)
    if learned := plan.learned_ids:
        _check_memory(plan, process_group.size)
        keys, rows = learned.share(reader, process_group.rank, process_group.size)
        table = IdTable(keys, config.architecture.dim, process_group.size)
        network = Network(config, table)
        if start := learned.start:
            table.start_from(reader.gather(start, rows[run]) for run in table.runs())
            if not config.architecture.reads_history:
                _hand_on(network, learned.encoder)
        else:
            table.start_at_random(config.train.seed)
    else:
        network = Network(config)
    if parent := plan.parent:
        network.inherit(load_network(parent.folder, parent.card), head=parent.card.labels == config.labels)
    return network


@torch.no_grad()
def _hand_on(network: Network, encoder: Array | None) -> None:
    """Id vectors that come with an encoder rank well as they are, and their last value is for popularity.

    The layer then adds little of the neighbours, but enough to place a node without an id.
    """
    if encoder is None:
        for weight in network.encoder_weights:
            weight.zero_()
        return
    assert network.encoder
    network.encoder.weight.copy_(torch.tensor(encoder))
    gain = _POOLED_GAIN if network.architecture.kind == "pinsage" else FALLBACK_GAIN
    network.get_parameter("layers.0.conv.fc_neigh.weight").mul_(gain)
    network.get_parameter("layers.0.conv.fc_self.bias")[-1] = _POPULAR


def _check_memory(plan: Plan, trainers: int) -> None:
    architecture = plan.config.architecture
    needed = (plan.id_bytes + _BYTES_BESIDE_A_VECTOR * architecture.id_rows) // trainers
    if needed > (free := psutil.virtual_memory().available):
        raise RunError(
            f"The vectors of {architecture.id_rows:,} ids need {size(needed)} in each of {trainers} trainers, "
            f"but a host has {size(free)} of memory free. Add hosts, lower model.dim from {architecture.dim}, "
            "or set model.max_ids."
        )
