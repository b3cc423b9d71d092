"""W_self h_v + W_neigh max(ReLU(W_pool h_u + b_pool)) + b"""

from shardsage.nn.sage import PoolingSage


class Conv(PoolingSage):
    dgl_name = "pool"
    reducer = "max"
