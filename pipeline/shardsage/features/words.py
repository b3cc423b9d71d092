"""Encoders of strings, whose inputs are mostly zero: categories, tags, and text by TF-IDF."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.storage.records import Record
from shardsage.store import ids
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.snapshot import Holds

WordKind = Literal["category", "tags", "text"]

MAX_VOCABULARY = 256
MAX_TERMS = 2048
_OVERFLOW_BUCKETS = 64
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"


class Words(Record):
    """A category or a list of tags, regardless of letter case. In version 1 of models also a text.

    A word of the vocabulary has an input of its own. Any other adds ±1 to a bucket by its hash, or is left out.
    """

    kind: WordKind
    vocabulary: list[str]
    buckets: int

    @staticmethod
    def fit(column: pa.Array, kind: WordKind) -> "Words":
        counts = _by_count(_words(column, kind)[1])
        common = counts["word"][:MAX_VOCABULARY]
        buckets = _OVERFLOW_BUCKETS if len(counts) > MAX_VOCABULARY else int(not len(counts))
        return Words(kind=kind, vocabulary=sorted(common.to_pylist()), buckets=buckets)

    @property
    def width(self) -> int:
        return len(self.vocabulary) + self.buckets

    def reads(self, holds: Holds) -> bool:
        return holds == "words"

    def entries(self, column: pa.Array) -> tuple[Array, Array, Array]:
        """The row, position and value of each input that is not zero."""
        rows, words = _words(column, self.kind)
        places = _places(words, self.vocabulary)
        cells = np.unique(rows[places >= 0] * self.width + places[places >= 0])
        values = np.ones(len(cells), np.float32)
        if self.buckets:
            rows, bits = rows[places < 0], ids.keys_of(words.filter(places < 0), salt("words"))
            buckets = rows * self.width + len(self.vocabulary) + ids.shards_of(bits, self.buckets)
            buckets, which = np.unique(buckets, return_inverse=True)
            sums = np.bincount(which, 1 - 2.0 * (bits & 1)) / np.sqrt(np.bincount(rows)[buckets // self.width])
            cells, values = np.append(cells, buckets[sums != 0]), np.append(values, sums[sums != 0])
        return *np.divmod(cells, self.width), values


class Terms(Words):
    """A text by TF-IDF: (1 + log count) · idf for each term, scaled to unit length.

    Terms outside the vocabulary share buckets by their hash, so rare names still tell texts apart.
    """

    idf: list[float]
    """1 + log((1 + rows) / (1 + rows with the term)) for each term of the vocabulary."""

    @staticmethod
    def commonest(column: pa.Array, limit: int = MAX_TERMS) -> "Terms":
        """At most `limit` inputs. A term that a single row has says nothing of any other."""
        rows, terms = _terms(column)
        distinct = pa.table({"row": rows, "word": terms}).group_by(["row", "word"]).aggregate([])
        counts = _by_count(distinct["word"].combine_chunks())
        common = counts.filter(pc.field("count") > 1)[: limit - _OVERFLOW_BUCKETS].sort_by("word")
        idf = 1 + np.log((1 + len(column)) / (1 + common["count"].to_numpy()))
        vocabulary = common["word"].to_pylist()
        return Terms(kind="text", vocabulary=vocabulary, buckets=_OVERFLOW_BUCKETS, idf=idf.round(3).tolist())

    def entries(self, column: pa.Array) -> tuple[Array, Array, Array]:
        rows, terms = _terms(column)
        places = _places(terms, self.vocabulary).astype(np.int64)
        rare = ids.keys_of(terms.filter(places < 0), salt("words"))
        places[places < 0] = len(self.vocabulary) + ids.shards_of(rare, self.buckets)
        cells, counts = np.unique(rows * self.width + places, return_counts=True)
        rows, places = np.divmod(cells, self.width)
        values = (1 + np.log(counts)) * np.append(self.idf, np.ones(self.buckets))[places]
        return rows, places, values / np.sqrt(np.bincount(rows, values**2))[rows]


def _by_count(words: pa.Array) -> pa.Table:
    counts = pa.table(words.value_counts().flatten(), ["word", "count"])
    return counts.sort_by([("count", "descending"), ("word", "ascending")])


def _places(words: pa.Array, vocabulary: list[str]) -> Array:
    return pc.index_in(words, pa.array(vocabulary, pa.large_string())).fill_null(-1).to_numpy()


def _strings(column: pa.Array) -> tuple[Array, pa.Array]:
    """Each string, in one Unicode form, and its row."""
    rows = np.arange(len(column))
    if pa.types.is_large_list(column.type):
        rows, column = pc.list_parent_indices(column).to_numpy(), column.flatten()
    return rows, column if pc.all(pc.string_is_ascii(column)).as_py() else pc.utf8_normalize(column, "NFKC")


def _terms(column: pa.Array) -> tuple[Array, pa.Array]:
    """Words and emoji, and their rows. Scripts that do not space words give characters and pairs of them."""
    rows, column = _strings(column)
    column = pc.replace_substring_regex(column, rf"({_UNSPACED}\pM*|\p{{So}})\pM*", r" \1 ")
    pieces = pc.split_pattern_regex(column, r"[^\pL\pM\pN\p{So}]+")
    rows, found = rows[pc.list_parent_indices(pieces).to_numpy()], pieces.flatten().dictionary_encode()
    # Only Python folds ß to ss and ς to σ. It leaves a dot on the i of İ.
    folded = [term.casefold().replace("i\u0307", "i") for term in found.dictionary.to_pylist()]
    terms = pa.array(folded, pa.large_string()).take(found.indices)
    joins = np.asarray(pc.match_substring_regex(found.dictionary, _UNSPACED))[found.indices.to_numpy()]
    firsts = np.flatnonzero(joins[:-1] & joins[1:] & (rows[:-1] == rows[1:]))
    pairs = pc.binary_join_element_wise(terms.take(firsts), terms.take(firsts + 1), pa.scalar("", terms.type))
    present = np.asarray(pc.not_equal(terms, ""))
    return np.append(rows[present], rows[firsts]), pa.concat_arrays([terms.filter(present), pairs])


def _words(column: pa.Array, kind: WordKind) -> tuple[Array, pa.Array]:
    """Each word and its row, from strings or lists of them."""
    kind = "category" if kind == "tags" and pa.types.is_large_list(column.type) else kind
    rows, column = _strings(column)
    if kind != "category":
        pieces = pc.split_pattern_regex(column, r"[|,;]" if kind == "tags" else r"[^\pL\pM\pN]+")
        rows, column = rows[pc.list_parent_indices(pieces).to_numpy()], pieces.flatten()
    words = pc.utf8_lower(pc.utf8_trim(column, " \t[]{}'\"")).fill_null("")
    return rows[present := np.asarray(pc.not_equal(words, ""))], words.filter(present)


def guess_kind(sample: pa.Array) -> WordKind:
    if pa.types.is_large_list(sample.type):
        return "tags"
    values = sample.drop_null()

    def share(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0

    distinct = len(values.unique())
    if share(r"\||^\[.*\]$") > 0.02 or (
        share("[,;]") > 0.1 and len(_words(values, "tags")[1].unique()) < distinct
    ):
        return "tags"
    is_prose = share(rf"\s|{_UNSPACED}{{6}}") > 0.3
    is_varied = distinct > min(max(20, len(values) // 5), 4 * MAX_VOCABULARY)
    return "text" if is_prose and is_varied else "category"
