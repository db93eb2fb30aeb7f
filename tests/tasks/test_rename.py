"""`rename` and `chat_template`. The peers' tests compare logits with the trainers' own models."""

import importlib
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import prep
from tests import models_made
from tests.models_made import IDS
from tests.safetensors_made import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SIZES = {"n_layer": 2, "n_head": 2, "n_embd": 8, "block_size": 6, "vocab_size": 12, "dropout": 0.0}
PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 12, "multiple_of": 8}


def convert(input, rename, **keys):
    run(
        "convert", input=input, rename=rename, **{"variants": "bf16", "save_as": "model", "out": "out"} | keys
    )


@torch.no_grad()
def assert_logits(expected, ids=IDS, tolerance=2e-5):
    found, info = transformers.AutoModelForCausalLM.from_pretrained(
        "out/bf16", dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    assert (found(ids).logits - expected).norm() / expected.norm() < tolerance


def noise(*shape):
    """Values that bf16 holds exactly, and large enough for attention to matter."""
    return (0.4 * torch.randn(shape)).bfloat16().float()


def nanogpt_state(bias):
    torch.manual_seed(0)
    block = {"ln_1": [8], "ln_2": [8], "attn.c_attn": [24, 8], "attn.c_proj": [8, 8]}
    block |= {"mlp.c_fc": [32, 8], "mlp.c_proj": [8, 32]}
    shapes = {f"h.{n}.{name}": shape for n in range(2) for name, shape in block.items()} | {"ln_f": [8]}
    state = {
        f"{name}.weight": noise(*shape) for name, shape in (shapes | {"wte": [12, 8], "wpe": [6, 8]}).items()
    }
    return state | {f"{name}.bias": noise(shape[0]) for name, shape in shapes.items() if bias}


def nanogpt_logits(state):
    def apply(function, name, *arguments):
        return function(*arguments, state[f"{name}.weight"], state.get(f"{name}.bias"))

    x = state["wte.weight"][IDS] + state["wpe.weight"][: IDS.shape[1]]
    for h in "h.0", "h.1":
        fused = apply(F.linear, f"{h}.attn.c_attn", apply(F.layer_norm, f"{h}.ln_1", x, [8]))
        heads = (each.unflatten(-1, (2, 4)).transpose(1, 2) for each in fused.chunk(3, -1))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + apply(F.linear, f"{h}.attn.c_proj", mixed)
        inner = apply(F.linear, f"{h}.mlp.c_fc", apply(F.layer_norm, f"{h}.ln_2", x, [8]))
        x = x + apply(F.linear, f"{h}.mlp.c_proj", F.gelu(inner))
    return apply(F.layer_norm, "ln_f", x, [8]) @ state["wte.weight"].T


def save_nanogpt(bias=False, more=(), **arguments):
    state = nanogpt_state(bias)
    saved = {f"_orig_mod.transformer.{name}": each for name, each in (state | dict(more)).items()}
    saved["_orig_mod.lm_head.weight"] = state["wte.weight"]
    torch.save({"model": saved, "model_args": SIZES | {"bias": bias} | arguments, "iter_num": 5}, "ckpt.pt")
    return state


@pytest.mark.parametrize(("bias", "base"), [(False, None), (True, None), (False, "base")])
def test_nanogpt_gives_its_logits_with_the_config_that_it_holds(bias, base):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=8, n_head=4)).save_pretrained(
        "base"
    )
    state = save_nanogpt(bias, {"h.0.attn.bias": torch.ones(1, 1, 6, 6)})
    models_made.tokenizer("words")
    convert("ckpt.pt", "nanogpt", base_model=base, tokenizer="words")
    assert_logits(nanogpt_logits(state))
    assert transformers.AutoConfig.from_pretrained("out/bf16").eos_token_id == 1
    before = Path("out/bf16.prep.json").read_bytes()
    convert("ckpt.pt", "nanogpt", base_model=base, tokenizer="words")
    assert Path("out/bf16.prep.json").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "keys", "said"),
    [
        ({"more": {"h.0.attn.lamb": torch.ones(1)}}, {}, "h.0.attn.lamb, which rename=nanogpt does not know"),
        ({"rotary": True}, {}, "has rotary, which prep cannot translate"),
        ({"n_layer": 3}, {}, "would not load"),
        ({}, {"tokenizer": "words"}, "tokenizer has 30 tokens"),
        ({}, {"rename": "torchtitan"}, "holds no config"),
        ({}, {"rename": "meta"}, "params.json does not give dim"),
        ({}, {"rename": "nano_gpt"}, "Did you mean nanogpt"),
    ],
)
def test_what_is_not_understood_is_refused(changes, keys, said):
    save_nanogpt(**changes)
    models_made.tokenizer("words", added=[f"<{n}>" for n in range(20)])
    with pytest.raises(prep.PrepError, match=said):
        convert("ckpt.pt", **{"rename": "nanogpt"} | keys)


