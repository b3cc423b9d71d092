"""The layers and the network. The only package that imports DGL."""
