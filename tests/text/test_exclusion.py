"""Every file of a source is read once, is known not to matter, or stops the job. Held-out splits stay out."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

import prep
from prep import PrepError
from prep.core.errors import SettingsError
from prep.core.settings import parse_settings
from prep.engine.job import Job
from prep.text.dataset import Dataset
from prep.text.exclusion import expand_braces, expand_path
from tests.corpora import expected, texts, tokenize, write_jsonl, written
from tests.servers import FileServer


def make(names):
    for name in names.split():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")


def found(path="data", **keys):
    source = parse_settings(Dataset, {"path": path, **keys}).resolve(Job("tokenize", Path("out")), {})
    return [file.path.rpartition("/data/")[2] for file in source.files]


@pytest.fixture(params=["", "file://"], ids=["folder", "url"])
def data(request, tmp_path):
    """The same rules hold for a folder and for a prefix in a store."""
    return f"{request.param}{tmp_path}/data"


@pytest.mark.parametrize(
    ("other", "held_out"),
    [
        ("corpus.jsonl", "test.jsonl"),
        ("a.jsonl", "val/a.jsonl"),
        ("a.csv", "Dev.csv"),
        ("a.jsonl", "valid.jsonl.zst"),
        ("a.jsonl", "testset.jsonl"),
        ("a.jsonl", "reviewsTest.jsonl"),
        ("a.jsonl", "held_out.jsonl"),
        ("train-v1.1.json", "dev-v1.1.json"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz"),
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("train_sft-0.parquet", "test_sft-0.parquet"),
        ("split=train/0.parquet", "split=test/0.parquet"),
        ("train/00.jsonl.zst", "train/val2017.jsonl"),
        ("train/a.jsonl", "test/train.jsonl"),
        ("corpus.txt", "test.txt"),
        ("eng.train.txt", "eng.testa.txt"),
        ("train.en.txt", "tst2013.en.txt"),
        ("train/a.md", "test/b.md"),
        ("corpus.txt", "corpus_val.txt"),
        ("books.txt", "wiki.valid.txt"),
        ("TinyStories-train.txt", "TinyStories-valid.txt"),
        ("train/pos/0_9.txt", "test/pos/0_10.txt"),
        ("20news-bydate-train/a/1.txt", "20news-bydate-test/a/2.txt"),
    ],
)
def test_a_held_out_split_is_refused_until_it_is_excluded_or_named(data, other, held_out):
    make(f"{other} {held_out}")
    for path in data, f"{data}/*":
        with pytest.raises(PrepError, match=f"split beside other data: .*{re.escape(held_out)}") as error:
            found(path)
    assert found(data, exclude=re.search(r"dataset.exclude=(.*?)'", str(error.value))[1]) == [other]
    assert sorted(found([data, f"{data}/{held_out}"])) == sorted([other, held_out])
    assert found(f"{data}/{held_out}") == [held_out]
    assert found(data, exclude=f"{data}/{other}") == [held_out]


@pytest.mark.parametrize(
    ("names", "path"),
    [
        ("a.jsonl latest.jsonl contest.jsonl interval.jsonl devices.jsonl validated.jsonl x7dev3.jsonl", ""),
        ("val_Latn/train/0.parquet hin_Deva/train/0.parquet", ""),
        ("a.txt the_turing_test.txt Val_Kilmer.txt dev-notes.md", ""),
        ("index.md testing.md evaluation.rst dev/setup.md", ""),
        ("test.jsonl validation.jsonl", ""),
        ("train.jsonl test.jsonl", "/{train,test}.jsonl"),
        ("train-0.jsonl test-0.jsonl", "/{train,test}-*"),
        ("a/train.jsonl a/test.jsonl b/test.jsonl", "/*/{train,test}.jsonl"),
        ("train.py test.py eval.py tests/test_a.py test/b.py src/dev/c.py", "/**/*.py"),
        ("a.go a_test.go src/test/B.java test/expected.txt docs/testing.md", "/**/*.{go,java,txt,md}"),
        ("a.py b.py tests/test_rows.jsonl", "/**/*.{py,jsonl}"),
    ],
)
def test_other_names_and_the_tests_in_a_tree_of_code_are_no_split(data, names, path):
    make(names)
    assert sorted(found(data + path)) == sorted(names.split())


def test_the_text_of_a_project_is_no_split_but_its_data_may_be():
    make("pyproject.toml docs/testing.md requirements.txt requirements-dev.txt test/a.txt")
    assert len(found("data/**/*.{md,txt}")) == 4
    make("a.py b.py c.py rows/a.jsonl rows/test.jsonl")
    with pytest.raises(PrepError, match=r"other data: data/rows/test.jsonl\.\n"):
        found("data/**/*.{py,jsonl}")


@pytest.mark.parametrize(
    ("names", "path", "keys"),
    [
        ("train/a.py test/b.py", "data/**/*.py", {}),
        ("train.de test.de", "data/*.de", {}),
        ("books.txt poems_test.txt", "data", {"document": "line"}),
        ("a/0.jsonl b/test.jsonl", "data/a,data/b", {}),
        ("a.jsonl test.jsonl val.jsonl", "data,data/val*", {}),
        ("test/train.jsonl test/test.jsonl", "data/test", {}),
    ],
)
def test_a_split_is_found_wherever_the_user_did_not_name_it(names, path, keys):
    make(names)
    with pytest.raises(PrepError, match="split beside other data"):
        found(path, **keys)


def test_a_saved_dataset_is_read_by_its_state_and_its_splits_must_be_chosen(data):
    make("dataset_dict.json")
    for split in "train", "unsupervised":
        make(f"{split}/a.arrow {split}/b.arrow {split}/cache-1.arrow {split}/dataset_info.json")
        state = {"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}
        Path("data", split, "state.json").write_text(json.dumps(state))
    with pytest.raises(PrepError, match="several splits"):
        found(data)
    assert found(f"{data}/train") == found(data, exclude="unsupervised") == ["train/b.arrow", "train/a.arrow"]


@pytest.mark.parametrize("name", ["b.part", "b", "sub/b.pdf", "b.arc.gz", "b.jsonl.bak", "b.png", "b.py"])
def test_a_file_of_unknown_type_is_refused_until_it_is_excluded_or_named(data, name):
    make(f"a.jsonl {name}")
    for path in data, f"{data}/*":
        with pytest.raises(PrepError, match=f"unknown type: .*{name}") as error:
            found(path)
    assert found(data, exclude=re.search(r"dataset.exclude=(.*?)'", str(error.value))[1]) == ["a.jsonl"]
    assert found([data, f"{data}/{name}"]) == ["a.jsonl", name]
    assert found(f"{data}/*.jsonl") == ["a.jsonl"]


def test_what_publishers_put_beside_their_data_passes(data):
    make(
        "README.md README_zh-CN.md LICENSE LICENSE.txt NOTICE.md CITATION.cff .gitattributes .cache/a.incomplete "
        "checksums.txt SHA256SUMS a.parquet.md5 manifest.json croissant.json dataset_infos.json _SUCCESS "
        "load.py assets/logo.png a.parquet authors/b.parquet"
    )
    assert found(data) == ["a.parquet", "authors/b.parquet"]
    assert found(f"{data}/manifest.json") == found(f"{data}*/manifest.json") == ["manifest.json"]
    make("src/model.py")
    with pytest.raises(PrepError, match=r"1 file\(s\) of unknown type: .*src/model.py"):
        found(data)


def test_every_folder_in_braces_must_have_files():
    make("en/a.jsonl de/a.jsonl")
    assert len(found("data/{en,de}/*.{jsonl,parquet}")) == 2
    with pytest.raises(PrepError, match=r"No data files in .*data/dee"):
        found("data/{en,dee}/*.jsonl")


@pytest.mark.parametrize(
    "path",
    ["data/a.jsonl,data/a.jsonl", "data", "data/a*,data/*.jsonl", "data,file://{}/data/a.jsonl"],
)
def test_a_file_is_read_once_however_it_is_reached(path, tmp_path, capsys):
    os.link(write_jsonl("data/a.jsonl", rows := texts(20)), "data/hard.jsonl")
    tokenize(path.format(tmp_path), val_tokens=0)
    assert written("out") == expected(rows, val_tokens=0)
    assert "not read again" in capsys.readouterr().out


def test_a_url_is_read_once_and_a_copy_is_another_file():
    make("a.jsonl b.jsonl")
    with FileServer(Path.cwd()) as server:
        url = f"{server.url}/data"
        assert found([f"{url}/{{a,b}}.jsonl", f"{url}/a.jsonl"]) == ["a.jsonl", "b.jsonl"]
    assert found("data") == ["a.jsonl", "b.jsonl"]


def clean(path, out, **keys):
    return prep.run("clean", dataset={"path": path}, dedup="exact", out=out, tracking="none", **keys)


def test_a_cleaned_corpus_is_passed_over_only_beside_what_it_was_made_from():
    write_jsonl("data/a.jsonl", texts(5))
    clean("data", "data/clean")
    assert found("data") == ["a.jsonl"]
    clean(write_jsonl("b.jsonl", texts(7)), "data/other")
    with pytest.raises(PrepError, match=r"text that prep wrote: data/other\."):
        found("data")
    assert found("data", exclude="other") == ["a.jsonl"]
    assert [name.split("/")[0] for name in found("data,data/other")] == ["a.jsonl", "other"]


def test_a_folder_that_was_cleaned_in_place_stands_for_the_result_until_it_gets_more_files():
    write_jsonl("data/a.jsonl", texts(5))
    clean("data", "data")
    [kept] = found("data")
    write_jsonl("data/new.jsonl", texts(3))
    with pytest.raises(PrepError, match=r"not made from: data/new.jsonl"):
        found("data")
    assert found("data/clean.prep.json") == [kept] and kept.startswith("kept/")


def test_a_benchmark_may_be_any_splits():
    write_jsonl("bench/dev.jsonl", [f"a b c d e f g h {n}" for n in range(2)])
    write_jsonl("bench/train.jsonl", ["i j k l m n o p q"])
    [manifest] = clean(write_jsonl("a.jsonl", ["i j k l m n o p q", "other"]), "out", against="./bench")
    assert (manifest.stats["benchmarks"][0]["items"], manifest.stats["documents"]) == (3, 1)


def pattern(rng, depth=0):
    def part():
        kind = rng.randrange(6 if depth < 2 else 4)
        if kind < 2:
            return rng.choice(["a", "b/", ".json", "-1", "_{x}"])
        if kind == 2:
            ends = rng.choices(["0", "2", "03", "008", "10"], k=2)
            return "{" + "..".join(ends) + rng.choice(["", "..3"]) + "}"
        if kind == 3:
            return rng.choice(["{a..c}", "{F..D}"])
        return (
            "{" + ",".join(rng.choice(["", pattern(rng, depth + 1)]) for _ in range(rng.randint(2, 3))) + "}"
        )

    return "".join(part() for _ in range(rng.randint(1, 2)))


def test_expansions_are_those_of_bash():
    rng = random.Random(0)
    patterns = [f"p{pattern(rng)}" for _ in range(300)]
    script = "\n".join(f"echo {each}" for each in patterns)
    lines = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout
    for each, line in zip(patterns, lines.splitlines(), strict=True):
        assert expand_braces(each) == list(dict.fromkeys(line.split())), each


@pytest.mark.parametrize("huge", ["{0..999999999999}", "{a,b}" * 40, "{" * 5000 + "a,b" + "}" * 5000])
def test_a_pattern_with_too_many_expansions_is_refused(huge):
    with pytest.raises(SettingsError, match="Use a glob"):
        expand_braces(huge)


def test_a_query_and_an_existing_folder_are_not_patterns(tmp_path):
    assert expand_path("https://host/{a,b}.csv?k={1,2}")[1] == [
        f"https://host/{n}.csv?k={{1,2}}" for n in "ab"
    ]
    (folder := tmp_path / "run{1,2}").mkdir()
    assert expand_path(f"{folder}/{{a,b}}.txt")[1] == [f"{folder}/a.txt", f"{folder}/b.txt"]


def test_a_backslash_is_part_of_a_name():
    assert expand_braces(r"a\b{1,2}\{c,}") == [r"a\b1\c", "a\\b1\\", r"a\b2\c", "a\\b2\\"]
