"""Each kind of input that once gave a traceback, a wrong result or a long wait. Needs no atheris."""

import json
import shutil
import struct
import time

import pytest

from prep.checkpoints.checkpoint import open_checkpoint
from prep.checkpoints.header import LAYERS, listed_layers
from prep.cli.overrides import quoted
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import parse_count
from prep.core.secrets import redact, redact_all
from prep.engine.manifest import DamagedManifest
from prep.ggml.model import open_model
from prep.text.readers.warc import records
from tests.cleaning.made import kept
from tests.crawls_made import record
from tests.fuzz import curation, releasing, targets
from tests.fuzz.targets import NEXT, TARGETS, gguf_file, index_file, manifest_file, stretched

DEEP = json.loads("[" * 100 + "]" * 100)
FILE = {"path": "a.bin", "bytes": 1, "sha256": "00"}


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_gives_a_result(name, tmp_path):
    target = TARGETS[name]
    for seed in target.seeds:
        target.parse(stretched(seed, target.stretch), tmp_path)


@pytest.mark.parametrize(
    ("function", "piece"), [(redact, "a://b:"), (redact, "http://"), (redact, "http://a:b/"), (quoted, "\\")]
)
def test_time_is_linear_in_a_repeated_piece(function, piece):
    start = time.process_time()
    function(piece * 100_000 + "x")
    assert time.process_time() - start < 1


def test_a_secret_is_masked_after_urls_without_one():
    assert redact("a://b:a://b:c,s3://me:p/w@h http://x/http://y?sig=1") == (
        "a://b:a://b:c,s3://***@h http://x/http://y?***"
    )


def test_keys_that_are_no_strings_pass_redaction():
    assert redact_all({1: "a"}) == {1: "a"}


@pytest.mark.parametrize(
    "typed",
    [
        "x=" + "[" * 2000 + "]" * 2000,
        "x=" + "{a:" * 500 + "1" + "}" * 500,
        "x=" + "sort(" * 500 + "1" + ")" * 500,
        "x=" + "${" * 500 + "a" + "}" * 500,
        "~x=" + "[" * 2000,
        "hydra.x=['\\''," + "[" * 2000,
        "a." * 2000 + "a=1",
    ],
    ids=lambda typed: typed[:12],
)
def test_deep_overrides_are_refused(typed, tmp_path):
    with pytest.raises(SettingsError, match="nested more than 16"):
        targets.overrides(b"m" + NEXT + typed.encode(), tmp_path)


def test_a_long_fraction_is_not_rounded_to_a_count():
    with pytest.raises(SettingsError, match="whole"):
        parse_count("1." + "0" * 35 + "1")


@pytest.mark.parametrize(
    ("condition", "cause"),
    [(b"not " * 400 + b"a", "nested"), (rb"a == '\ud800'", "surrogate"), (rb"column('\ud800')", "surrogate")],
    ids=["deep", "value", "column"],
)
def test_conditions_that_could_not_be_applied_are_refused(condition, cause, tmp_path):
    with pytest.raises(SettingsError, match=cause):
        targets.where(condition, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"stats": {"a": DEEP}},
        {"stats": {"a": float("nan")}},
        {"fingerprint": "\ud800"},
        {"ranks": 1},
        {"files": {"path": "a" * 300, "count": 1}},
        *({"files": [FILE | bad]} for bad in ({"path": "a" * 300}, {"path": "\ud800"}, {"info": 1})),
        *({"files": [FILE | {"bytes": size}]} for size in (-1, 10**400)),
        {"inputs": [{"path": "/a", "bytes": "1"}]},
    ],
)
def test_an_impossible_manifest_is_damaged(changes, tmp_path):
    with pytest.raises(DamagedManifest):
        targets.manifest(manifest_file(**changes), tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"metadata": {"a": DEEP}}, "nested"), ({"weight_map": {"a": "a" * 300}}, "no file can be called")],
)
def test_an_impossible_index_is_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        targets.index(index_file(**changes), tmp_path)


