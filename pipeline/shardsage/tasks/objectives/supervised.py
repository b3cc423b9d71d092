"""The labels alone."""

from shardsage.tasks.labels import LabelTask

Objective = LabelTask