def interleaved(weight, heads):
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def llama_as_meta():
    """Return a model of transformers, and its weights as Meta names and orders them."""
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    model = randomised(models_made.model(**sizes))
    model.save_pretrained("base")
    names = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
    names |= {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    state = {}
    for name, weight in model.state_dict().items():
        for new, old in (names | {f"{each}_proj": f"w{each}" for each in "qkvo"}).items():
            name = name.replace(new, old)
        heads = {"wq": 4, "wk": 2}.get(name.split(".")[-2])
        state[name] = interleaved(weight, heads) if heads else weight
    return model, state


def randomised(model):
    torch.manual_seed(0)
    for each in model.parameters():
        each.data = noise(*each.shape)
    return model.eval()


def save_meta(state, **params):
    Path("meta").mkdir(exist_ok=True)
    torch.save(state, "meta/consolidated.00.pth")
    Path("meta/params.json").write_text(json.dumps(PARAMS | params))
    Path("meta/tokenizer.model").write_text("IQ== 0\n")


def test_metas_folder_needs_no_base_model_and_one_that_differs_is_refused(capsys):
    model, state = llama_as_meta()
    save_meta(state | {"rope.freqs": torch.ones(4)})
    convert("meta", "meta")
    assert_logits(model(IDS).logits)
    assert "no tokenizer" in capsys.readouterr().err and not Path("out/bf16/tokenizer.model").exists()
    save_meta(state, rope_theta=500000.0)
    with pytest.raises(prep.PrepError, match=r"rope_theta is 10000.0, not 500000.0"):
        convert("meta", "meta", base_model="base", out="other")
    save_meta(state, use_scaled_rope=True)
    with pytest.raises(prep.PrepError, match="use_scaled_rope is False, not True"):
        convert("meta", "meta", base_model="base", out="other")


@pytest.mark.parametrize("fused", [False, True])
def test_torchtitans_checkpoint_with_separate_or_fused_layers(fused):
    model, state = llama_as_meta()
    for block in ("layers.0", "layers.1") if fused else ():
        parts = [state.pop(f"{block}.attention.w{each}.weight").unflatten(0, (2, -1)) for each in "qkv"]
        state[f"{block}.attention.qkv_linear.wqkv.weight"] = torch.cat(parts, 1).flatten(0, 1)
        state[f"{block}.feed_forward.w13.weight"] = torch.stack(
            [state.pop(f"{block}.feed_forward.w{n}.weight") for n in (1, 3)]
        )
    training = {"optimizer": {"state.norm.weight.exp_avg": torch.ones(32)}, "train_state": {"step": 3}}
    dcp.save(state | training, checkpoint_id="step-3", no_dist=True)
    convert("step-3", "torchtitan", base_model="base")
    assert_logits(model(IDS).logits)


RULES = """
blocks.#.qkv: {to: [layers.#.q, layers.#.k, layers.#.v], permute: true}
blocks.#.experts: {to: "layers.#.experts.#.weight", transpose: true}
emb: embed
step: null
"""


def test_a_file_of_rules_divides_permutes_transposes_and_drops():
    models_made.model(folder="own")
    q, k, v, experts = noise(16, 3), noise(8, 3), noise(8, 3), noise(2, 3, 5)
    state = {
        "blocks.7.qkv.weight": torch.cat([interleaved(q, 2), interleaved(k, 1), v]),
        "blocks.7.experts": experts,
    }
    state |= {"emb.weight": v + 1, "ember": k + 1, "step": torch.ones(1)}
    save_file(state, "own/own.safetensors")
    Path("rules.yaml").write_text(RULES)
    convert("own/own.safetensors", "rules.yaml", save_as="files")
    expected = {f"layers.7.{name}.weight": each for name, each in zip("qkv", (q, k, v), strict=True)}
    expected |= {f"layers.7.experts.{n}.weight": experts[n].T for n in range(2)}
    expected |= {"embed.weight": v + 1, "ember": k + 1}
    found = load_file("out/own_bf16.safetensors")
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=2**-8, atol=0)
    Path("rules.yaml").write_text(RULES.replace("embed", "tokens"))
    with pytest.raises(prep.PrepError, match=r"rules.yaml changed"):
        convert("own/own.safetensors", "rules.yaml", save_as="files")


