"""The SAGEConv stack and its losses: the only importer of DGL. `card` and `metrics` load without torch."""
