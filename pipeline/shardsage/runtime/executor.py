"""The one interface through which stages run their tasks. Ray is imported only when they go to it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from shardsage import progress
from shardsage.errors import RunError, from_system
from shardsage.job import Job
from shardsage.runtime import discovery
from shardsage.runtime.hosts import TASKS_PER_GPU, THIS_HOST, Host, cpus_here
from shardsage.runtime.metrics import Metrics
from shardsage.runtime.torch_state import GPU_ADVICE, default_torch_state, sees_cuda
from shardsage.storage.workdir import Workdir

if TYPE_CHECKING:
    from shardsage.runtime.cluster import RayCluster


class Executor(ExitStack):
    """Runs tasks one after another in this process until `scale_out`, and on Ray's hosts from then on.

    A job that asks for one GPU and for nothing else stays in this process, with a thread for each CPU.
    """

    def __init__(self, workdir: Workdir) -> None:
        super().__init__()
        self.metrics = Metrics(workdir)
        self.ray: RayCluster | None = None
        self._workdir = workdir
        self._job: Job | None = None
        self._here = THIS_HOST

    @staticmethod
    def for_job(job: Job) -> "Executor":
        """On Ray from the start if one is running, or the job asks for what only Ray has."""
        executor = Executor(Workdir(job.workdir))
        executor._job = job
        if discovery.names_job_server() and not discovery.is_connected():
            progress.say(
                "RAY_ADDRESS names Ray's job server, which takes work only from `ray job submit`. "
                "This command runs on this machine"
            )
        cluster = job.cluster
        asked = cluster.cpus or (cluster.gpus or 0) > 1 or (job.train.workers or 1) > 1 or executor.remote
        if asked or discovery.is_connected() or discovery.running_address():
            executor.scale_out()
        elif cluster.gpus:
            if not sees_cuda():
                raise RunError(f"cluster.gpus asks for a GPU, but torch cannot use one here. {GPU_ADVICE}")
            executor._here = replace(THIS_HOST, cpus=cpus_here(), gpus=1)
        return executor

    def scale_out(self) -> None:
        """For work that is worth the seconds that Ray takes to start."""
        if not (self.ray or self.uses_gpus):
            from shardsage.runtime.provisioning import open_cluster

            assert self._job
            self.ray = self.enter_context(open_cluster(self._job.cluster, self._workdir, self.metrics))

    @property
    def remote(self) -> bool:
        """Whether even a host's own shards are read through their actor."""
        return bool(self._job and self._job.graph.access == "remote")

    @property
    def replicate(self) -> float:
        """The largest share of other hosts' rows that a host may copy."""
        share = self._job.graph.replicate if self._job else None
        return 1 if share is None else share

    @property
    def hosts(self) -> Sequence[Host]:
        return self.ray.hosts if self.ray else [self._here]

    @property
    def cpus(self) -> int:
        return sum(host.cpus for host in self.hosts)

    @property
    def gpus(self) -> int:
        return sum(host.gpus for host in self.hosts) * self.uses_gpus

    @property
    def uses_gpus(self) -> bool:
        return self.ray.uses_gpus if self.ray else bool(self._here.gpus)

    @property
    def processes_per_gpu(self) -> int:
        """The most that share one for their tasks."""
        return TASKS_PER_GPU if self.ray else 1

    def regroup(self) -> None:
        """Take note of hosts that have come or gone."""
        if self.ray:
            self.ray.regroup()

    def map[T, R](
        self,
        label: str,
        function: Callable[[T], R],
        items: Sequence[T],
        hosts: Sequence[str] = (),
        *,
        gpu: bool = False,
    ) -> list[R]:
        """Run a task for each item, on its entry of `hosts` if there is one, and stop at the first error.

        With `gpu`, a task gets a share of a GPU if its host has one.
        """
        if self.ray:
            return self.ray.map(label, function, items, hosts, gpu=gpu)
        results = []
        with default_torch_state(), self.metrics.tasks(label, len(items)) as count_item, ExitStack() as stack:
            each: Callable[..., Iterator[R]] = map
            if self.cpus > 1:
                stack.callback((threads := ThreadPoolExecutor(self.cpus)).shutdown, cancel_futures=True)
                each = threads.map
            try:
                for result in each(function, items):
                    results.append(result)
                    count_item()
            except OSError as error:
                raise from_system(error) from None
        return results
