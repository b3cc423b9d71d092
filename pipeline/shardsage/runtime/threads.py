"""How a process's threads share the CPUs, with each other and with other programs."""

import os
import sys

MAX_THREADS = 8  # of torch, in one process
# By default torch's threads spin for milliseconds while they wait for each other. On a busy machine that keeps
# the CPU from the very thread that they wait for, at every operation.
SHORT_SPIN = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "3000")}
BACKGROUND = "shardsage-background"  # how their names start


def run_in_background() -> None:
    """This thread keeps its fair share of a CPU, but on waking no longer interrupts the one that runs there."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
