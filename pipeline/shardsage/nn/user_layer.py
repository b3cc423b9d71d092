"""The user's own module, built and called as DGL's layers are."""

import inspect
from typing import Any

from torch import Tensor

from shardsage.errors import JobError
from shardsage.nn.backend import UserLayer
from shardsage.nn.layer import Layer, LayerShape, edge_inputs, using_all_parameters
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block


class UserConv(Layer):
    """`Class(in_feats, out_feats)` and `forward(block, feat)`. Each also gets the extras that it names."""

    def __init__(self, code: UserLayer, shape: LayerShape) -> None:
        super().__init__()
        self._name, self._width, kind = code.name, shape.width_out, code.load()
        sizes = _named(kind, num_rels=shape.relations, edge_feats=shape.edge_width)
        try:
            inspect.signature(kind).bind(shape.width_in, shape.width_out, **sizes)
        except TypeError as error:
            raise JobError(
                f"model.layer: {code.name} cannot be built as Class(in_feats, out_feats): {error}. "
                "Wrap it in a class that fills in the other arguments."
            ) from None
        self.module = kind(shape.width_in, shape.width_out, **sizes)
        self._takes = set(inspect.signature(kind.forward).parameters)

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        from shardsage.nn.stock import DGLError, dgl_block

        graph, extras = dgl_block(block, len(sources), sources.device), {}
        if "edge_weight" in self._takes:
            extras["edge_weight"] = graph.edata.get("weight")
        if "etypes" in self._takes and block.relations is not None:
            extras["etypes"] = beside(block.relations, sources)
        if "edge_feat" in self._takes:
            extras["edge_feat"] = edge_inputs(block, sources)
        try:
            out = self.module(graph, sources.float(), **extras)
        except DGLError as error:
            raise JobError(f"model.layer: {self._name} failed in DGL: {error}") from None
        if out.ndim < 2 or (out := out.flatten(1)).shape != (len(block), self._width):
            raise JobError(
                f"model.layer: {self._name} returned the shape {tuple(out.shape)} for {len(block)} destination "
                f"nodes. It has to give each of them out_feats = {self._width} values, over all its heads."
            )
        return using_all_parameters(out, self).to(targets.dtype).contiguous()


def _named(function: Any, **offered: int) -> dict[str, int]:
    return {name: value for name, value in offered.items() if name in inspect.signature(function).parameters}