def test_a_stack_is_transposed_fused_values_are_not_permuted_and_partial_rope_is_refused():
    models_made.model(folder="own")
    k, v, stack = noise(8, 3), noise(8, 3), noise(2, 3, 3)
    save_file({"kv": torch.cat([interleaved(k, 1), v]), "stack": stack}, "own/own.safetensors")
    Path("rules.yaml").write_text(
        "kv: {to: [k_proj, v_proj], permute: true}\nstack: {to: up, transpose: true}"
    )
    convert("own/own.safetensors", "rules.yaml", save_as="files")
    found, expected = load_file("out/own_bf16.safetensors"), {"k_proj": k, "v_proj": v, "up": stack.mT}
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=2**-8, atol=0)
    config = json.loads(Path("own/config.json").read_text())
    config["rope_parameters"]["partial_rotary_factor"] = 0.5
    Path("own/config.json").write_text(json.dumps(config))
    with pytest.raises(prep.PrepError, match=r"partial_rotary_factor=0\.5"):
        convert("own/own.safetensors", "rules.yaml", save_as="files", out="other")


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ("c: d", "c names no tensor"),
        ("a: b", "two tensors the name b"),
        ("a: {transpose: true}", "give its new name"),
        ("a: {to: c, transposed: true}", "Unknown key transposed"),
        ("a: [c, d]", "not divisible"),
        ("a: {to: c, permute: true}", "needs the number of attention heads"),
        ("a.#: c", "as many #"),
        ("[a]", "must map old names"),
    ],
)
def test_rules_that_cannot_work_are_refused(rules, said):
    save_file({"a": torch.ones(3, 2), "b": torch.ones(2)}, "own.safetensors")
    Path("rules.yaml").write_text(rules)
    with pytest.raises(prep.PrepError, match=said):
        convert("own.safetensors", "rules.yaml", save_as="files")


TEMPLATE = "{% for m in messages %}{{ m.content }} <end>\n{% endfor %}"


