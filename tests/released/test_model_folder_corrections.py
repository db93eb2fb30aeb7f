"""Model folders of the second release: wrong ones are reported and rebuilt or refused, and right ones are reused."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.inspection.made import faults
from tests.models_made import model, tokenizer
from tests.released.corrections import check_rebuilt, check_refused, check_reused, project_of

FOLDER = "task=convert variants=bf16 save_as=model"
REBUILT = {
    "private": (f"{FOLDER} input=in/private", "not the model's own"),
    "private_shards": ("task=shard input=in/private", "not the model's own"),
    "notice": ("task=merge input=in/notice", "notice"),
    "marked": ("task=shard input=in/marked", "bare UTF-8"),
    "prefix": (f"{FOLDER} input=in/net.ckpt base_model=in/base", "do not fit"),
    "stop": (f"{FOLDER} input=in/base lora=in/stop", "adapter's tokenizer"),
    "stop_files": ("task=convert variants=bf16 input=in/base lora=in/stop", "adapter's tokenizer"),
    "alpha": (f"{FOLDER} input=in/base lora=in/style.safetensors", "adapter's tokenizer"),
}
REFUSED = {
    "rank": ("task=merge input=in/rank0.safetensors", "one rank's"),
    "factors": (
        "task=average input=in/lora/adapter_model.safetensors,in/stop/adapter_model.safetensors",
        "LoRA",
    ),
    "tokens": ("task=average input=in/base,in/notice", "token ids"),
}
REUSED = {
    "folder": f"{FOLDER} input=in/base",
    "export": f"{FOLDER} input=in/plain.ckpt base_model=in/base",
    "adapter": f"{FOLDER} input=in/base lora=in/lora",
    "mean": "task=average input=in/base,in/base",
    "parts": "task=split input=in/base,in/base recipe=auto",
}


def make_inputs():
    for name in "base", "private", "marked", "notice":
        state = model(folder=f"in/{name}").state_dict()
        tokenizer(f"in/{name}", ["<a>"] * (name == "notice"))
    Path("in/private/hub_token.txt").write_text("made up")
    (marked := Path("in/marked/tokenizer_config.json")).write_text(marked.read_text(), "utf-8-sig")
    Path("in/notice/NOTICE").write_text("A notice.")
    torch.save(state, "in/plain.ckpt")
    torch.save({f"net.{name}": each for name, each in state.items()}, "in/net.ckpt")
    for name, settings in ("lora", {}), ("stop", {"eos_token": "w5"}):
        pair = {
            f"layers.0.self_attn.q_proj.lora_{n}.weight": torch.randn(s)
            for n, s in (("A", (8, 16)), ("B", (16, 8)))
        }
        tokenizer(f"in/{name}", **settings)
        save_file(pair, f"in/{name}/adapter_model.safetensors")
        Path("in", name, "adapter_config.json").write_text("{}")
    save_file(pair, "in/style.safetensors", {"lora_alpha": "16"})
    for rank in 0, 1:
        save_file({"w": torch.ones(2)}, f"in/rank{rank}.safetensors")


written, project = project_of("second_release", make_inputs, REBUILT, REFUSED, REUSED)


@pytest.mark.parametrize("name", REBUILT)
def test_a_wrong_folder_is_reported_and_the_same_command_rebuilds_it(name):
    check_rebuilt(name, *REBUILT[name])


@pytest.mark.parametrize("name", REFUSED)
def test_what_should_not_have_been_made_is_reported_and_not_reused(name):
    check_refused(name, *REFUSED[name])


@pytest.mark.parametrize("name", REUSED)
def test_a_right_folder_is_reused(name):
    check_reused(name, REUSED[name])


def test_without_its_adapter_a_merged_folder_may_be_affected():
    shutil.rmtree("in")
    assert "may be affected" in faults("out/adapter")[0] and faults("out/folder") == []
