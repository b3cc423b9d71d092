"""The real stages with their tasks run in this process, for tests that are not about Ray."""

from dataclasses import asdict

from shardsage.cluster.actors import Owner
from shardsage.cluster.hosts import Cluster, Host
from shardsage.train.loop import Trainer


class InlineCluster(Cluster):
    def __init__(self):
        super().__init__([Host("here", "127.0.0.1", 2)], remote=False)

    def owners(self, shards):
        return (Owner("here", None),)

    def map(self, label, function, items, hosts=()):
        return [function(item) for item in items]


def launch_inline(plan, reader, *_):
    return asdict(Trainer(plan, reader).run())
