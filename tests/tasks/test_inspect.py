import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from prep import PrepError
from prep.cli.command import run_command
from prep.cli.overrides import rewrite
from prep.cli.presets import Presets
from prep.engine.locks import Lock
from prep.engine.manifest import Manifest
from prep.inspection import artifact
from prep.stores.files import Input
from prep.tasks import inspect
from prep.tokens.formats import FORMATS
from tests.corpora import expected, texts, write_jsonl
from tests.gguf_made import vocabulary, write_gguf
from tests.inspection.made import ask, described, faults, floats, forget, model, token_artifact
from tests.safetensors_made import run, write
from tests.tokenizers_made import byte_level


def rebuilds(made):
    """Delete the artifact, run its command as a shell would split it, and compare the hashes."""
    program, *keys = shlex.split(described(made.path)["rebuild"])
    for name in [*(entry.path for entry in made.files), made.path.name]:
        (made.folder / name).unlink()
    run_command(rewrite([*keys, "tracking=none"], Presets()), Presets())
    again = Manifest.read(made.path)
    assert (program, again.as_input(), again.fingerprint) == ("prep", made.as_input(), made.fingerprint)
    assert faults(made.path) == []


def rebuilds_lineage(*artifacts):
    """Delete the artifacts, run the last one's lineage command, and compare the hashes."""
    program, *keys = shlex.split(described(artifacts[-1].path)["rebuild_lineage"])
    for each in artifacts:
        shutil.rmtree(each.folder, ignore_errors=True)
    run_command(rewrite([*keys, "tracking=none"], Presets()), Presets())
    for each in artifacts:
        assert (program, Manifest.read(each.path).as_input()) == ("prep", each.as_input())


