"""The runner gives the logits of plain transformers, with one block in memory."""

import numpy as np
import pytest
import torch
import transformers

from prep.checkpoints.model import open_model
from prep.core.errors import InputError
from prep.inference.devices import torch_threads
from prep.inference.matmul import fast_matmul
from prep.inference.runner import Runner
from prep.inference.stored import StoredModel
from prep.quant.accounting import weights_of

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
WINDOW = {"head_dim": 8, "sliding_window": 4}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": WINDOW | {"final_logit_softcapping": 2.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {},
}
MORE_FAMILIES = {
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "mixtral": {"num_local_experts": 4},
    "phi3": {},
    "cohere": {},
    "gpt_neox": {},
    "bloom": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16},
    "gpt_oss": WINDOW | {"num_local_experts": 4},
    "mamba": {},
}


def saved(folder, family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    checkpoint = open_model(str(folder)).only
    return model, StoredModel.of("the model", checkpoint.read_config(), weights_of(checkpoint))


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(each, marks=pytest.mark.slow) for each in MORE_FAMILIES)]
)
def test_blocks_run_one_at_a_time_give_the_logits_of_transformers(tmp_path, family):
    model, stored = saved(tmp_path, family, **(FAMILIES | MORE_FAMILIES)[family])
    runner, ids = Runner(stored), np.random.default_rng(0).integers(1, 96, (2, 12))
    hidden, arguments = runner.embed(list(ids))
    for number in range(3):
        with runner.loaded(number):
            held = [not any(each.is_meta for each in block.parameters()) for block in runner.blocks]
            assert held == [each == number for each in range(3)]
            hidden = runner.run(number, hidden, arguments)
    with torch.no_grad():
        expected = model(torch.from_numpy(ids)).logits
    torch.testing.assert_close(runner.logits(hidden), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(runner.logits(hidden[:1, 5:9]), expected[:1, 5:9], atol=1e-4, rtol=1e-4)


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    _, stored = saved(tmp_path, "llama")
    for blocks, cause in (2, "would be ignored"), (4, "would be random"):
        with pytest.raises(InputError, match=cause):
            Runner(
                StoredModel("m", {**stored.config, "num_hidden_layers": blocks}, stored.shapes, stored.read)
            )


@pytest.mark.parametrize("groups", [2, 6])
def test_onednn_gives_the_products_and_the_attention_of_torch(groups):
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(2, 300, heads, 32).transpose(1, 2) for heads in (6, groups, groups))
    layer = torch.nn.Linear(32, 400).requires_grad_(False)

    def compute():
        options = {"attn_mask": None, "is_causal": True, "scale": 0.3, "enable_gqa": True}
        return layer(torch.nn.functional.scaled_dot_product_attention(queries, keys, values, **options))

    expected = compute()
    with torch_threads(1), fast_matmul(torch.float32, ["cpu"]):
        torch.testing.assert_close(compute(), expected, atol=1e-5, rtol=1e-4)
