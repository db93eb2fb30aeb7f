"""What vLLM generates from prep's model folders, against transformers.

To check another architecture, add a line to RANDOM or BUILT. To check folders that you have: make vllm FOLDERS='a b'.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import prep
from tests.real_vllm.serving import ROUNDING, SMOL, TOLERANCE, disagreements, generate

pytestmark = pytest.mark.vllm

VARIANTS = {"bf16": ROUNDING, "fp8_dynamic": TOLERANCE, "w8a8": TOLERANCE, "w4a16": ROUNDING}
"""Those for which this build has a kernel."""
SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
RANDOM = {
    "qwen2 with a layer left": ("qwen2", {}, {"variants": "w8a8", "exclude": "layers.1.self_attn"}),
    "granite with stacked experts": (
        "granitemoe",
        {"num_local_experts": 4},
        {"variants": "w8a8", "split_experts": False},
    ),
    "mixtral with its experts left": ("mixtral", {}, {"variants": "w8a8", "exclude": ".experts."}),
    "phi3 in groups of 32": ("phi3", {"intermediate_size": 416, "pad_token_id": 0}, {"variants": "w4a16"}),
}
"""A model type, the keys of its config beyond SIZES, and the keys of `convert`."""
EXPERTS = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 2}
BUILT = {
    "granitemoeshared": (EXPERTS | {"shared_intermediate_size": 128}, {}),
    "gpt_oss": (EXPERTS, {}),
    "mixtral": (EXPERTS, {"exclude": "layers.1.block_sparse_moe"}),
    "qwen3_moe": (EXPERTS, {"include": "mlp"}),
    "jamba": (EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1}, {}),
    "llama4_text": (EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 128, "head_dim": 64}, {}),
}
"""The same by model type, for models that vLLM only builds and loads, which needs no kernel."""


def save_random(folder, kind, config, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | config)
    )
    model.to(torch.bfloat16).save_pretrained(folder)


def convert(source, out="out", **keys):
    [made] = prep.run("convert", input=source, save_as="model", out=out, tracking="none", **keys)
    return made.folder / made.name


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_answers_a_question_as_in_transformers(variant):
    folder = convert(SMOL, variants=variant)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    generation = generate(folder, prompt)
    assert "Paris" in tokenizer.decode(generation.ids[len(prompt) :])
    # The check can fail: it notices one projection that is read at twice its size.
    tensors = load_file(path := shutil.copytree(folder, Path("misread")) / "model.safetensors")
    layer = "model.layers.20.mlp.down_proj.weight"
    name = layer if variant == "bf16" else f"{layer}_scale"
    save_file(tensors | {name: tensors[name] * 2}, "doubled", {"format": "pt"})
    os.replace("doubled", path)
    own, misread = generation.error(folder), generation.error("misread")
    print(f"{variant}: {own:.1%} from the same folder, {misread:.1%} from the misread one")
    assert own < VARIANTS[variant] < misread


@pytest.mark.parametrize(("kind", "config", "keys"), RANDOM.values(), ids=RANDOM)
def test_a_random_model_generates_as_its_source(kind, config, keys):
    for seed, name in enumerate(["source", "other"]):
        save_random(name, kind, config, seed)
    generation = generate(convert("./source", **keys))
    assert generation.error("source") < TOLERANCE < generation.error("other")


def test_vllm_expects_codes_in_the_layers_that_have_them_and_in_no_others():
    folders = []
    for kind, (config, keys) in BUILT.items():
        save_random(kind, kind, config)
        folders.append(str(convert(f"./{kind}", f"out/{kind}", variants="w8a8", **keys)))
    # The check can fail: it notices experts that the config does not ignore.
    path = shutil.copytree(folders[0], Path("misread")) / "config.json"
    path.write_text(path.read_text().replace("?experts", "?nothing"))
    found = disagreements([*folders, "misread"])
    assert "experts" in found["misread"][0] and found.pop("misread")[0].endswith("has no codes")
    assert found == {folder: [] for folder in folders}


@pytest.mark.parametrize("folder", os.environ.get("VLLM_FOLDERS", "").split())
def test_a_given_folder_generates_as_in_transformers(folder):
    assert generate(folder).error(folder) < TOLERANCE
