"""The model written with stock DGL, as the reference for every fast path."""

import shardsage.nn.stock  # noqa: F401  (prepares the import of DGL)
import torch
from torch import nn
from torch.nn import functional

# isort: split
import dgl
from dgl.nn.pytorch import SAGEConv


def stock_graph(lists, sources):
    src, dst = torch.tensor(lists.nodes), torch.tensor(lists.targets)
    return dgl.create_block((src, dst), num_src_nodes=sources, num_dst_nodes=len(lists))


class StockConv(nn.Module):
    """Stock SAGEConv with our saved weights. `meanpool` is Linear and ReLU, then stock `mean`."""

    def __init__(self, weights, aggregator):
        super().__init__()
        weights = dict(weights)
        width_out, width_in = weights["fc_neigh.weight"].shape
        self.pool = None
        if aggregator == "meanpool":
            self.pool = nn.Linear(width_in, width_in)
            self.pool.load_state_dict({name: weights.pop(f"fc_pool.{name}") for name in ("weight", "bias")})
        self.conv = SAGEConv(width_in, width_out, "mean" if self.pool else aggregator)
        self.conv.load_state_dict(weights)

    def forward(self, lists, h):
        weights = None
        if lists.weights is not None and self.conv._aggre_type in ("mean", "gcn"):
            # DGL divides by the number of neighbours, not by their weights' sum.
            weights = torch.tensor(lists.weights * (lists.mean_scales() * lists.counts)[lists.targets]).float()
        sources = functional.relu(self.pool(h)) if self.pool else h
        return self.conv(stock_graph(lists, len(h)), (sources, h[: len(lists)]), weights)

    def gradient(self, name):
        module = self.pool if self.pool and name.startswith("fc_pool") else self.conv
        return module.get_parameter(name.removeprefix("fc_pool.") if module is self.pool else name).grad


@torch.no_grad()
def whole_graph_forward(weights, architecture, blocks, h):
    for i, lists in enumerate(blocks):
        prefix, last = f"layers.{i}.", i == len(blocks) - 1 and not architecture.dense_layers
        own = {
            k.removeprefix(f"{prefix}conv."): v for k, v in weights.items() if k.startswith(f"{prefix}conv.")
        }
        out = StockConv(own, architecture.aggregator)(lists, h)
        h = out + h if architecture.residual and out.shape == h.shape else out
        if architecture.layer_norm and not last:
            h = functional.layer_norm(
                h, h.shape[1:], weights[f"{prefix}norm.weight"], weights[f"{prefix}norm.bias"]
            )
        h = h if last else functional.relu(h)
        h = functional.normalize(h) if architecture.normalize == "each" else h
    for i in range(architecture.dense_layers):
        h = functional.linear(functional.relu(h), weights[f"dense.{i}.weight"], weights[f"dense.{i}.bias"])
    return (h if architecture.normalize == "none" else functional.normalize(h)).numpy()
