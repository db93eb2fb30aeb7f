"""A trainer's checkpoint and its base model's config, as a folder that transformers loads."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prep import PrepError
from tests.safetensors_made import contents, run

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TABLE = torch.randn(8, 4)


def base(**config):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(config))
    Path("base/tokenizer.json").write_text("{}")
    save_file({EMBEDDING: torch.zeros(8, 4)}, "base/model.safetensors")


def convert(tensors, **keys):
    torch.save({"model": tensors, "step": 1}, "ckpt.pt")
    keys = {"variants": "bf16", "base_model": "base", "save_as": "model", "out": "o"} | keys
    return run("convert", input="ckpt.pt", **keys)


@pytest.mark.parametrize(
    ("config", "head", "names"),
    [
        ({"tie_word_embeddings": True}, TABLE, {EMBEDDING}),
        ({"tie_word_embeddings": True}, TABLE.clone(), {EMBEDDING}),
        ({"tie_word_embeddings": False}, TABLE, {EMBEDDING, HEAD}),
        ({}, TABLE, {EMBEDDING, HEAD}),
    ],
)
def test_the_head_is_left_out_only_if_the_config_ties_it(config, head, names):
    base(**config)
    convert({EMBEDDING: TABLE, HEAD: head})
    assert contents("o").keys() == {
        f"bf16/{each}" for each in ("config.json", "tokenizer.json", "model.safetensors", "README.md")
    }
    assert load_file("o/bf16/model.safetensors").keys() == names


def test_files_get_the_same_tensors_and_the_base_models_companions():
    base(tie_word_embeddings=True)
    convert({EMBEDDING: TABLE, HEAD: TABLE}, save_as="files")
    assert contents("o").keys() == {"config.json", "tokenizer.json", "ckpt_bf16.safetensors"}
    assert load_file("o/ckpt_bf16.safetensors").keys() == {EMBEDDING}


@pytest.mark.parametrize(
    ("tensors", "keys", "said"),
    [
        ({EMBEDDING: TABLE[:, :3]}, {}, r"is \[8, 3\], not \[8, 4\]"),
        ({EMBEDDING: TABLE, "layers.1.a": TABLE}, {}, "layers.1.a would be ignored"),
        ({"other": TABLE}, {}, "strip removes it"),
        ({f"base_model.model.{EMBEDDING}": TABLE}, {}, "PEFT adapter that is not merged"),
        ({EMBEDDING: TABLE, "model.q.lora_A.default.weight": TABLE}, {}, "PEFT adapter that is not merged"),
        ({EMBEDDING: torch.empty(0)}, {}, "empty tensors in place of its weights"),
        ({EMBEDDING: TABLE}, {"base_model": "."}, "base_model: .* config.json"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tensors, keys, said):
    base(tie_word_embeddings=True)
    with pytest.raises(PrepError, match=said):
        convert(tensors, **keys)


def test_diff_and_average_take_a_tied_head_that_only_the_state_dict_has():
    base(tie_word_embeddings=True)
    torch.save(dict.fromkeys([EMBEDDING, HEAD], torch.zeros(8, 4)), "same.pt")
    torch.save({EMBEDDING: torch.zeros(8, 4), HEAD: TABLE}, "untied.pt")
    run("diff", input=["same.pt", "base"])
    run("average", input=["same.pt", "base"], out="o")
    assert load_file("o/model.safetensors").keys() == {EMBEDDING}
    with pytest.raises(PrepError, match="differ in 1 of 2"):
        run("diff", input=["untied.pt", "base"])


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_stacked_experts_become_the_tensors_that_save_pretrained_writes(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=32, num_local_experts=3, **sizes, **heads)
    (model := AutoModelForCausalLM.from_config(config).bfloat16()).save_pretrained("base")
    convert(model.state_dict())
    found, expected = load_file("o/bf16/model.safetensors"), load_file("base/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("tied", [True, False])
def test_transformers_gives_the_trained_models_logits(tied):
    import torch.distributed.checkpoint as dcp
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=32, tie_word_embeddings=tied, **sizes)
    LlamaForCausalLM(config).save_pretrained("base")
    trained, tokens = LlamaForCausalLM(config), torch.tensor([[1, 5, 9]])
    state = {"model": {f"_orig_mod.{name}": value for name, value in trained.state_dict().items()}}
    torch.save(state, "ckpt.pt")
    dcp.save(state, checkpoint_id="dcp")
    with torch.no_grad():
        for each in trained.parameters():
            each.copy_(each.bfloat16())
    for source in "ckpt.pt", "dcp":
        keys = {"strip": "_orig_mod.", "base_model": "base", "variants": "bf16", "save_as": "model"}
        run("convert", input=source, out=f"from_{source}", **keys)
        folder = f"from_{source}/bf16"
        model, info = LlamaForCausalLM.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
        assert not any(info.values()) and (HEAD in load_file(f"{folder}/model.safetensors")) != tied
        assert torch.equal(model(tokens).logits, trained(tokens).logits)