def test_the_printed_lineage_command_runs_in_a_shell(cli):
    web, code = token_artifact("web"), token_artifact("it's $code", tokens=900)
    [small] = run("mix", inputs="web", tokens=300, out="small")
    [top] = run("mix", inputs=[small.folder, web.folder, code.folder], shuffle=True, seed=7, out="top")
    assert described("web")["rebuild_lineage"] is None
    [line] = [
        each for each in cli("task=inspect", "input=top").stdout.splitlines() if "task=pipeline" in each
    ]
    assert line.count(".task=") == 4  # web is read twice, and built once
    for each in web, code, small, top:
        shutil.rmtree(each.folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(f"{line} tracking=none", shell=True, check=True, env=os.environ | {"PATH": path})
    assert [Manifest.read(each.path).as_input() for each in (web, code, small, top)] == [
        each.as_input() for each in (web, code, small, top)
    ]


def test_a_lineage_goes_through_a_converted_model_and_its_tokenizer():
    model("m/model.safetensors")
    Path("m/config.json").write_text('{"eos_token_id": 0}')
    byte_level().save("m/tokenizer.json")
    converted = run("convert", input="m", variants="bf16", save_as="model", out="release")
    rebuilds_lineage(*converted, *run("shard", input="release/bf16", shard_size="9kB", out="shards"))
    rebuilds_lineage(*converted, token_artifact(tokenizer="./release/bf16"))


def test_tokenize_and_mix_are_rebuilt_with_allow_short_and_on_error():
    source = write_jsonl("it's [1], é.jsonl", [{"text": text, "k": "a b"} for text in texts(40)])
    source.write_text(source.read_text() + "{broken\n")
    keys = {"tokens": "1M", "allow_short": True, "on_error": "skip", "format": "llmc", "val_tokens": 20}
    [made] = run("tokenize", dataset={"path": source, "where": "k == 'a b'"}, out="o u t", **keys)
    rebuilds(made)
    inputs = [made.folder, token_artifact().folder]
    [mixed] = run("mix", inputs=inputs, weights=[0.25, 0.75], tokens=500, shuffle=True, seed=3)
    rebuilds(mixed)
    rebuilds_lineage(made, mixed)


def test_checkpoint_tasks_are_rebuilt():
    model("m/model.safetensors")
    Path("m/config.json").write_text("{}")
    rebuilds(*(shards := run("shard", input="m", shard_size="9kB", out="shards")))
    items = [{"path": "shards", "prefix": "a, b.", "exclude": ["re:^h(e|a){1,2}d$"], "cast": "bf16"}, "m"]
    rebuilds(*(merged := run("merge", input=items, name="both")))
    rebuilds_lineage(*shards, *merged)
    for made in run("convert", input="m", variants=["bf16", "int8"], include="up_proj", shard_size="5kB"):
        rebuilds(made)


def test_every_kind_of_recipe_is_rebuilt():
    sources = {
        name: f"BailingMM2-Ming-Image{x}/BailingMM2-Ming-Image{x}_bf16.safetensors"
        for name, x in {"one": "", "other one": "-Layer"}.items()
    }
    for seed, path in enumerate(sources.values()):
        write(f"root/{path}", {"model.a": floats(4), "vision.a": floats(3), "own": floats(2, seed=seed)})
    groups = {
        "same": {
            "prefixes": ["model."],
            "shared": True,
            "path": "same.safetensors",
            "metadata": {"a b": "it's"},
        },
        "rest": {"path": "{source}.safetensors"},
    }
    Path("mine.yaml").write_text(yaml.safe_dump({"sources": sources, "groups": groups}))
    [ming] = run("split", input="root", variants="bf16")
    [mine] = run("split", input="root", recipe="mine.yaml", out="mine")
    Path("mine.yaml").unlink()
    rebuilds_lineage(mine, *run("shard", input="mine/same.safetensors", shard_size="1MB", out="last"))
    assert "recipe=ming" in described(ming.path)["rebuild"]
    for made in (ming, mine, *run("split", input=[f"root/{p}" for p in sources.values()], recipe="auto")):
        rebuilds(made)


def test_tensors_of_earlier_requests_are_rebuilt_too():
    write_gguf("m.gguf", {name: np.ones(4, "f4") for name in ("blk.0.a", "blk.0.ab", "blk.1.b")})
    run("gguf_extract", input="m.gguf", patterns="*.a", out="out")
    rebuilds(*run("gguf_extract", input="m.gguf", patterns="blk.1", out="out"))


def test_samples_and_hidden_states_are_rebuilt():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "</s>": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 6, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained("tiny")
    write_jsonl("rows.jsonl", ["a b a b", "b b a", "a a b"])
    rebuilds(
        *run("samples", dataset="./rows.jsonl", model="./tiny", max_length=16, shuffle=False, out="samples")
    )
    keys = {"input": "samples", "layers": [1], "device": "cpu"}
    run("hidden_states", max_samples=2, **keys)
    [made] = run("hidden_states", max_samples=1, **keys)
    rebuilds(made)
    rebuilds_lineage(Manifest.read(Path("samples/samples.prep.json").absolute()), made)
    assert described(made.folder)["lineage"][0]["made_by"]["task"] == "samples"
    assert described("samples")["samples"][0]["text"].startswith("a b a b")


def test_lineage_leads_to_the_raw_input_and_says_what_became_of_each_step():
    token_artifact("first")
    run("mix", inputs="first", out="second")
    [step] = described("second")["lineage"]
    assert (step["state"], step["made_by"]["task"]) == ("unchanged", "tokenize")
    assert (step["inputs"][0]["path"], step["inputs"][0]["state"]) == (
        os.path.abspath("rows.jsonl"),
        "unchanged",
    )
    write_jsonl("rows.jsonl", texts(50, seed=1))
    assert described("second")["lineage"][0]["inputs"][0]["state"] == "changed"
    token_artifact("first", force=True)
    assert described("second")["lineage"][0]["state"] == "changed"
    shutil.rmtree("first")
    assert described("second")["lineage"][0]["state"] == "gone"
    assert "are gone: " + os.path.abspath("first") in described("second")["notes"][0]


def test_the_hub_commit_is_named_and_can_be_pinned():
    read = Input("hf://datasets/org/name", "hub", version="c" * 40)
    found = artifact.describe(
        replace(token_artifact(), inputs=[read], identity={"dataset.path": ["org/name"]}),
        inspect.inspection_of,
    )
    assert found["lineage"][0]["version"] == "c" * 40
    assert f"dataset.revision={'c' * 40}" in found["rebuild_pinned"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_file_without_a_manifest_is_counted_and_decoded(format):
    shard = "out/" + token_artifact(format=format).files[-1].path
    assert described(shard)["artifact"]["task"] == "tokenize"
    forget("out")
    found = described(shard)
    assert (found["format"], found["dtype"]) == (format, "uint16")
    assert found["tokens"] == len(expected(texts(60), val_tokens=50, val_every=5)["train"])
    assert all(sample["text"] in texts(60) for sample in found["samples"]) and found["samples"]
    assert ("tokenizer=gpt2" in found["assumed"]) == (format != "datatrove")  # whose metadata names it


def test_dtype_says_how_bare_ids_are_read():
    np.uint32([31373, 995]).tofile("ids.bin")
    assert described("ids.bin", dtype="uint32")["samples"][0]["text"] == "hello world"


def test_long_lists_are_shortened_only_in_the_text_and_names_are_escaped(cli):
    tensors = {f"t\n{n}": np.ones(2, "f4") for n in range(100)}
    write_gguf("m.gguf", tensors, [("x", 6, float("nan")), *vocabulary(100)])
    text = cli("task=inspect", "input=m.gguf").stdout
    assert "t\\n0" in text and "and 60 more" in text
    found = json.loads(cli("task=inspect", "input=m.gguf", "json=true").stdout, parse_constant=pytest.fail)
    assert [tensor["name"] for tensor in found["tensors"]] == list(tensors)


def test_a_set_is_described_from_its_folder_its_index_or_any_shard():
    run("shard", input=model(), shard_size="9kB", out="out")
    forget("out")
    assert {described(path)["values"] for path in ["out", *Path("out").iterdir()]} == {3 * 8 * 256 + 4}


def test_a_tree_shows_every_state_and_nothing_is_written():
    token_artifact("tree/a")
    token_artifact("tree/b")
    os.truncate("tree/b/train.bin", 2)
    Path("tree/c/.prep/tokens").mkdir(parents=True)
    Path("tree/c/.prep/tokens/half@1").write_bytes(bytes(7))
    Path("tree/c/.prep/tokens/dead.lock").touch()
    (lock := Lock(Path("tree/d/.prep/tokens/rank-0.lock"))).acquire()
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    rows = ask(inspect, "tree").data["artifacts"]
    assert before == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    lock.release()
    assert [row["state"] for row in rows] == ["finished", "damaged", "unfinished", "running"]
    assert rows[2]["bytes"] == 7


@pytest.mark.parametrize(
    "name", ["a.safetensors", "a.gguf", "a.f32bin", "a.npy", "a.bin", "a.prep.json", "a.txt"]
)
def test_a_bad_file_is_named(name):
    Path(name).write_bytes(b"not what it says it is!")
    with pytest.raises(PrepError, match=name):
        described(name)


def test_an_input_with_a_new_time_is_judged_by_its_content():
    import prep
    from tests.faults.jobs import make_inputs

    make_inputs("shard", "in", 0)
    [made] = prep.run("shard", input="in/base.safetensors", out="out", tracking="none")
    os.utime("in/base.safetensors", (1, 1))
    assert [node["state"] for node in described(made.path)["lineage"]] == ["unchanged"]
    os.replace("in/tuned.safetensors", "in/base.safetensors")
    assert [node["state"] for node in described(made.path)["lineage"]] == ["changed"]