def test_a_chat_template_replaces_the_models_own_and_its_end_of_turn_stops_generation():
    models_made.model(folder="base")
    models_made.tokenizer("base", added=["<end>"])
    models_made.edit("base/tokenizer_config.json", chat_template="old {{ messages }}")
    Path("chat.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    convert("base", None, chat_template="chat.jinja")
    chat = [{"role": "user", "content": "w2"}]
    found = transformers.AutoTokenizer.from_pretrained("out/bf16").apply_chat_template(chat, tokenize=False)
    assert found == "w2 <end>\n" and "old" not in Path("out/bf16/tokenizer_config.json").read_text()
    assert 10 in transformers.GenerationConfig.from_pretrained("out/bf16").eos_token_id
    for text in "{% for m in messages %}", "hello", json.dumps({"chat_template": TEMPLATE}):
        Path("chat.jinja").write_text(text)
        with pytest.raises(prep.PrepError, match=r"chat.jinja is no"):
            convert("base", None, chat_template="chat.jinja", out="other")


def test_one_model_folder_among_the_variants_makes_all_of_them_folders():
    models_made.model(folder="base")
    run("convert", input="base", variants=["bf16", "fp8_dynamic"], out="out")
    assert Path("out/bf16/model.safetensors").exists() and not list(Path("out").glob("*.safetensors"))
    run("convert", input="base", variants="bf16", save_as="model", out="out")  # the same request


@pytest.mark.peer
@pytest.mark.parametrize("scaled", [False, True])
def test_the_logits_are_those_of_metas_model(scaled):
    theirs = importlib.import_module("llama_models.llama3.model")
    params = PARAMS | {"rope_theta": 500000.0, "use_scaled_rope": scaled, "ffn_dim_multiplier": 1.3}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        theirs.fs_init.initialize_model_parallel(1)
        model = randomised(theirs.Transformer(theirs.ModelArgs(**params, max_batch_size=1)))
        expected = model(ids := IDS.repeat(1, 50), 0)
    finally:
        theirs.fs_init.destroy_model_parallel()
        torch.distributed.destroy_process_group()
    save_meta(model.state_dict(), **params)
    convert("meta", "meta")
    assert_logits(expected, ids)


class CausalAttention(torch.nn.Module):
    """Stands for torchtitan's attention kernels, which need a GPU."""

    def forward(self, q, k, v, **options):
        heads = (each.transpose(0, 1) for each in (q, k, v))
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "flavor"), [("llama3", "debugmodel"), ("qwen3", "debugmodel"), ("qwen3", "debugmodel_moe")]
)
def test_the_logits_are_those_of_torchtitans_model(family, flavor):
    flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
    config = flavors.build_model_config(flavor, parallelism=flavors.ParallelismConfig(), seq_len=64)
    config.layers = config.layers[:2]
    model, attention = config.build(), config.layers[0].attention
    model.init_states()
    for each in model.parameters():
        each.data = (each.data + 0.05 * torch.randn_like(each)).bfloat16().float()
    for layer in model.layers.values():
        layer.attention.inner_attention = CausalAttention()
    dcp.save(model.state_dict(), checkpoint_id="step-1", no_dist=True)
    sizes = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "num_hidden_layers": 2,
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": attention.n_kv_heads,
        "head_dim": attention.qkv_linear.head_dim,
        "rms_norm_eps": config.norm.eps,
        "tie_word_embeddings": config.enable_weight_tying,
        "max_position_embeddings": 131072,
    }
    rope = {"rope_type": "default", "rope_theta": float(attention.rope.theta)}
    if family == "llama3":
        rope |= {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope["original_max_position_embeddings"] = 8192
    kind, block = "llama" if family == "llama3" else family, model.layers["0"].feed_forward
    if flavor.endswith("moe"):
        kind, (experts, _, inner) = "qwen3_moe", block.routed_experts.w2.weight.shape
        sizes |= {"num_experts": experts, "moe_intermediate_size": inner, "norm_topk_prob": True}
        sizes["num_experts_per_tok"] = block.router.top_k
    else:
        sizes["intermediate_size"] = block.w2.in_features
    transformers.AutoConfig.for_model(kind, **sizes, rope_parameters=rope).save_pretrained("base")
    convert("step-1", "torchtitan", base_model="base")
    ids = IDS.repeat(1, 10)
    expected = model(ids[0], torch.arange(40), aux_loss_denominators=torch.ones(1)).detach()[None]
    assert_logits(expected, ids, 0.02 if flavor.endswith("moe") else 2e-5)  # its experts compute in bf16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_with_a_byte_order_mark_load_in_transformers(encoding):
    from transformers import AutoTokenizer, GenerationConfig

    models_made.model(folder="base")
    models_made.tokenizer("base")
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    for path in [*Path("base").glob("*.json"), Path("base/chat_template.jinja")]:
        path.write_text(path.read_text(), encoding)
    run("convert", input="base", variants="bf16", save_as="model", out="a")
    run(
        "convert",
        input="a/bf16",
        variants="bf16",
        save_as="model",
        chat_template="base/chat_template.jinja",
        out="b",
    )
    for folder in "a/bf16", "b/bf16":
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
        assert GenerationConfig.from_pretrained(folder)
