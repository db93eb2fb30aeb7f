"""`language`, and the rules that the built-in filters apply to each language."""

import json
from pathlib import Path

import pytest

from prep.cleaning.counting.stop_words import is_unspaced
from prep.cleaning.filters import FILTERS
from prep.cleaning.language_steps import rules_step
from prep.cleaning.languages import is_named, languages
from prep.core.errors import PrepError
from tests.cleaning.fasttext_made import write_fasttext
from tests.cleaning.made import batch, clean, filters, judged, kept, removed
from tests.corpora import write_jsonl

SENTENCES = {
    "en": "The boats go out to sea with the tide and come back late that night.",
    "de": "Die Boote fahren mit der Flut hinaus und kommen nachts wieder heim.",
    "ru": "Лодки уходят в море с приливом и возвращаются домой поздно ночью.",
    "hi": "नावें ज्वार के साथ समुद्र में जाती हैं और देर रात को घर लौटती हैं।",
    "zh": "渔船随着潮水出海，直到深夜才满载而归。",
    "th": "เรือออกทะเลไปพร้อมกับน้ำขึ้นและกลับมาตอนดึก",
}
PAGES = {code: "\n".join([sentence] * 7) for code, sentence in SENTENCES.items()}


def language_model(labels=("eng_Latn", "deu_Latn", "xyz_Cyrl")):
    rows = {"boats": [9, 0, 0], "Boote": [0, 9, 0], "Лодки": [0, 0, 9], "unsure": [0.1, 0, 0]}
    return write_fasttext("lid.bin", rows, labels)


@pytest.mark.parametrize("name", ["gopher_quality", "c4"])
def test_no_text_is_removed_or_cut_for_not_being_english(name):
    texts = list(PAGES.values())
    assert judged([rules_step(False), *filters(name)], texts)[1].to_pylist() == texts
    assert len(judged(filters(name), texts)[1]) <= 3, "English rules would remove them"


def test_what_is_bad_in_any_language_is_still_removed():
    texts = [
        "cheap shoes boots sandals " * 20,
        SENTENCES["de"],
        SENTENCES["zh"],
        "- " + PAGES["ru"].replace("\n", "\n- "),
    ]
    reasons = [each[1] for each in judged([rules_step(False), *filters("gopher_quality")], texts)[0]]
    assert reasons == ["min_stop_words", "min_words", "min_words", "max_bullet_lines"]


def test_the_summary_says_which_rules_were_skipped(capsys):
    clean(write_jsonl("a.jsonl", PAGES.values()), filters="gopher_quality")
    said = " ".join(capsys.readouterr().out.split())
    assert (
        len(kept()) == 6
        and "3 skipped the rules on stop words" in said
        and "2 in a script without spaces" in said
    )
    clean("a.jsonl", "old", filters="gopher_quality", assume_english=True)
    assert kept("old") == [{"text": PAGES["en"]}]


def test_a_model_s_label_brings_the_published_values_unless_a_key_is_set():
    # FineWeb-2 allows German a mean word length of 15, where Gopher allows English 10.
    long_words = "Boote und der " + "Hafenbehörden " * 50
    texts = [
        long_words,
        "Boote Segel Anker Hafen " * 20,
        long_words.replace("Boote und der", "boats and the"),
        "Лодки " * 60,
    ]
    keys = {"language": "all", "language_model": language_model(), "filters": "gopher_quality"}
    clean(write_jsonl("a.jsonl", texts), **keys)
    assert {each["row"]: each["rule"] for each in removed()} == {
        1: "min_stop_words",
        2: "max_mean_word_length",
    }
    clean("a.jsonl", "strict", gopher_quality={"max_mean_word_length": 11}, **keys)
    assert [each["language"] for each in kept("strict")] == ["xyz_Cyrl"]


def test_language_keeps_the_named_languages_that_are_certain_enough():
    rows = [
        {"text": text, "language": "?"}
        for text in (*(SENTENCES[each] for each in ("en", "de", "ru")), "unsure")
    ]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    clean("a.jsonl", language="en,deu", language_model=language_model(), language_threshold=0.65)
    assert [(row["original_language"], row["language"], round(row["language_score"])) for row in kept()] == [
        ("?", "eng_Latn", 1),
        ("?", "deu_Latn", 1),
    ]
    assert [(each["reason"], each["rule"]) for each in removed()] == [
        ("language", "language"),
        ("language", "language_threshold"),
    ]
    with pytest.raises(PrepError, match="language=fr: the model has only"):
        clean("a.jsonl", "other", language="en,fr", language_model="lid.bin")


def test_a_language_has_the_same_names_with_every_model():
    for wanted, label in (
        ("de", "de"),
        ("de", "deu_Latn"),
        ("deu_Latn", "de"),
        ("zh", "cmn_Hani"),
        ("sr", "srp_Latn"),
    ):
        assert is_named(label, wanted)
    for wanted, label in ("en", "enm_Latn"), ("hi", "hin_Latn"), ("srp_Cyrl", "srp_Latn"), ("sq", "als"):
        assert not is_named(label, wanted)


def test_every_published_value_belongs_to_a_key():
    for each in languages()[3:]:
        assert len(each.limits) == 15 and len(each.stop_words) >= 2
        assert all(hasattr(FILTERS[rule.split(".")[0]], rule.split(".")[1]) for rule in each.limits)


def test_scripts_without_spaces_are_recognised():
    unspaced = [SENTENCES["zh"], "これは日本語の文章です。", SENTENCES["th"], "東"]
    spaced = [
        "Tokyo (東京) is a large city.",
        "Привет, мир",
        "안녕하세요 여러분",
        "नमस्ते दुनिया",
        "😀😀",
        "",
        None,
    ]
    assert is_unspaced(batch(unspaced + spaced).texts).tolist() == [True] * 4 + [False] * 7
    assert not len(is_unspaced(batch([]).texts))
