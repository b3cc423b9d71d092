"""Ray: starting or joining it, running tasks near their shards, and reading shards wherever they are."""
