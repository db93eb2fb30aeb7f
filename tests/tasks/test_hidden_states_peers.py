"""Hidden states against the models' own logits, and against the real speculators."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import prep
from prep.inference.payload import Payload, distance
from prep.inference.state_writer import TOLERANCE
from tests.conftest import ROOT

pytestmark = pytest.mark.peer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    (
        "Why is the sky blue?",
        "Air scatters short waves more than long ones, so blue light comes from all sides.",
    ),
    ("Add 17 and 25 in Python.", "Write `print(17 + 25)`, which prints 42."),
    ("Name a river in Egypt.", "The Nile flows north through Egypt into the Mediterranean Sea."),
    ("What is a prime?", "A whole number above one whose only divisors are one and itself."),
]
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def states(out, **keys):
    prep.run("hidden_states", input="samples", out=out, device="cpu", workers=1, tracking="none", **keys)


def smol_samples():
    with open("chats.jsonl", "w") as file:
        for question, answer in CHATS:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns}), file=file)
    prep.run("samples", dataset={"path": "chats.jsonl"}, model=SMOL, out="samples", tracking="none")


def random_samples(lengths):
    import datasets

    rows = [np.random.default_rng(length).integers(3, 500, length).tolist() for length in lengths]
    datasets.Dataset.from_dict({"input_ids": rows}).save_to_disk("samples")


def tiny(group, **keys):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(group, **TINY | keys)
    )
    # A norm of ones gives the same result when applied twice, which would hide a slot taken after it.
    torch.nn.init.normal_(model.model.norm.weight, 1, 0.5)
    model.save_pretrained("model")
    return os.path.abspath("model")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(lambda: SMOL, id="llama"),
        pytest.param(lambda: "openai-community/gpt2", id="gpt2"),
        pytest.param(lambda: tiny("qwen3"), id="qwen"),
        pytest.param(lambda: tiny("gemma3_text", sliding_window=8), id="gemma"),
        pytest.param(lambda: tiny("qwen3_moe", **EXPERTS), id="moe"),
    ],
)
def test_the_head_on_the_normed_last_slot_gives_the_models_logits(name):
    import torch
    import transformers
    from safetensors.torch import load_file

    name = name()
    random_samples([20, 19, 18])
    states("out", model=name, dtype="float32", trust_samples=True)  # random ids are no text
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    norm = getattr(model.base_model, "norm", None) or model.base_model.ln_f
    blocks = model.config.num_hidden_layers
    for row in (0, 2):
        ours = load_file(f"out/hs_{row}.safetensors")
        with torch.inference_mode():
            theirs = model(ours["token_ids"][None], output_hidden_states=True)
            logits = model.lm_head(norm(ours["hidden_states"][:, -1]))
        torch.testing.assert_close(logits, theirs.logits[0], rtol=1e-3, atol=1e-3)
        for slot, layer in enumerate([2, blocks // 2, blocks - 3]):
            expected = theirs.hidden_states[layer][0]
            assert (ours["hidden_states"][:, slot] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("family", "keys"), [("gemma3_text", {}), ("qwen3_moe", EXPERTS)])
def test_other_families_run_in_the_default_dtype(family, keys, tmp_path):
    random_samples([20])
    name = tiny(family, **keys)
    states("narrow", model=name)
    states("wide", model=name, dtype="float32")
    assert distance(*(Payload.open(tmp_path / out / "hs_0.safetensors") for out in ("wide", "narrow"))) < 0.05


def test_the_tolerance_lies_between_rounding_and_a_wrong_layer(tmp_path):
    import torch
    import transformers

    def payload(values):
        return Payload(ids, "F32", values.shape, lambda start, stop: values[start:stop].tobytes())

    smol_samples()
    states("exact", dtype="float32")
    states("bf16")
    model = transformers.AutoModel.from_pretrained(SMOL, dtype=torch.float32)
    noise, wrong = {}, {}
    for row in range(len(CHATS)):
        exact, bf16 = (Payload.open(tmp_path / out / f"hs_{row}.safetensors") for out in ("exact", "bf16"))
        for name, other in {"bf16": bf16, "fp8": bf16.stored_as("F8_E4M3")}.items():
            noise[name] = max(noise.get(name, 0), distance(exact, other))
        ids = exact.ids
        with torch.inference_mode():
            layers = model(torch.tensor(ids)[None], output_hidden_states=True).hidden_states
        # The last of `layers` is the output after the norm.
        for slot, layer in [(0, 1), (0, 3), (1, 14), (1, 16), (2, 26), (2, 28), (3, 29), (3, 30)]:
            values = exact.values(0, len(ids)).copy()
            values[:, slot] = layers[layer][0].numpy()
            wrong[layer] = min(wrong.get(layer, np.inf), distance(exact, payload(values)))
    print(noise, wrong)
    assert max(noise.values()) * 1.5 < TOLERANCE < min(wrong.values()) / 1.5


@pytest.mark.parametrize("fp8", [False, True])
def test_the_speculators_loader_reads_every_row(fp8, tmp_path):
    import torch
    from hs_connectors.transfer import FP8Transfer
    from speculators.train.data import ArrowDataset

    smol_samples()
    out = tmp_path / "samples/hidden_states"
    states(out, model=tiny("llama", vocab_size=49152), fp8=fp8)
    loader = ArrowDataset(128, "samples", FP8Transfer(out) if fp8 else None, on_missing="raise")
    assert len(loader) == len(CHATS)
    for row in range(len(CHATS)):
        item, ours = loader[row], Payload.open(out / f"hs_{row}.safetensors")
        values = torch.tensor(ours.values(0, len(ours.ids)))
        assert item["input_ids"].tolist() == ours.ids.tolist()
        assert 0 < item["loss_mask"].sum() < len(ours.ids)
        for key, slots in {
            "hidden_states": values[:, :3],
            "verifier_last_hidden_states": values[:, 3:],
        }.items():
            torch.testing.assert_close(item[key].float(), slots.flatten(1), rtol=0.01, atol=1e-6)


def test_mmgp_reads_bf16_and_fp8_states(tmp_path):
    from tests.mmgp_loader import assert_mmgp_reads

    random_samples([20, 7])
    model = tiny("llama")
    states("bf16", model=model)
    states("fp8", model=model, fp8=True)
    assert_mmgp_reads(
        *(tmp_path / out / f"hs_{row}.safetensors" for out in ("bf16", "fp8") for row in (0, 1))
    )


# The trainer expects an accelerator.
TRAIN = """
import json, torch
from speculators.train import cli, config, trainer

