"""Tables derived from the store for one job: splits, labels, model inputs and views of the edges.

They are built part by part, kept in the workdir's cache, and served by shard owners like the store itself.
"""
