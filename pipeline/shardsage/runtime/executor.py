"""The one interface through which stages run their tasks. Ray is imported only when they go to it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

from shardsage import progress
from shardsage.errors import from_system
from shardsage.job import Job
from shardsage.runtime import discovery
from shardsage.runtime.hosts import THIS_HOST, Host
from shardsage.runtime.metrics import Metrics
from shardsage.runtime.torch_state import default_torch_state
from shardsage.storage.workdir import Workdir

if TYPE_CHECKING:
    from shardsage.runtime.cluster import RayCluster

T = TypeVar("T")
R = TypeVar("R")


class Executor(ExitStack):
    """Runs tasks one after another in this process until `scale_out`, and on Ray's hosts from then on."""

    def __init__(self, workdir: Workdir) -> None:
        super().__init__()
        self.metrics = Metrics(workdir)
        self.ray: RayCluster | None = None
        self._workdir = workdir
        self._job: Job | None = None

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
        asked = job.cluster.cpus or job.cluster.gpus or (job.train.workers or 1) > 1 or executor.remote
        if asked or discovery.is_connected() or discovery.running_address():
            executor.scale_out()
        return executor

    def scale_out(self) -> "RayCluster":
        """For work that is worth the seconds that Ray takes to start."""
        if not self.ray:
            from shardsage.runtime.provisioning import open_cluster

            assert self._job
            self.ray = self.enter_context(open_cluster(self._job.cluster, self._workdir, self.metrics))
        return self.ray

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
        return self.ray.hosts if self.ray else [THIS_HOST]

    @property
    def cpus(self) -> int:
        return sum(host.cpus for host in self.hosts)

    @property
    def gpus(self) -> int:
        return sum(host.gpus for host in self.hosts) * self.uses_gpus

    @property
    def uses_gpus(self) -> bool:
        return bool(self.ray and self.ray.uses_gpus)

    def regroup(self) -> None:
        """Take note of hosts that have come or gone."""
        if self.ray:
            self.ray.regroup()

    def map(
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
        with default_torch_state(), self.metrics.tasks(label, len(items)) as count_item:
            for item in items:
                try:
                    results.append(function(item))
                except OSError as error:
                    raise from_system(error) from None
                count_item()
        return results
