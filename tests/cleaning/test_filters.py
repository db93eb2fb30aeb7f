"""The rules of the built-in filters, also against datatrove on English that every checkout has."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from importlib.metadata import metadata
from pydoc_data.topics import topics

import numpy as np
import pyarrow.compute as pc
import pytest

from prep.cleaning.filter_steps import filter_step
from prep.cleaning.filters import (
    COUNT,
    FILTERS,
    OFF,
    GopherQuality,
    Limit,
    Measured,
    filter_name,
    with_filter_keys,
)
from prep.core.errors import SettingsError
from prep.core.settings import as_plain, key, parse_settings
from prep.text.batch import Batch
from tests.cleaning.made import batch, clean, filters, judged, kept
from tests.cleaning.plain import split_words
from tests.conftest import ROOT
from tests.corpora import write_jsonl

WORDS = [a + b + c for a in ("br", "st", "pl", "gr", "ch") for b in "aeiou" for c in ("nd", "mp", "ck", "th")]


def words(count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


def lines(count, form="{} of the {}.", size=4):
    return "\n".join(form.format(words(size, 2 * n), words(size, 2 * n + 1)) for n in range(count))


GOOD = lines(10)
FIVE = "First, it rained.\nThen it stopped. Who knew?\nWe went out!\nIt was 'late'"


def reasons(steps, texts):
    return [each and each[1] for each in judged(steps, texts)[0]]


def repeated_gram(size, share):
    """Make a text in which an n-gram comes back, with `share` of the characters. A word takes 6 with its space."""
    gram = " ".join(WORDS[:size])
    return f"{gram} {words(round(5 * size / share / 6) - 2 * size, 1)} {gram}"


def top_gram(size, copies):
    return " ".join(f"{' '.join(WORDS[:size])} {words(100 // copies - size, n)}" for n in range(copies))


BROKEN = {
    "gopher_quality": {
        "min_words": f"of the {words(47)} ! ! !",
        "max_words": f"of the {'word ' * 99_999}",
        "min_mean_word_length": "of to " * 30,
        "max_mean_word_length": f"of the {'extraordinarily ' * 50}",
        "max_hashes_per_word": lines(10, "{} of the ## {}"),
        "max_ellipses_per_word": lines(10, "{}... of… the {}"),
        "max_bullet_lines": lines(10, " • {} of the {}"),
        "max_ellipsis_lines": lines(10, "{} of the {}... ", 8),
        "min_alphabetic_words": lines(10, "{} of 1 2 the 3 {}"),
        "min_stop_words": lines(10, "{} the The Of the {}"),
    },
    "gopher_repetition": {
        "max_repeated_paragraphs": f"{GOOD}\n\nYes\n\nYes",
        "max_repeated_paragraph_chars": f"a\n\nb\n\n{GOOD}\n\n{GOOD}",
        "max_repeated_lines": lines(10, "{} of the {}\nYes"),
        "max_repeated_line_chars": f"{GOOD}\n{words(60, 99)}\n{words(60, 99)}",
        "max_top_2gram": top_gram(2, 14),
        "max_top_3gram": top_gram(3, 7),
        "max_top_4gram": top_gram(4, 5),
        **{f"max_repeated_{size}grams": repeated_gram(size, 0.205 - size / 100) for size in range(5, 11)},
    },
    "c4": {
        "lorem_ipsum": f"{FIVE}\nIt says Lorem Ipsum here.",
        "curly_bracket": f"{FIVE}\nCall f() {{ and stop.",
        "min_sentences": "Mr. Smith came at 5 p.m. today. He sat. He ate... slowly. He left.",
    },
    "refinedweb": {
        "min_alphabetic_words": lines(10, "{} 1 2 3 {}"),
        "max_deleted_words": GOOD + "\nMenu" * 6,
    },
    "fineweb": {
        "min_punctuated_lines": lines(9, "{} of the {}") + ".",
        "max_short_lines": lines(10, size=1),
        "max_repeated_line_chars": f"{GOOD}\nRead more.\nRead more.",
        "max_newlines_per_word": GOOD.replace("\n", "\n" * 4),
    },
}


@pytest.mark.parametrize(("name", "rule"), [(name, rule) for name in BROKEN for rule in BROKEN[name]])
def test_each_rule_removes_its_document_and_can_be_turned_off(name, rule):
    # In so short a text, a repeated n-gram is also a large top n-gram.
    others = {f"max_top_{size}gram": OFF for size in (2, 3, 4)} if rule.endswith("grams") else {}
    text = BROKEN[name][rule]
    steps = filters(name, **others)
    assert reasons(steps, [GOOD, text, text.replace("\n", "\r\n")]) == [None, rule, rule]
    steps = filters(name, **others | {rule: "off"})
    assert rule not in steps[0].rules and reasons(steps, [text]) != [rule]


def test_a_document_at_a_threshold_is_kept():
    steps = filters("gopher_quality", max_words=51)
    texts = [f"of the {words(count - 2)}" for count in (49, 50, 51, 52)]
    assert reasons(steps, texts) == ["min_words", None, None, "max_words"]


def test_words_and_punctuation_are_split_as_in_english():
    text = '"Don’t," said Mr. O\'Neil (e.g. 3.5%)--well-known...at https://a.org/b-c, $5 U.S. end.Next'
    expected = '" Do n’t , " said Mr. O\'Neil ( e.g. 3.5%)--well - known ... at https://a.org/b-c , $ 5 U.S. end . Next'
    assert list(split_words(text)) == expected.split()


DELETED = {
    "end_punctuation": "Home | About | Contact\nAnd so it goes on...",
    "min_line_words": "Read more.",
    "max_word_length": f"Here is {'x' * 1000}.",
    "javascript": "Please enable JavaScript { now.",
    "policy": "This site Uses Cookies.",
}


@pytest.mark.parametrize("rule", DELETED)
def test_c4_deletes_lines(rule):
    text = f"{DELETED[rule]}\n{FIVE}"
    assert judged(filters("c4"), [text])[1].to_pylist() == [FIVE]
    keys = {rule: "off", "curly_bracket": False}
    assert judged(filters("c4", **keys), [text])[1].to_pylist() == [text]


def test_c4_deletes_citations_and_the_space_around_lines():
    text = f"[1] It is[2] so [sic].[citation needed][edit]  \r\n\r\n\t{FIVE}\r\n"
    removed, texts = judged(filters("c4"), ["Short.", text, None])
    assert list(map(bool, removed)) == [True, False, True] and texts.to_pylist() == [
        f"It is so [sic].\n{FIVE}"
    ]
    texts.validate(full=True)


def test_c4_edits_even_if_it_may_remove_nothing():
    keys = {"lorem_ipsum": False, "curly_bracket": False, "min_sentences": "off"}
    clean(write_jsonl("a.jsonl", [f"Menu\n{FIVE}"]), filters="c4", c4=keys)
    assert kept() == [{"text": FIVE}]


def test_refinedweb_deletes_lines_and_prompts():
    deleted = ["Menu", "ALL RIGHTS RESERVED", "2024", "(1.2K Likes)", "Read more...", " "]
    edited = {"Sign-in to reply": "to reply", "You have 3 items in cart now": "You have 3 now"}
    stays = ["", "NASA and the ESA agree", "3 likes for it", f"Sign-in {words(10)}"]
    text = "\n".join([*deleted, GOOD, *edited, *stays]) + "\n\n\n\nThe end"
    expected = "\n".join([GOOD, *edited.values(), *stays]) + "\n\nThe end"
    steps = filters("refinedweb", max_deleted_words="off")
    assert judged(steps, ["", text, text.replace("\n", "\r\n"), GOOD])[1].to_pylist() == [
        expected,
        expected,
        GOOD,
    ]


def test_later_filters_see_earlier_edits():
    text = GOOD + "\nMenu" * 30
    assert reasons(filters("c4", "fineweb"), [text, "x"]) == [None, "min_sentences"]
    assert reasons(filters("fineweb", "c4"), [text]) == ["max_short_lines"]


@pytest.mark.parametrize("name", FILTERS)
def test_empty_rows_are_removed_and_empty_batches_pass(name):
    steps = filters(name)
    assert all(reasons(steps, ["", None])) and reasons(steps, []) == []
    given = Batch(batch(["x", GOOD]).texts.slice(1), 0)
    texts = judged(steps, given)[1]
    assert texts.to_pylist() == [GOOD] and steps[0].edits == (name in ("c4", "refinedweb")) == (
        texts is not given.texts
    )


def test_threads_can_share_steps():
    steps, texts = filters(*FILTERS), [GOOD, *BROKEN["fineweb"].values()] * 200
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: reasons(steps, texts), range(8))) == [reasons(steps, texts)] * 8


@pytest.mark.parametrize("settings_type", FILTERS.values())
def test_a_rule_that_is_off_stays_off_when_its_record_is_read_back(settings_type):
    values = {each.name: False for each in fields(settings_type) if each.name != "short_line_length"}
    keys = parse_settings(settings_type, values)
    assert parse_settings(settings_type, as_plain(keys)) == keys != settings_type()


@dataclass(frozen=True)
class Length:
    min_chars: Limit = key(2, COUNT, "Fewest characters.")
    max_chars: Limit = key(3, COUNT, "Most characters.")

    def measure(self, documents):
        lengths = pc.utf8_length(documents.texts).to_numpy()
        return Measured({"min_chars": lengths, "max_chars": lengths})


def test_one_entry_gives_a_new_filter_its_keys_and_its_step(monkeypatch):
    monkeypatch.setitem(FILTERS, "length", Length)
    settings = dataclass(with_filter_keys(type("Settings", (), {})))
    step = filter_step(filter_name("length"), parse_settings(settings, {"length": {"max_chars": 4}}).length)
    assert reasons([step], ["a", "abcd", "abcde"]) == ["min_chars", None, "max_chars"]


def test_a_percentage_is_not_taken_for_a_share():
    with pytest.raises(SettingsError, match=r"between 0 and 1\. Write off"):
        parse_settings(GopherQuality, {"max_bullet_lines": 90})


THEIRS = {
    "gopher_quality": "GopherQualityFilter",
    "gopher_repetition": "GopherRepetitionFilter",
    "c4": "C4QualityFilter",
    "fineweb": "FineWebQualityFilter",
}
PACKAGES = "numpy pandas scipy pyarrow datasets transformers huggingface_hub tokenizers mlflow rich hypothesis fsspec"


def cut(text, size=1200):
    """Yield runs of whole paragraphs."""
    document = ""
    for paragraph in text.replace("\r\n", "\n").split("\n\n"):
        document += f"{paragraph}\n\n"
        if len(document) > size:
            yield document.strip()[: 4 * size]
            document = ""


@pytest.fixture(scope="module")
def documents():
    """Python's reference, this manual, and the READMEs and licences of packages, with their lists and links."""
    pages = [*topics.values(), *(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))]
    for about in map(metadata, PACKAGES.split()):
        pages += [about.get_payload() or "", inspect.cleandoc(about.get("License", ""))]
    return list(dict.fromkeys(document for page in pages for document in cut(page)))


@pytest.mark.peer
@pytest.mark.parametrize("name", THEIRS)
def test_a_filter_decides_and_edits_as_datatrove_s_does(name, documents):
    from datatrove.data import Document
    from datatrove.pipeline import filters as their_filters

    theirs, expected = getattr(their_filters, THEIRS[name])(), []
    for document in (Document(text, "") for text in documents):
        expected.append(document.text if theirs.filter(document) is True else None)
    assert 20 < expected.count(None) < len(documents) - 20, "both decisions must be common"
    removed, texts = judged(filters(name), documents)
    left = iter(texts.to_pylist())
    ours = [None if rule else next(left) for rule in removed]
    assert sum(a == b for a, b in zip(ours, expected, strict=True)) >= 0.985 * len(documents)
