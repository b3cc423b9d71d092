"""One relation's edges."""

from shardsage.tasks.links import LinkTask

Objective = LinkTask
