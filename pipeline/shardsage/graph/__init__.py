"""The store's format, mapped shards and their compiled kernels. Knows no Ray and no torch."""
