"""W_self h_v + W_neigh LSTM(h_u in list order) + b"""

from torch import Tensor

from shardsage.nn.fused.lstm import last_states
from shardsage.nn.sage import Sage
from shardsage.sampling.block import Block


class Conv(Sage):
    dgl_name = "lstm"

    def reduce(self, block: Block, sources: Tensor) -> Tensor:
        return last_states(self.lstm, sources, block)
