"""Pipelines: their steps, what waits for what, and the experiments that ship."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import prep
from prep import PrepError
from prep.cli.main import main
from tests.corpora import contents, expected, texts, write_jsonl, written

ROWS = texts(600)
STEPS = """
steps:
  a: {task: tokenize, dataset: a.jsonl, val_every: 10}
  b: {task: tokenize, dataset.path: b.jsonl, format: llmc}
  cut: {task: mix, inputs: "${steps.a.out}", tokens: 1e3}
  blend: {task: mix, inputs: ["${steps.cut.out}", "${steps.b.out}"]}
"""


@pytest.fixture
def run(capsys):
    write_jsonl("a.jsonl", ROWS)
    write_jsonl("b.jsonl", texts(300, 1))
    Path("steps.yaml").write_text(STEPS)

    def run(*typed, status=0):
        """The status of each row of the closing table."""
        job = (
            []
            if any(each.startswith("experiment") for each in typed)
            else ["task=pipeline", "steps=steps.yaml"]
        )
        code, said = main([*job, "tracking=none", *typed]), capsys.readouterr()
        assert code == status, said.err
        run.said = said.out + said.err
        rows = said.out.rpartition("status")[2].splitlines()[1:]
        states = ("built", "reused", "waiting", "skipped", "failed", "dry run", "answered")
        return [state for row in rows for state in states if f"  {state}" in row]

    return run


def test_a_change_redoes_only_what_depends_on_it(run):
    assert run() == ["built"] * 4
    assert run() == ["reused"] * 4
    assert run("steps.cut.tokens=2k") == ["reused", "reused", "built", "built"]
    assert run("steps.b.dataset.where=text != 'x'") == ["reused", "built", "reused", "built"]


def test_under_one_out_a_change_needs_force_which_redoes_no_more(run):
    run("out=o")
    assert written("o/cut") == expected(ROWS, tokens=1000, val_every=10)
    assert run("out=o", "steps.cut.tokens=2k", status=1) == ["reused", "reused", "failed", "skipped"]
    assert run("out=o", "steps.cut.tokens=2k", "force=true") == ["reused", "reused", "built", "built"]


@pytest.mark.parametrize(
    "typed, message",
    [
        ("steps.blend.shufle=true", "In step blend: task=mix has no key shufle. Did you mean shuffle?"),
        ("steps.blend.format=lmc", "Did you mean llmc?"),
        ("steps.blend.tokens=many", "expected a count"),
        ("steps.blnd.tokens=1", "The step blnd has no task. Did you mean blend?"),
        ("steps.cut.inputs=${steps.blend.out}", "which comes later"),
        ("steps.cut.inputs=${steps.aa.out}", "there is none. Did you mean a?"),
        ("steps.blend.inputs=null", "say what task=mix is to read"),
        ("steps=nowhere.yaml", "Cannot read the steps"),
    ],
)
def test_every_step_is_checked_before_the_first_runs(run, typed, message):
    run(typed, status=2)
    assert message in run.said
    assert not Path("outputs").exists()


def test_a_step_named_twice_is_refused(run):
    Path("steps.yaml").write_text(STEPS + "  a: {task: tokenize, dataset: b.jsonl}\n")
    run(status=2)
    assert "gives a twice" in run.said


def test_a_failed_step_stops_only_what_depends_on_it(run):
    os.remove("a.jsonl")
    assert run(status=1) == ["failed", "built", "skipped", "skipped"]


def test_a_dry_run_plans_what_it_can(run):
    assert run("dry_run=true") == ["dry run"] * 4
    assert "once a is built" in run.said and not Path("outputs").exists()


def test_a_rank_that_reaches_an_incomplete_input_says_to_run_again(run):
    ranks = [("out=o", "layout.world_size=2", f"layout.rank={rank}") for rank in (0, 1)]
    assert run(*ranks[0]) == ["waiting"] * 4
    assert "Run this again" in run.said
    for rank in (1, 0, 1):
        states = run(*ranks[rank])
    assert states[-1] == "built"
    run("out=one")
    assert contents("o") == contents("one")


def test_a_swept_step_shares_the_steps_before_it(run):
    run("-m", "steps.cut.tokens=1k,2k", "steps.cut.out=o", status=1)
    assert "would both write" in run.said and not Path("o").exists()
    assert run("-m", "steps.cut.tokens=1k,2k", "out=o") == ["built"] * 2
    assert run.said.count("tokenize: ") == 2 and written("o/a") == expected(ROWS, val_every=10)
    assert [written(each) for each in sorted(Path("o/cut").iterdir())] == [
        expected(ROWS, tokens=n, val_every=10) for n in (1000, 2000)
    ]
    assert len(os.listdir("o/blend")) == 2
    assert run("-m", "steps.cut.tokens=2k,3k", "out=o") == ["reused", "built"]


def test_a_shared_step_that_fails_is_tried_once(run):
    os.remove("a.jsonl")
    assert run("-m", "steps.cut.tokens=1k,2k", status=1) == ["failed"] * 2
    assert run.said.count("[a]") == 1


@pytest.mark.parametrize(
    ("written_as", "typed"),
    [
        ("[a.jsonl, b.jsonl]", []),
        *((each, ["steps.a.dataset=[a.jsonl,b.jsonl]"]) for each in ("c4", "{path: x}", "[x]")),
    ],
)
def test_a_steps_dataset_may_be_a_list(run, written_as, typed):
    Path("steps.yaml").write_text(f"a: {{task: tokenize, dataset: {written_as}}}")
    run("out=o", *typed)
    assert written("o/a") == expected(ROWS + texts(300, 1))


def test_from_python(run):
    steps = {
        "a": {"task": "tokenize", "dataset": {"path": "a.jsonl"}},
        "b": {"task": "mix", "inputs": "${steps.a.out}"},
    }
    assert [each.task for each in prep.run("pipeline", steps=steps, tracking="none")] == ["tokenize", "mix"]
    with pytest.raises(PrepError, match="too small"):
        prep.run("pipeline", steps=steps, tracking="none", **{"steps.b.tokens": "1B"})


def test_the_scaling_ladder_has_one_val_and_nested_trains(run):
    rungs = {"full": 20_000, "large": 9000, "medium": 3000, "small": 1000}
    run(
        "experiment=scaling_ladder",
        "out=o",
        "steps.full.dataset.path=a.jsonl",
        *(f"steps.{n}.tokens={t}" for n, t in rungs.items()),
    )
    assert [written(f"o/{name}") for name in rungs] == [
        expected(ROWS, tokens=count) for count in rungs.values()
    ]


def test_the_weighted_mix(run):
    sources = [
        "steps.first.dataset=a.jsonl",
        "steps.second.dataset=b.jsonl",
        "steps.first.tokens=all",
        "steps.second.tokens=all",
    ]
    run("experiment=weighted_mix", "out=o", *sources, "steps.blend.tokens=10k")
    shares = [
        each["tokens"] for each in json.loads(Path("o/blend/tokens.prep.json").read_text())["stats"]["inputs"]
    ]
    assert shares == pytest.approx([7000, 3000], abs=100)


def test_the_model_release(run):
    from safetensors import safe_open
    from safetensors.numpy import save_file

    weights = {
        f"layers.{n}.up.weight": np.random.default_rng(n).normal(size=(256, 256)).astype("f4")
        for n in range(3)
    }
    save_file(weights, "tiny.safetensors")
    run(
        "experiment=model_release",
        "out=o",
        "steps.variants.input=tiny.safetensors",
        "steps.bf16.shard_size=140kB",
    )
    for variant, dtype, shards in ("bf16", "BF16", 3), ("int8_convrot", "I8", 2):
        paths = sorted(Path("o", variant).glob("*.safetensors"))
        with safe_open(paths[0], "numpy") as file:
            assert (len(paths), file.get_slice("layers.0.up.weight").get_dtype()) == (shards, dtype)


@pytest.mark.peer
def test_the_draft_data(run):
    from safetensors import safe_open

    write_jsonl(
        "chats.jsonl",
        [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}],
    )
    assert run("experiment=draft_data", "out=o", "steps.samples.dataset=chats.jsonl") == ["built"] * 2
    with safe_open("o/samples/hidden_states/hs_0.safetensors", "numpy") as file:
        assert file.get_slice("hidden_states").get_shape()[1:] == [4, 576]


@pytest.mark.parametrize(
    "typed",
    [
        ["layout.world_size=2", "steps.cut.layout=single"],
        ["layout.world_size=2", "layout.rank=0,1", "steps.cut.layout=single"],
        ["steps.a.layout.world_size=2"],
        ["layout=single", "layout.world_size=2"],
    ],
)
def test_one_command_starts_all_ranks_of_each_step_whatever_its_world_size(run, typed):
    assert run("-m", "out=o", *typed) == ["built"] * 4
    assert written("o/cut") == expected(ROWS, tokens=1000, val_every=10)


MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.peer
def test_a_training_checkpoint_and_an_adapter_become_two_folders_that_generate_text():
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weights = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(
        {"model": weights, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "step": 7}, "step7.pt"
    )
    before = model.model.layers[0].self_attn.q_proj.weight.clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    adapted.save_pretrained("adapter")
    expected = adapted.merge_and_unload().model.layers[0].self_attn.q_proj.weight

    keys = {"input": "step7.pt", "strip": "_orig_mod.", "base_model": MODEL, "lora": "adapter"}
    words = [f"steps.merged.{name}={value}" for name, value in keys.items()]
    assert main(["experiment=servable_model", *words, "out=o", "tracking=none"]) == 0

    question = [{"role": "user", "content": "What is the capital of France?"}]
    for folder in "o/merged/bf16", "o/quantised/fp8_dynamic":
        tokenizer = AutoTokenizer.from_pretrained(folder)
        served, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        assert "Paris" in tokenizer.decode(served.generate(**prompt, max_new_tokens=10, do_sample=False)[0])
        if folder.endswith("bf16"):
            merged = served.model.layers[0].self_attn.q_proj.weight
            assert (merged == expected.bfloat16()).float().mean() > 0.999
            assert (merged == before.bfloat16()).float().mean() < 0.9
    assert main(["task=verify", "input=o"]) == 0
