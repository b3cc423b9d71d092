"""The real stages with their tasks run in this process, for tests that are not about Ray."""

from contextlib import nullcontext
from dataclasses import asdict

from shardsage.runtime.executor import OneProcess
from shardsage.storage.workdir import Workdir
from shardsage.train.loop import Trainer


def open_inline(job):
    return nullcontext(OneProcess(Workdir(job.workdir)))


def launch_inline(plan, cluster, layout, _):
    return asdict(Trainer(plan, cluster.reader(layout)).run()) | {"workers": 1}
