"""A graph's id. Tables that hold what they held before keep it, and with it their models and runs."""

from functools import partial

import numpy as np

from shardsage.errors import DamagedError
from shardsage.runtime.executor import Executor
from shardsage.storage.records import digest
from shardsage.store.edges import StoredEdges, merged
from shardsage.store.pairs import Packing
from shardsage.store.placement import map_parts
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Manifest, Snapshot


def graph_id(new: Snapshot, earlier: Snapshot | None, executor: Executor) -> str:
    contents = _contents(new.manifest)
    if earlier and (_contents(earlier.manifest) == contents or _upgrades(new, earlier, executor)):
        return earlier.manifest.id
    return contents


def _contents(manifest: Manifest) -> str:
    return digest(manifest.node_types, manifest.relations, manifest.files, *manifest.labels)


def _upgrades(new: Snapshot, old: Snapshot, executor: Executor) -> bool:
    """Whether `old` is `new` in version 1 of the format, which merged events and had 32-bit weights."""

    def without_lists(manifest: Manifest) -> str:
        files = {path: file for path, file in manifest.files.items() if not path.startswith("edges/")}
        return digest(manifest.settings, manifest.node_types, files)

    if old.manifest.version > 1 or without_lists(old.manifest) != without_lists(new.manifest):
        return False
    both = [(StoredEdges.of(new, r.name), StoredEdges.of(old, r.name)) for r in new.manifest.relations]
    try:
        return all(
            map_parts(executor, "upgrading", partial(_agree, both, new.packing), new.layout, new.layout.parts)
        )
    except DamagedError:
        return False


def _agree(both: list[tuple[StoredEdges, StoredEdges]], packing: Packing, reader: Reader, part: int) -> bool:
    for new, old in both:
        ours, theirs = merged([new.read(reader, part)], packing), old.read(reader, part)
        arrays = [(ours.lists.offsets, theirs.lists.offsets), (ours.lists.nodes, theirs.lists.nodes)]
        arrays += [(ours.weights.astype(np.float32), theirs.weights), (ours.splits, theirs.splits)]
        if not all(np.array_equal(*pair, equal_nan=True) for pair in [*arrays, (ours.times, theirs.times)]):
            return False
    return True