def test_deep_layer_metadata_is_refused():
    with pytest.raises(InputError, match="table of layers"):
        listed_layers({LAYERS: json.dumps({"layers": {"a": DEEP}})})


@pytest.mark.parametrize(("count", "cause"), [(99_999, "is missing"), (999_999, "more than 99,999")])
def test_a_name_that_claims_very_many_shards_fails_quickly(count, cause, tmp_path):
    (path := tmp_path / f"m-00001-of-{count}.safetensors").touch()
    start = time.process_time()
    with pytest.raises(InputError, match=cause):
        open_checkpoint(str(path))
    assert time.process_time() - start < 1


def test_a_gguf_count_of_parts_must_be_an_integer(tmp_path):
    with pytest.raises(InputError, match="parts"):
        targets.gguf(gguf_file({"split.count": struct.pack("<If", 6, 2.0)}), tmp_path)


def test_a_noted_shape_that_numpy_cannot_hold_is_ignored(tmp_path):
    noted = {"comfy.gguf.orig_shape.w": struct.pack("<IIQQQ", 9, 10, 2, 0, 2**63)}
    (path := tmp_path / "m.gguf").write_bytes(gguf_file(noted, shape=(0,)))
    model = open_model(str(path))
    assert model.shape(model.tensors[0]) == (0,)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (curation.fasttext_file(weight=float("nan")), "NaN or infinity"),
        (curation.fasttext_file()[:-41] + b"\xff" * 8 + curation.fasttext_file()[-33:], "NaN or infinity"),
        (curation.fasttext_file(quantised=True, buckets=2**31 - 1), "over 33,554,432 buckets"),
        (curation.fasttext_file(max_chars=2**31 - 1), "damaged"),
    ],
    ids=["outputs", "inputs", "buckets", "chars"],
)
def test_a_fasttext_model_that_gives_no_scores_or_takes_all_memory_or_time_is_refused(model, cause, tmp_path):
    with pytest.raises(InputError, match=rf"m\.bin .*{cause}"):
        curation.fasttext(model, tmp_path)


@pytest.mark.timeout(30)
def test_a_broken_record_with_a_long_version_is_passed():
    broken, whole = records(iter([b"WARC/1." + b"0" * 20 + b"\r\n" + record(b"a")]), is_gzip=False)
    assert "no WARC header" in broken.fault and whole == record(b"a")[:-4]


def test_an_index_that_was_damaged_on_the_disk_is_refused_with_a_way_out(tmp_path):
    curation.dedup_index(b"", tmp_path)
    sources = (tmp_path / "old/__index__/sources.json").stat().st_size
    for at, name in (0, "sources.json"), (sources + 8, "part-00000.bin"):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            curation.dedup_index(bytes(at) + b"\1", tmp_path)
    shutil.rmtree(tmp_path / "old/__index__")
    curation.clean(tmp_path, "new", dedup_against=str(tmp_path / "old"))
    assert len(kept(tmp_path / "new")) == 1


@pytest.mark.parametrize(
    "rules", [b"a: !!int true", b"a: !!bool 1", b"a: !!timestamp 1", rb'a: "\UFFFFFFFF"', rb'step: "\ud800"']
)
def test_rules_that_python_cannot_hold_are_refused(rules, tmp_path):
    with pytest.raises(SettingsError, match=r"rules\.yaml"):
        releasing.rename(rules, tmp_path)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (releasing.tokenizer_files(settings={"chat_template": "a\ud800"}), "valid Unicode"),
        (releasing.tokenizer_files({"merges": ["b a"]}), "not in the vocabulary"),
        (releasing.tokenizer_files({"merges": ["a c"], "ignore_merges": True}), "not in the vocabulary"),
        (b'{"normalizer": {"a": ' + b"[" * 100_000, "no tokenizer that prep can read"),
    ],
    ids=["surrogate", "merged", "unmerged", "deep"],
)
def test_a_tokenizer_that_no_gguf_file_can_hold_is_refused(files, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        releasing.gguf_tokenizer(files, tmp_path)
