"""A label for each node: one of several classes, a set of them, or a quantity."""

from shardsage.tasks.labels.task import LabelTask

__all__ = ["LabelTask"]
