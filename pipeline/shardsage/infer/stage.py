"""Embed: a model's rows for every node, for those that have changed, or for listed ones, and its answers."""

import posixpath
from functools import partial

from shardsage.infer.fingerprints import take_fingerprints
from shardsage.infer.only import Listing, listed_files, write_listed
from shardsage.infer.passes import Inference
from shardsage.infer.predictions import Answers, answerable, prediction_path, write_predictions
from shardsage.infer.since import Since
from shardsage.infer.writing import Writer, whole_part, write_parts
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish.manifest import part_path
from shardsage.publish.request import Draft, Written
from shardsage.storage.records import FileChecksum, Outcome
from shardsage.store.cache import Store


class Embedding:
    def __init__(self, job: Job, store: Store, model: Model, listing: Listing | None) -> None:
        self._job, self._store, self._model = job, store, model
        self._listed = listed_files(listing.find(store)) if listing else {}
        self._asked = answerable(job, store.snapshot, model.card)

    @property
    def paths(self) -> list[str]:
        """Of the files that `write` makes."""
        parts = (part for part, rows in enumerate(self._store.snapshot.part_rows) if rows)
        return list(self._listed) or [part_path(self._store.layout, part) for part in parts]

    @property
    def prediction_paths(self) -> list[str]:
        return [
            prediction_path(questions, path)
            for questions, _ in self._asked
            for path in self.paths
            if posixpath.dirname(path) == questions.stored.types[0]
        ]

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
        listed, predicted = {path: nodes for path, (nodes, _) in self._listed.items()}, []
        for questions, head in self._asked:
            answers = Answers.of(self._store, inference.model, questions, head)
            predicted += write_predictions(self._job, self._store, answers, draft, listed)
        computed = sum(outcome.count for outcome in outcomes if not outcome.reused)
        return Written(_below(draft.folder, outcomes), _below(draft.predictions, predicted), changes, computed)


def _below(folder: str, outcomes: list[Outcome]) -> dict[str, FileChecksum]:
    return {url.removeprefix(f"{folder}/"): file for outcome in outcomes for url, file in outcome.files.items()}
