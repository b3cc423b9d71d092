"""Drawing, gathering and reducing on a GPU: the store's kernels as torch operations, with equal results."""
