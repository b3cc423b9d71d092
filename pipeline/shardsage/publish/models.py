"""Which model a run is made with or served by, and whether it can read a graph."""

import posixpath

import pyarrow as pa

from shardsage import progress
from shardsage.errors import JobError
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest
from shardsage.storage.workdir import Workdir
from shardsage.store.id_types import is_numeric, named, stored_type
from shardsage.store.snapshot import IdSpace, Snapshot


def model_at(workdir: Workdir, url: str | None) -> Model:
    """The one that the user names, or else CURRENT."""
    if not (model := Model.find(url or workdir.url)):
        advice = "--model names a model's folder or a workdir" if url else "Run `shardsage train` first"
        raise JobError(f"There is no trained model in {url or workdir.url}. {advice}.")
    return model


def model_of(workdir: Workdir, run: RunManifest) -> Model:
    if not (model := Model.find(workdir.models.entry(run.model))):
        raise JobError(
            f"The model {run.model}, which made the run {run.run}, is gone from the workdir. "
            "Restore it, or publish a new run with `shardsage run`."
        )
    return model


def check_reads(model: Model, snapshot: Snapshot) -> None:
    """Refuse other features than the model's, and ids among which it would not find its learned vectors."""
    card = model.card
    names = card.transforms.names_in(snapshot)
    learned = {name: own for name, own in names.items() if own in card.architecture.id_types}
    if not learned or card.graph == snapshot.manifest.id:
        return
    if not (trained := card.ids or _ids_of_first_release(model)):
        progress.say(f"The model {card.id} does not record its ids' type, so that was not checked")
        return
    for name, own in learned.items():
        now, then = snapshot.id_types[name], trained.types[own]
        if name != own:
            problem, remedy = f"the type '{own}', which is now called '{name}'", f"Call it '{own}'"
        elif not _hash_alike(named(now), named(then)):
            problem, remedy = f"{name} ids of the type {then}, which are now {now}", f"Deliver them as {then}"
        elif snapshot.manifest.id_salt != trained.salt:
            problem, remedy = f"ids under graph.id_salt {trained.salt}", "Set that again"
        else:
            continue
        raise JobError(
            f"The model {card.id} learned vectors for {problem}, so it would recognise none. "
            f"{remedy}, or run `shardsage train` on these tables."
        )


def _hash_alike(kind: pa.DataType, other: pa.DataType) -> bool:
    """Numbers are hashed by value and all else by its bytes, of which a UUID has others than its text."""
    kinds = [stored_type(kind), stored_type(other)]
    is_uuid_and_text = pa.large_string() in kinds and any(map(pa.types.is_fixed_size_binary, kinds))
    return is_numeric(kind) == is_numeric(other) and not is_uuid_and_text


def _ids_of_first_release(model: Model) -> IdSpace | None:
    """Its cards lack them, but the model's own workdir may have its graph, or a run that it made."""
    parent = posixpath.dirname(model.folder)
    if (home := Workdir(posixpath.dirname(parent))).models.url != parent:
        return None
    if (snapshot := Snapshot.current(home)) and snapshot.manifest.id == model.card.graph:
        return snapshot.id_space
    runs = (run for run in RunManifest.all(home) if run.model == model.card.id)
    first = min(runs, key=lambda run: (run.graph != model.card.graph, run.created), default=None)
    if not first or not set(model.card.architecture.id_types) <= set(first.id_types):
        return None
    return IdSpace(types=first.id_types, salt=first.id_salt)
