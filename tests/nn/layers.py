"""Layers as a user would write them."""

import torch
from dgl.nn import EdgeGATConv, GATv2Conv, RelGraphConv, SAGEConv


class Attention(GATv2Conv):
    def __init__(self, in_feats, out_feats):
        super().__init__(in_feats, out_feats // 4, 4, feat_drop=0.1, residual=True, allow_zero_in_degree=True)


class Mean(SAGEConv):
    def __init__(self, in_feats, out_feats):
        super().__init__(in_feats, out_feats, "mean")


class Relational(torch.nn.Module):
    def __init__(self, in_feats, out_feats, num_rels):
        super().__init__()
        self.conv = RelGraphConv(in_feats, out_feats, num_rels)

    def forward(self, block, feat, etypes):
        return self.conv(block, feat, etypes)


class WithEdges(EdgeGATConv):
    def __init__(self, in_feats, out_feats, edge_feats):
        super().__init__(in_feats, edge_feats, out_feats, 1, allow_zero_in_degree=True)


class TooWide(GATv2Conv):
    def __init__(self, in_feats, out_feats):
        super().__init__(in_feats, out_feats, 2, allow_zero_in_degree=True)


class NeedsNeighbours(GATv2Conv):
    def __init__(self, in_feats, out_feats):
        super().__init__(in_feats, out_feats, 1)
