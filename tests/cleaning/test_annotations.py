"""`annotate`, `keep` and `edit`, as whole jobs."""

import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from prep.cleaning.annotation.annotate import annotation_steps
from prep.cleaning.annotation.models import find_annotation
from prep.cleaning.report import sections
from prep.cleaning.step_report import bin_width
from prep.cleaning.tally import MOST_BINS, column_tally, merged
from prep.core.errors import PrepError
from prep.engine.manifest import Manifest
from tests.cleaning.fasttext_made import probabilities, write_fasttext
from tests.cleaning.made import clean, duplicates, kept, removed, small_units  # noqa: F401
from tests.corpora import write_jsonl

WORDS = {"good": [2, 0], "bad": [0, 3], "fair": [1, 0.9]}
TEXTS = ["good good", "bad", "fair", "good bad good good"]
LAB = """
seen = []

def count(batch, token="good"):
    seen.append(batch)
    return [text.split().count(token) for text in batch["text"].to_pylist()]

def first(batch, words=1):
    return [" ".join(text.split()[:words]) for text in batch["text"].to_pylist()]

def nothing(batch):
    return [None] * len(batch)

def one(batch):
    return [1]
"""


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    write_jsonl("a.jsonl", TEXTS)
    write_fasttext("m.bin", WORDS, ["hq", "cc"])
    Path("scores_lab.py").write_text(LAB)
    yield
    sys.modules.pop("scores_lab", None)


def column(name, out="out"):
    return [row[name] for row in kept(out)]


def test_a_model_gives_its_best_label_and_score_or_one_label_s_probability():
    expected = np.array([probabilities(text, WORDS) for text in TEXTS])
    clean("a.jsonl", annotate={"kind": "m.bin", "junk": {"model": "m.bin", "label": "__label__cc"}})
    assert list(kept()[0]) == ["text", "junk", "kind", "kind_score"] and column("kind") == [
        "hq",
        "cc",
        "hq",
        "hq",
    ]
    assert column("kind_score") == pytest.approx(expected.max(axis=1), abs=1e-6)
    assert column("junk") == pytest.approx(expected[:, 1], abs=1e-6)


def test_a_dearer_annotation_scores_only_the_rows_that_keep_has_left_and_sees_no_other():
    annotate = {"a_count": "scores_lab:count", "kind": "m.bin"}
    clean("a.jsonl", annotate=annotate, keep="a_count < 3 and kind == 'hq' and text != 'fair'")
    assert column("text") == ["good good"] and column("a_count") == [2]
    assert [(each["reason"], each["rule"]) for each in removed()] == [
        ("keep", rule) for rule in ("kind == 'hq'", "text != 'fair'", "a_count < 3")
    ]
    assert [each.to_pydict() for each in sys.modules["scores_lab"].seen] == [{"text": [TEXTS[0], TEXTS[3]]}]


def test_a_row_that_keep_removes_takes_no_duplicate_with_it():
    Path("b.jsonl").write_text("".join(f'{{"text": "good", "meta": {{"n": {n}}}}}\n' for n in range(3)))
    clean("b.jsonl", keep="meta.n > 0 or meta.n is null", dedup="exact")
    assert kept() == [{"text": "good", "meta": {"n": 1}}] and duplicates() == {0: None, 2: 1}


def test_the_arguments_the_code_and_the_model_are_part_of_the_request():
    def run(token="bad"):
        return clean(
            "a.jsonl", annotate={"n": {"function": "scores_lab:count", "token": token}, "kind": "m.bin"}
        )

    first = run()
    assert column("n") == [0, 1, 0, 1] and run().files == first.files
    with pytest.raises(PrepError, match="annotate was"):
        run("good")
    write_fasttext("m.bin", WORDS | {"bad": [4, 0]}, ["hq", "cc"])
    with pytest.raises(PrepError, match=r"m\.bin"):
        run()
    write_fasttext("m.bin", WORDS, ["hq", "cc"])
    Path("scores_lab.py").write_text(LAB + "# changed")
    with pytest.raises(PrepError, match=r"scores_lab\.py"):
        run()


def test_ranks_in_other_processes_find_the_function_and_the_model():
    keys = ["annotate.n=scores_lab:count", "annotate.q.model=m.bin", "annotate.q.label=hq", "keep=q > 0.5"]
    command = [
        sys.executable,
        "-m",
        "prep",
        "task=clean",
        "dataset.path=a.jsonl",
        "out=out",
        "tracking=none",
        *keys,
    ]
    for rank in range(2):
        subprocess.run([*command, "layout.world_size=2", f"layout.rank={rank}"], check=True)
    assert column("n") == [2, 0, 3]


