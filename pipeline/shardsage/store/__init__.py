"""The graph store: its format, the shards and their kernels, the shard actors, their client, and the cache."""
