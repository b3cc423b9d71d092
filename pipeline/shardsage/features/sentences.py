"""Text as the vector of a pretrained sentence encoder, cached by content.

Where the encoder's files are comes from the job and is never saved, so a model's files alone cause no import
and no download.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import Field

from shardsage import storage
from shardsage.errors import JobError
from shardsage.features.pretrained import Pretrained, identity_of
from shardsage.features.words import Terms, Words
from shardsage.job import Job
from shardsage.storage.records import Record, digest
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.files import as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.snapshot import Holds

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Sentences(Record):
    """A missing or blank text gives zeros."""

    kind: Literal["text"] = "text"
    encoder: str
    """Its name on the hub, or else its checksum."""
    checksum: Digest
    """Of the encoder's files."""
    width: int
    column: Digest
    """Names the cache."""
    files: Annotated[Any, Field(exclude=True)] = None
    """A Pretrained."""
    part: Annotated[int | None, Field(exclude=True)] = None
    """Whose rows are being encoded. A node or an edge stays in its part, so each part has its own cache."""

    def reads(self, holds: Holds) -> bool:
        return holds == "words"

    def encode(self, column: pa.Array, out: Array, start: int) -> None:
        """Fill `width` columns of the float16 matrix `out`."""
        if pa.types.is_large_list(column.type):
            column = pc.binary_join(column, pa.scalar(" ", pa.large_string()))
        column = pc.utf8_trim_whitespace(column).fill_null("")
        present = np.asarray(pc.not_equal(column, ""))
        texts = column.filter(present).dictionary_encode()
        if len(texts):
            found = self.files.embed(texts.dictionary) if self.part is None else self._cached(texts.dictionary)
            out[present, start : start + self.width] = found[texts.indices.to_numpy()]

    def _cached(self, texts: pa.Array) -> Array:
        """Encodes the texts that the part's cache lacks, and adds them to it."""
        url, keys = f"{self.files.folder}/{self.column}/{self.part}.parquet", ids.keys_of(texts, salt("text"))
        old_keys, old = keys[:0], np.empty((0, self.width), np.float16)
        with suppress(OSError, pa.ArrowException, KeyError):  # a damaged cache counts as none
            stored = pq.read_table(pa.BufferReader(storage.read_bytes(url)), page_checksum_verification=True)
            old_keys, old = (as_numpy(stored[name].combine_chunks()) for name in ("key", "vector"))
        places = ids.KeyIndex(old_keys).find(keys)
        if not (is_new := places == ids.MISSING).any():
            return old[places]
        out = np.empty((len(keys), self.width), np.float16)
        out[is_new], out[~is_new] = self.files.embed(texts.filter(is_new)), old[places[~is_new]]
        # Training asks for only some of a part's texts. So the cache keeps its size, or twice a call's.
        others = np.setdiff1d(np.arange(len(old)), places)[: max(len(keys), len(old) - len(keys))]
        table = {"key": np.append(keys, old_keys[others]), "vector": vectors(np.vstack([out, old[others]]))}
        with storage.writing(url) as path:
            pq.write_table(pa.table(table), path, compression="none", write_page_checksum=True)
        return out


def with_sentences[R: Record](fitted: R, job: Job, *scope: str) -> R:
    """The job's text encoder, if it names one, in place of every vocabulary of text.

    `scope` keeps the caches of records with like-named columns apart.
    """
    if not (name := job.text_encoder) or not any(text_encoders(fitted)):
        return fitted
    files = Pretrained.fetch(name, Workdir(job.workdir))
    facts = {"encoder": identity_of(name), "checksum": files.checksum, "files": files, "width": files.width}
    return _changed(fitted, Terms, lambda _, path: Sentences(**facts, column=digest(path)), scope)


def check_has_text(job: Job, config: Record) -> None:
    if job.text_encoder and not any(text_encoders(config)):
        raise JobError(
            "The job names a text_encoder, but no feature is text. Mark one, as in kinds: {title: text}, "
            "or leave the encoder out."
        )


def with_files[R: Record](saved: R, job: Job) -> R:
    """Ready to encode: from the workdir's copy of the model's encoder, or else from what the job names."""
    workdir = Workdir(job.workdir)

    @cache
    def files_of(name: str, checksum: str) -> Pretrained:
        if not job.text_encoder:
            raise JobError(
                f"The model reads text with the encoder {name!r}. Name it as the job's text_encoder."
            )
        files = Pretrained(f"{workdir.text}/{checksum}")
        if not files.is_whole and Pretrained.fetch(job.text_encoder, workdir) != files:
            raise JobError(
                f"text_encoder: {job.text_encoder} has other files than the model was trained with ({name}). "
                "Name that encoder, as name@revision if the hub's has changed, or train a new model."
            )
        return files

    return _changed(
        saved, Sentences, lambda own, _: own.model_copy(update={"files": files_of(own.encoder, own.checksum)})
    )


def in_part[T](transforms: T, part: int) -> T:
    """For a task that encodes a part's rows, and so can use its cache."""
    return _changed(transforms, Sentences, lambda own, _: own.model_copy(update={"part": part}))


def reads_text_as(job: Job, saved: Record) -> bool:
    wanted = identity_of(job.text_encoder) if job.text_encoder else None
    return all(getattr(own, "encoder", None) == wanted for own in text_encoders(saved))


def text_encoders(value: Any) -> Iterator[Words | Sentences]:
    """Those at any depth of a record."""
    if isinstance(value, Words | Sentences):
        yield from [value] * (value.kind == "text")
    for inner in _members(value).values():
        yield from text_encoders(inner)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):  # long lists of numbers or words hold no encoder
        return dict(enumerate(value)) if value and isinstance(value[0], Record) else {}
    return dict(value) if isinstance(value, Record | dict) else {}


def _changed[R: Record](
    value: Any, kind: type[R], change: Callable[[R, tuple[str, ...]], Record], path: tuple[str, ...] = ()
) -> Any:
    """With `change(encoder, its path)` in place of each encoder of this kind, at any depth."""
    if isinstance(value, kind):
        return change(value, path)
    if not any(text_encoders(value)):
        return value
    inner = {name: _changed(own, kind, change, (*path, name)) for name, own in _members(value).items()}
    if isinstance(value, Record):
        return value.model_copy(update=inner)
    return inner if isinstance(value, dict) else list(inner.values())