def test_duplicates_are_judged_on_what_edit_returns():
    clean("a.jsonl", edit={"function": "scores_lab:first", "words": 1}, dedup="exact")
    assert column("text") == ["good", "bad", "fair"] and duplicates() == {3: 0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"annotate": {"text": "m.bin"}}, "there is a column text already"),
        ({"annotate": {"q": "m.bin", "q_score": "m.bin"}}, "the score of q"),
        ({"annotate": {"q": "n.bin"}}, r"annotate.q: .*does not exist. Did you mean m\.bin"),
        ({"annotate": {"q": "a.jsonl"}}, "no .bin or .ftz file"),
        ({"annotate": {"q": {"model": "m.bin", "label": "hg"}}}, "Set annotate.q.label to one of hq, cc"),
        ({"annotate": {"q": {"model": "m.bin", "lable": "hq"}}}, "expected a model"),
        (
            {"annotate": {"q": {"function": "scores_lab:count", "word": 1}}},
            "unexpected keyword argument 'word'",
        ),
        ({"annotate": {"q": "scores_lab:one"}}, "returned 1 values for 4 rows"),
        ({"annotate": {"q": "scores_lab.py:one"}}, "write lab.rules:keep"),
        ({"annotate": "m.bin"}, "expected a name for the column"),
        ({"annotate": {"q": "m.bin"}, "keep": "q_scor > 1"}, "Did you mean q_score"),
        ({"annotate": {"q": "m.bin"}, "keep": "q > 1"}, "keep cannot be applied.*'q' holds string"),
        ({"edit": "scores_lab:nothing"}, "The edit scores_lab:nothing returned nulls"),
        ({"edit": "scores_lab:count"}, "returned values of type int64"),
    ],
)
def test_a_mistake_is_explained(keys, message):
    with pytest.raises(PrepError, match=message):
        clean("a.jsonl", **keys)


def test_chats_can_be_annotated_but_not_edited():
    Path("c.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "bad"}, {"role": "assistant", "content": "bad"}]}'
    )
    clean("c.jsonl", annotate={"kind": "m.bin"}, dedup="exact")
    assert column("kind") == ["cc"] and len(kept()[0]["messages"]) == 2
    with pytest.raises(PrepError, match="redact edits the text"):
        clean("c.jsonl", "other", redact="email")


@pytest.mark.usefixtures("small_units")
def test_the_report_has_each_score_s_histogram_with_examples():
    counts = [n * 7 % 30 for n in range(2000)]
    write_jsonl("b.jsonl", ["good " * count + "fair" for count in counts])
    clean("b.jsonl", annotate={"n": "scores_lab:count"}, keep="n > 20")
    found = {each.title: each for each in sections(Manifest.read(Path("out/clean.prep.json")))}
    assert dict(zip(map(int, found["n"].labels), found["n"].values, strict=True)) == Counter(counts)
    assert [text.count("good") for *_, text in found["Examples of n"].rows] == list(range(30))


@pytest.mark.parametrize("seed", range(10))
def test_merged_histograms_count_as_numpy_does(seed):
    rng, tally = random.Random(seed), {}
    parts = [
        [round(rng.gauss(seed - 3, 10 ** rng.randint(-3, 2)), 2) + 0.0037 for _ in range(rng.randrange(50))]
        for _ in range(6)
    ]
    for part in parts:
        if found := column_tally(pa.array([*part, None, float("nan"), float("inf")]), str):
            tally = merged(tally, {"x": found})
    width, bins = bin_width(tally["x"]["level"]), tally["x"]["bins"]
    assert {index: count for index, count, *_ in bins} == Counter(np.concatenate(parts) // width)
    assert MOST_BINS / 6 < bins[-1][0] - bins[0][0] <= MOST_BINS


def test_a_cluster_reserves_a_gpu_only_for_a_transformers_model():
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    annotations = [find_annotation("q", str(Path(each).absolute()), {}) for each in ("model", "m.bin")]
    assert [annotation_steps([each], None)[0].runs_torch for each in annotations] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "keys"),
    [
        ("best", {"num_labels": 3}),
        ("value", {"num_labels": 1}),
        ("multi", {"problem_type": "multi_label_classification"}),
    ],
)
def test_a_transformers_classifier_scores_as_its_pipeline_does(head, keys):
    import torch
    import transformers

    torch.manual_seed(0)
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=8, max_position_embeddings=16, initializer_range=1.0, **sizes, **keys
    )
    transformers.BertForSequenceClassification(config).save_pretrained("model")
    transformers.BertModel(config).save_pretrained("base")
    for folder in "model", "base":
        transformers.BertTokenizer(vocabulary, model_max_length=16).save_pretrained(folder)
    texts = [*TEXTS, "fair bad " * 50]
    clean(write_jsonl("b.jsonl", texts), annotate={"q": "model"})
    pipeline = transformers.pipeline("text-classification", "model", device="cpu")
    theirs = pipeline(texts, truncation=True, **{"function_to_apply": "none"} if head == "value" else {})
    assert column("q" if head == "value" else "q_score") == pytest.approx(
        [e["score"] for e in theirs], abs=1e-4
    )
    assert (
        list(kept()[0]) == ["text", "q"] if head == "value" else column("q") == [e["label"] for e in theirs]
    )
    with pytest.raises(PrepError, match="no trained classifier"):
        clean("b.jsonl", "other", annotate={"q": "base"})
