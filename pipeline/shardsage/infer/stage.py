"""Embed: a model's rows for every node, for those that have changed, or for listed ones."""

from functools import partial

from shardsage.infer.fingerprints import take_fingerprints
from shardsage.infer.only import Listing, listed_files, write_listed
from shardsage.infer.passes import Inference
from shardsage.infer.since import Since
from shardsage.infer.writing import Writer, whole_part, write_parts
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish.manifest import part_path
from shardsage.publish.request import Draft, Written
from shardsage.store.cache import Store


class Embedding:
    def __init__(self, job: Job, store: Store, model: Model, listing: Listing | None) -> None:
        self._job, self._store, self._model = job, store, model
        self._listed = listed_files(listing.find(store)) if listing else {}

    @property
    def paths(self) -> list[str]:
        """Of the files that `write` makes."""
        parts = (part for part, rows in enumerate(self._store.snapshot.part_rows) if rows)
        return list(self._listed) or [part_path(self._store.layout, part) for part in parts]

    def write(self, draft: Draft) -> Written:
        inference = Inference(self._job, self._store, self._model.copied_to(self._store.workdir))
        writer, changes = Writer.of(inference, draft.folder), None
        if self._listed:
            outcomes = write_listed(inference, writer, self._listed)
        elif draft.earlier:
            since = Since(self._store, draft, draft.earlier, take_fingerprints(inference, draft.inputs))
            outcomes, changes = since.write(inference, writer), since.changes()
        else:
            take_fingerprints(inference, draft.inputs)  # for the next night
            outcomes = write_parts(inference, partial(whole_part, writer), draft.outcomes)
        files = {url.removeprefix(f"{draft.folder}/"): file for o in outcomes for url, file in o.files.items()}
        return Written(files, changes, sum(outcome.count for outcome in outcomes if not outcome.reused))
