"""Layers' steps as compiled kernels, and their twins in plain torch for a GPU."""
