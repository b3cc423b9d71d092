"""What a user would do without a graph model: a linear model, and boosted trees, on a flat table."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.tasks.labels.aggregates import Aggregates
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.outcome import Outcome
from shardsage.tasks.labels.samples import MAX_VALUES, Sample, Samples
from shardsage.tasks.labels.trees import fit_trees, telling_columns


def compare(
    metrics: LabelMetrics,
    samples: Samples,
    names: tuple[str, str],
    training: Aggregates,
    published: Aggregates,
    reader: Reader,
) -> dict[str, Outcome]:
    """The linear model's and the trees', by these names. Held-out rows are read from the `published` graph."""
    from shardsage.tasks.labels.probe import fit_probe

    fitted, tried = samples.fitted, samples.tried
    columns = _columns(metrics, training, reader, fitted, MAX_VALUES // max(len(fitted), len(tried)))

    def table_of(aggregates: Aggregates, sample: Sample) -> Array:
        return np.concatenate([run[:, columns] for run in aggregates.runs(reader, sample.asked)])

    table, tried_table = table_of(training, fitted), table_of(published, tried)
    models: dict[str, Callable[[Array], Array]] = {
        names[0]: fit_probe(metrics, table, fitted, tried_table, tried)
    }
    if trees := fit_trees(metrics, table, fitted, tried_table, tried):
        models[names[1]] = trees.logits
    del table, tried_table
    answers = {
        split: [
            [model(run[:, columns]) for model in models.values()] for run in published.runs(reader, own.asked)
        ]
        for split, own in samples.scored.items()
    }
    outcomes = {
        name: Outcome.of(
            metrics, samples.scored, {s: np.concatenate([run[i] for run in own]) for s, own in answers.items()}
        )
        for i, name in enumerate(models)
    }
    return outcomes | ({names[1]: replace(outcomes[names[1]], settings=trees.settings)} if trees else {})


def _columns(
    metrics: LabelMetrics, aggregates: Aggregates, reader: Reader, sample: Sample, most: int
) -> Array | slice:
    """Of a table that is too wide to hold, those that tell most in the rows that do fit."""
    if (width := aggregates.width(reader, sample.asked)) <= most:
        return slice(None)
    first = sample[: MAX_VALUES // width]
    table = np.concatenate(list(aggregates.runs(reader, first.asked)))
    return np.union1d(0, telling_columns(metrics.labels, table, first.targets, most))
