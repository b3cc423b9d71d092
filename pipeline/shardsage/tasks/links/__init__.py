"""Edges as query–item pairs: a query should score its own items above the rest of the catalogue."""

from shardsage.tasks.links.task import LinkTask

__all__ = ["LinkTask"]
