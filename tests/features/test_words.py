"""Categories, tags and text."""

import numpy as np
import pyarrow as pa
import pytest
from shardsage.features import words
from shardsage.features.encoders import fit_encoder
from shardsage.features.transforms import Transforms
from shardsage.features.words import Terms, Words, guess_kind
from sklearn.feature_extraction.text import TfidfVectorizer

from tests.features.helpers import encoded


def strings(*values):
    return pa.array(values, pa.large_string())


def test_text_is_weighted_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.geometric(0.3, 8).clip(max=9)) for _ in range(200)]
    terms = Terms.commonest(strings(*texts))
    expected = TfidfVectorizer(sublinear_tf=True, vocabulary=terms.vocabulary).fit_transform(texts).toarray()
    np.testing.assert_allclose(encoded(terms, strings(*texts))[:, :9], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("one", "other", "vocabulary"),
    [
        ("Straße, ΟΔΟΣ İzmir", "STRASSE οδος izmir!", ["izmir", "strasse", "οδοσ"]),
        ("Красный стол", "красный стул", ["красный"]),
        ("我爱北京", "北京很大", ["京", "北", "北京"]),
        ("ｶﾒﾗ", "カメ", ["カ", "カメ", "メ"]),
        ("हिन्दी फ़िल्म", "हिन्दी गीत", ["हिन्दी"]),
        ("good❤️", "❤ it", ["❤"]),
    ],
)
def test_terms_that_two_texts_share(one, other, vocabulary):
    assert Terms.commonest(strings(one, other)).vocabulary == vocabulary


def test_the_vocabulary_is_bounded_and_other_words_are_hashed():
    terms = Terms.commonest(strings("a b c", "a b c", "a b", "a"), limit=66)
    rows = encoded(terms, strings("c", "never seen", "", None))
    assert (terms.vocabulary, terms.width) == (["a", "b"], 66)
    assert not rows[:, :2].any()
    assert np.count_nonzero(rows, axis=1).tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize(
    "column", [strings(), strings(None, "?"), pa.array([["a b"], None], pa.large_list(pa.large_string()))]
)
def test_text_without_a_common_word(column):
    assert encoded(terms := Terms.commonest(column), column).shape == (len(column), terms.width)


def test_hashed_text_of_version_1_stays_hashed():
    old = Words(kind="text", vocabulary=[], buckets=256)
    saved = Transforms(types={"node": {"old": old, "new": Terms.commonest(strings("a", "a"))}})
    assert Transforms.model_validate_json(saved.to_bytes()) == saved
    _, positions, values = old.entries(strings("The Matrix (1999)"))
    assert (positions.tolist(), (values * 3**0.5).round().tolist()) == ([95, 170, 250], [1, 1, -1])


@pytest.mark.parametrize("kind", ["category", "tags", "text"])
def test_an_accent_is_the_same_however_it_is_stored(kind):
    column = pa.array(["Am\u00e9lie", "Ame\u0301lie", "Amelia"], pa.large_string())
    out = encoded(fit_encoder(column[::2], "words", kind), column)
    assert out[0].tolist() == out[1].tolist() != out[2].tolist()


def test_rare_words_share_hashed_buckets(monkeypatch):
    monkeypatch.setattr(words, "MAX_VOCABULARY", 1)
    column = pa.array(["a", "a", "b", "c"], pa.large_string())
    rows = encoded(fitted := Words.fit(column, "category"), column)
    assert (fitted.vocabulary, rows[:, 0].tolist(), abs(rows).sum(axis=1).tolist()) == (
        ["a"],
        [1, 1, 0, 0],
        [1] * 4,
    )


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["New York", "Paris"] * 50, "category"),
        (["Drama", "Drama, War", "Comedy, Drama", "Comedy, War"] * 9, "tags"),
        (["['a', 'b']", "[]"], "tags"),
        ([f"Matrix {i}, The ({1900 + i})" for i in range(99)], "text"),
        ([f"红色的桌子和椅子{i}" for i in range(99)], "text"),
        ([f"payment for order {i % 2000}" for i in range(20_000)], "text"),
    ],
)
def test_kinds_are_guessed(values, kind):
    assert guess_kind(pa.array(values, pa.large_string())) == kind
