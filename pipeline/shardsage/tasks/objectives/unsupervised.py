"""Random walks alone."""

from shardsage.tasks.walks import WalkTask

Objective = WalkTask
