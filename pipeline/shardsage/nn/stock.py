"""DGL itself: how it is imported, and a Block as one of its blocks."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardsage.errors import JobError
from shardsage.nn.tensors import onto
from shardsage.runtime.environment import with_variables
from shardsage.sampling.block import Block

if not find_spec("dgl"):
    raise JobError(
        "model.backend: dgl, model.layer and shardsage.batches need DGL. "
        "Install it on every host with `python -m shardsage.install_dgl`."
    )

with with_variables({"DGLBACKEND": "pytorch"}):  # else DGL writes a config file into the user's home
    import dgl
    import dgl.nn
    from dgl import NID, DGLError
    from dgl.nn.pytorch import SAGEConv

__all__ = ["NID", "DGLError", "SAGEConv", "dgl_block", "edge_weight"]

_CPU = torch.device("cpu")


def dgl_block(block: Block, sources: int, device: torch.device = _CPU) -> Any:
    """Its edges keep their order."""
    lists = (torch.tensor(block.offsets), torch.tensor(block.nodes), torch.arange(len(block.nodes)))
    graph = dgl.create_block(("csc", lists), num_src_nodes=sources, num_dst_nodes=len(block))
    try:
        graph = graph.to(device)
    except DGLError:
        raise JobError(
            "This build of DGL has no CUDA kernels, which model.backend: dgl and model.layer need on a GPU. "
            "Install DGL's CUDA build, or set cluster.gpus to 0."
        ) from None
    for name, values in {dgl.ETYPE: block.relations, "age": block.ages, "feat": block.edge_rows}.items():
        if values is not None:
            graph.edata[name] = onto(values, device)
    if (weights := edge_weight(block, device)) is not None:
        graph.edata["weight"] = weights
    return graph


def edge_weight(block: Block, device: torch.device) -> Tensor | None:
    """Each list's have a mean of 1, since DGL's mean divides by the number of edges and not by their weight."""
    if block.weights is None:
        return None
    return onto(
        (block.weights * (block.mean_scales() * block.counts)[block.targets]).astype(np.float32), device
    )
