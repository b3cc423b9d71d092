"""A label for each question about a node or a pair: one of several classes, a set of them, or a quantity."""

from shardsage.tasks.labels.task import LabelTask

__all__ = ["LabelTask"]
