"""How background threads share the CPUs with the model."""

import os
import sys

BACKGROUND = "shardsage-background"  # how their names start


def run_in_background() -> None:
    """This thread keeps its fair share of a CPU, but on waking no longer interrupts the one that runs there."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