def note(figures, **_):
    if "train" in figures:
        print(json.dumps([figures["epoch"], float(figures["train"]["loss"])]), file=open("losses", "a"))

trainer.get_local_rank = lambda: "cpu"
trainer.metric_logger.info = note
torch.accelerator.synchronize = lambda: None
cli.main(config.TrainConfig.resolve())
"""


def test_the_speculators_trainer_learns_and_its_files_invalidate_nothing(tmp_path):
    smol_samples()
    states("samples/hidden_states")
    made = {path: path.stat().st_mtime_ns for path in (tmp_path / "samples/hidden_states").iterdir()}
    flags = f"""--verifier-name-or-path {SMOL} --data-path samples --save-path draft --epochs 6 --lr 1e-4
        --speculator-type eagle3 --on-missing raise --total-seq-len 128 --draft-attn-impl eager --num-workers 0
        --loss-implementation eager --hidden-states-dtype float32 --draft-vocab-size 32 --optimizer adamw
        --scheduler-type none"""
    done = subprocess.run(
        [sys.executable, "-c", TRAIN, *flags.split()],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    losses = np.array([json.loads(line) for line in (tmp_path / "losses").read_text().splitlines()])
    first, last = (losses[losses[:, 0] == epoch, 1].mean() for epoch in (0, 5))
    assert last < 0.5 * first
    states("samples/hidden_states")
    assert made == {path: path.stat().st_mtime_ns for path in made}


def test_the_trainer_takes_the_printed_flags(tmp_path, capsys):
    from speculators.models.utils import resolve_target_layer_ids
    from speculators.train.config import TrainConfig

    random_samples([20])
    states("out", model=(model := tiny("llama")), layers=[1, 3], fp8=True)
    flags = shlex.split(capsys.readouterr().out.partition("train with")[2].splitlines()[0])
    config = TrainConfig.resolve(["--verifier-name-or-path", model, "--data-path", "samples", *flags])
    assert resolve_target_layer_ids(config.draft.target_layer_ids, model) == [1, 3]
    assert config.data.hidden_states_backend == "fp8"
    assert config.backend_args["hidden_states_path"] == str(tmp_path / "out")


# vLLM's own parser and checks, up to the point where it needs an accelerator.
CONFIGURE = """
import json, shlex, sys, torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
CpuPlatform.supported_dtypes = [torch.bfloat16, torch.float16]
vllm.platforms._current_platform = CpuPlatform()
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, found = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()), []
for command in sys.argv[1:]:
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", *shlex.split(command)[2:]]))
    config = arguments.create_engine_config()
    model, draft = config.model_config, config.speculative_config.draft_model_config.hf_config
    assert config.kv_transfer_config.kv_connector == "ExampleHiddenStatesConnector"
    is_longest = model.max_model_len == model.get_and_verify_max_len(None)
    found.append([is_longest, model.trust_remote_code, draft.eagle_aux_hidden_state_layer_ids])
json.dump(found, open("found.json", "w"))
"""


def test_vllm_accepts_the_printed_command_for_samples_longer_than_the_model(tmp_path, capsys):
    random_samples([500])
    scaled = {"factor": 2.0, "rope_theta": 1e4}
    yarn = {"rope_type": "yarn", "original_max_position_embeddings": 64, **scaled}
    commands = []
    for group, keys in [
        ("llama", {}),
        ("llama", {"rope_parameters": {"rope_type": "linear", **scaled}}),
        ("llama", {"rope_parameters": yarn}),
        ("gemma3_text", {"sliding_window": 8}),
    ]:
        os.rename(tiny(group, max_position_embeddings=128, **keys), model := tmp_path / f"m{len(commands)}")
        states("out", model=model, backend="vllm", dtype="float16", trust_remote_code=True, dry_run=True)
        commands.append(capsys.readouterr().out.partition("\nserver ")[2].splitlines()[0])
    paths = os.pathsep.join(str(ROOT / name) for name in (".peers-vllm", ".peers"))
    env = os.environ | {"PYTHONPATH": paths, "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", CONFIGURE, *commands], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-1500:]
    assert json.loads((tmp_path / "found.json").read_text()) == [[True, True, [2, 4, 5, 8]]] * 4
