"""`convert` to GGUF, read back with the gguf package. llama.cpp's own verdict is in test_convert_gguf_peers.py."""

import ast
import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from prep.core.errors import InputError, PrepError, SettingsError
from prep.ggml.architectures import ARCHITECTURES, hyperparameters
from prep.ggml.model import open_model
from prep.ggml.placement import GgufWeights, tensor_shapes
from prep.ggml.writing import encode_metadata
from tests import tokenizers_made as made
from tests.gguf_sources import (
    CHATML,
    MODELS,
    converted,
    made_by_transformers,
    plain_llama,
    save_tokenizer,
    save_weights,
)
from tests.safetensors_made import contents, interrupt, run, write

UP = "model.layers.0.mlp.up_proj.weight"
_SIZES = [
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "vocab_size",
    "num_experts",
]
_ROPE = [
    "rope_scaling",
    "rope_parameters",
    "rope_type",
    "rope_theta",
    "factor",
    "full_attention",
    "long_factor",
]
_KEYS = st.sampled_from([*_SIZES, *_ROPE, "head_dim", "layer_types", "sliding_window", "text_config"])
_VALUES = st.sampled_from(
    [None, True, 0, -1, 2, 0.5, 1e400, 2**70, "yarn", "llama3", "longrope", "linear", [], [1]]
)


def llama(**settings):
    save_tokenizer("model")
    return plain_llama(**settings)


def tensors_in(*paths):
    found = (tensor for path in paths for tensor in gguf.GGUFReader(path).tensors)
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in found}


def stats(variant="gguf_bf16", out="out"):
    return json.loads(Path(out, f"model_{variant}.prep.json").read_text())["stats"]


def edit(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def test_the_tensors_have_the_names_of_the_gguf_package_and_interleaved_heads():
    weights, names = llama(), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    found = tensors_in(converted())
    assert len(found) == len(weights)
    for name, values in weights.items():
        if "q_proj" in name or "k_proj" in name:
            values = values[[row // 16 * 16 + row % 16 // 2 + row % 2 * 8 for row in range(len(values))]]
        assert np.array_equal(found[names.get_name(name, [".weight"])], values.astype(np.float32)), name
    assert sorted(contents("out")) == ["model_gguf_bf16.Modelfile", "model_gguf_bf16.gguf"]


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_of_transformers_is_read_back_and_diff_agrees(name):
    model = made_by_transformers(name)
    path = converted()
    settings = hyperparameters(json.loads(Path("model/config.json").read_text()), "model")
    stored = GgufWeights(open_model(str(path)), settings)
    for key, values in model.state_dict().items():
        np.testing.assert_allclose(stored.read(key, tuple(values.shape)), values, rtol=0.005, atol=1e-6)
    assert stored.other_settings() == []
    run(
        "diff", input=["model", str(path)], tolerance=0.004 * (name == "gemma2")
    )  # whose queries are rescaled


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_stacked_experts_give_the_same_file_as_separate_ones(name):
    made_by_transformers(name)
    made_by_transformers(name, "stacked", stacked=True)
    assert b"experts.gate_up_proj" in Path("stacked/model.safetensors").read_bytes()
    assert converted(input="stacked", out="other").read_bytes() == converted().read_bytes()


def test_the_keys_of_transformers_4_give_the_same_file():
    made_by_transformers("gemma3")
    first = converted().read_bytes()
    old = {"rope_theta": 500, "rope_local_base_freq": 20, "rope_scaling": {"type": "linear", "factor": 8}}
    edit("model/config.json", rope_parameters=None, layer_types=None, sliding_window_pattern=2, **old)
    assert converted(out="other").read_bytes() == first


def test_gemma_3_with_an_image_encoder_gives_its_language_model():
    from safetensors.torch import load_file, save_file

    made_by_transformers("gemma3")
    first, config = converted().read_bytes(), json.loads(Path("model/config.json").read_text())
    weights = {f"language_model.{name}": each for name, each in load_file("model/model.safetensors").items()}
    weights["vision_tower.vision_model.head.weight"] = weights["language_model.model.norm.weight"].clone()
    save_file(weights, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    assert converted(out="other").read_bytes() == first
    assert stats(out="other")["left_out"] == ["vision_tower.*"]


def test_diff_names_the_tensor_that_differs_and_measures_a_quantised_file(capsys):
    weights = llama()
    path, quantised = str(converted()), str(converted("gguf_q8_0"))
    run("diff", input=[quantised, "model"], tolerance=0.01)
    with pytest.raises(PrepError, match="differ in 16 of 21"):
        run("diff", input=["model", quantised], tolerance=0.001)
    save_weights("model", weights | {UP: -weights[UP]})
    edit("model/config.json", rope_theta=5.0)
    capsys.readouterr()
    with pytest.raises(PrepError, match="differ in 1 of 21"):
        run("diff", input=["model", path])
    assert "blk.0.ffn_up.weight" in (shown := capsys.readouterr().out) and "rope.freq_base" in shown


def test_an_adapter_is_merged_and_a_quantised_source_is_decoded():
    weights, rng = llama(), np.random.default_rng(1)
    a, b = (rng.standard_normal(shape, np.float32) / 9 for shape in ((2, 64), (128, 2)))
    factors = {f"base_model.model.{UP[:-7]}.lora_{n}.weight": x for n, x in (("A", a), ("B", b))}
    write("lora/adapter_model.safetensors", {n: ("F32", [*x.shape], x.tobytes()) for n, x in factors.items()})
    Path("lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    run("convert", input="model", variants=["w8a8"], out="served")
    found = tensors_in(converted("gguf_q8_0", input="served/w8a8", lora=["lora"]))["blk.0.ffn_up.weight"]
    np.testing.assert_allclose(found, weights[UP].astype(np.float32) + 2 * b @ a, atol=0.003)
    assert stats("gguf_q8_0")["dequantised"] == 14 and stats("gguf_q8_0")["adapters"]


def test_variants_made_together_equal_those_made_alone_and_a_rerun_reads_no_tokenizer(monkeypatch):
    llama(width=256, blocks=1)
    variants = ["bf16", "gguf_q4_k_m", "int8", "gguf_q6_k"]
    run("convert", input="model", variants=variants, out="all", workers=3)
    for each in variants:
        run("convert", input="model", variants=[each], out="each", workers=1)
    assert contents("all") == contents("each")
    run("verify", input="all")
    monkeypatch.setattr("prep.quant.gguf.vocabulary.read_vocabulary", None)
    run("convert", input="model", variants=variants, out="all")


def test_a_split_set_holds_the_same_tensors_and_a_lost_part_is_made_again():
    llama()
    whole, first = tensors_in(converted("gguf_q4_0", "whole")), converted("gguf_q4_0", shard_size="100kB")
    parts, before = sorted(Path("out").glob("*.gguf")), contents("out")
    assert len(parts) > 2 and first.name == f"model_gguf_q4_0-00001-of-{len(parts):05d}.gguf"
    np.testing.assert_equal(tensors_in(*parts), whole)
    parts[1].unlink()
    converted("gguf_q4_0", shard_size="100kB")
    assert contents("out") == before and stats("gguf_q4_0") == stats("gguf_q4_0", "whole")


@pytest.mark.parametrize("keys", [{}, {"shard_size": "2MB"}])
def test_an_interrupted_job_resumes_inside_a_tensor(monkeypatch, keys):
    llama(width=256, blocks=1, tokens=12_000)
    keys = keys | {"input": "model", "variants": ["gguf_q4_k_m", "gguf_bf16"], "workers": 1}
    run("convert", out="whole", **keys)
    later = interrupt(monkeypatch, 25)
    with pytest.raises(KeyboardInterrupt):
        run("convert", out="out", **keys)
    run("convert", out="out", **keys)
    assert contents("out") == contents("whole") and stats("gguf_q4_k_m") == stats("gguf_q4_k_m", "whole")
    assert sum(later) < 12_000 * 256 * 2


def test_nan_is_refused_and_exclude_keeps_a_weight_as_it_is():
    weights = llama()
    weights[UP][5, 5] = np.nan
    save_weights("model", weights)
    with pytest.raises(InputError, match=f"{UP} holds NaN"):
        converted("gguf_q4_0")
    found = tensors_in(converted("gguf_q4_0", exclude=[UP]))
    np.testing.assert_array_equal(found["blk.0.ffn_up.weight"], weights[UP].astype(np.float32))


def test_it_imports_neither_torch_nor_transformers():
    made_by_transformers("qwen2_moe")
    script = (
        "import prep, sys; prep.run('convert', input='model', variants=['gguf_bf16'], out='out', tracking='none');"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt_neox"}, "architecture gpt_neox"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_type=mrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast=8"),
        ({"rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 1e6}}, "Move the keys"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps=small"),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob=False"),
        ({"model_type": "gemma2"}, "tie_word_embeddings=False"),
        ({"attention_bias": True}, r"lacks the weights for blk.0.attn_q.bias"),
        ({"num_hidden_layers": 1}, r"no place for model.layers.1"),
        ({"num_key_value_heads": 4}, r"no place for model.layers.0.self_attn.k_proj.weight \[32, 64\]"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(settings, message):
    llama()
    edit("model/config.json", **settings)
    with pytest.raises(InputError, match=message):
        converted(check_fit=False)
    assert not list(Path().glob("out/*.gguf"))


def test_a_sliding_window_that_llama_cpp_lacks_ends_the_context():
    llama(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=100)
    assert open_model(str(converted())).metadata["llama.context_length"] == 100
    assert "sliding window" in stats()["input_warnings"][0]


def _without_bytes():
    (tokenizer := made.byte_level()).pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def _with_a_word_that_no_merge_makes():
    saved = json.loads(made.byte_level(made.QWEN2, ignore_merges=True).to_str())
    del saved["model"]["merges"][-1]
    return type(made.byte_level()).from_str(json.dumps(saved))


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (lambda: made.byte_level(r"\w+"), r"cuts text by \\w\+"),
        (lambda: made.byte_level(prefix=True), "add_prefix_space"),
        (lambda: made.byte_level(normalizer=normalizers.Lowercase()), "normalizer Lowercase"),
        (lambda: made.byte_level(added=[f"<{n}>" for n in range(20)]), "beyond the model's 3,008 rows"),
        (_without_bytes, "byte fallback"),
        (_with_a_word_that_no_merge_makes, "ignore_merges=true"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_in_a_dry_run(tokenizer, message):
    plain_llama()
    save_tokenizer("model", tokenizer())
    with pytest.raises(InputError, match=message):
        converted(dry_run=True)


def test_a_missing_or_cut_off_tokenizer_is_refused():
    plain_llama()
    with pytest.raises(InputError, match="tokenizer=FOLDER"):
        converted()
    save_tokenizer("other")
    converted(tokenizer="other")
    Path("model/tokenizer.json").write_bytes(Path("other/tokenizer.json").read_bytes()[:999])
    with pytest.raises(InputError, match="is no tokenizer"):
        converted(out="again")


def test_a_token_that_only_the_tokenizers_settings_list_is_carried():
    plain_llama()
    save_tokenizer(
        "model", added_tokens_decoder={"3003": {"content": "<new>", "special": True}}, eos_token="<new>"
    )
    fields = gguf.GGUFReader(converted()).fields
    assert (
        fields["tokenizer.ggml.tokens"].contents(fields["tokenizer.ggml.eos_token_id"].contents()) == "<new>"
    )


def test_a_token_that_only_added_tokens_json_lists_is_carried():
    llama()
    Path("model/added_tokens.json").write_text('{"<new>": 3003}')
    assert gguf.GGUFReader(converted()).fields["tokenizer.ggml.tokens"].contents(3003) == "<new>"


def test_the_file_has_the_licence_and_base_model_of_the_card_whose_text_may_change():
    llama()
    card = "---\nlicense: mit\nlicense_link: /home/me/LICENSE\nbase_model: [org/small, /home/me/m]\n---\n"
    Path("model/README.md").write_text(card)
    fields = gguf.GGUFReader(path := converted()).fields
    assert {
        key: each.contents() for key, each in fields.items() if "license" in key or "base_model" in key
    } == {
        "general.license": "mit",
        "general.base_model.count": 1,
        "general.base_model.0.name": "small",
        "general.base_model.0.organization": "org",
        "general.base_model.0.repo_url": "https://huggingface.co/org/small",
    }
    written = path.stat().st_mtime_ns
    Path("model/README.md").write_text(card + "More words.")
    assert converted().stat().st_mtime_ns == written
    run("verify", input="out")
    Path("model/README.md").write_text(card.replace("mit", "gemma"))
    with pytest.raises(PrepError, match=r"README\.md"):
        converted()


def test_other_rope_factors_than_the_configs_are_noticed_and_longrope_is_explained():
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    llama(rope_scaling=scaling)
    config = json.loads(Path("model/config.json").read_text())
    other = hyperparameters(config | {"rope_scaling": scaling | {"factor": 32}}, "model")
    assert GgufWeights(open_model(str(converted())), other).other_settings() == [
        "rope_freqs.weight has other values"
    ]
    scaling = {"type": "longrope", "long_factor": [2] * 8, "short_factor": [1] * 8}
    config |= {"rope_scaling": scaling, "original_max_position_embeddings": 64}
    assert "-c 64" in hyperparameters(config, "model").warnings[0]


@given(
    st.sampled_from(list(ARCHITECTURES)),
    st.dictionaries(_KEYS, _VALUES | st.dictionaries(_KEYS, _VALUES), max_size=3),
)
def test_any_config_is_translated_or_refused(kind, changes):
    config = dict.fromkeys(_SIZES, 8) | {"model_type": kind, "num_attention_heads": 2} | changes
    with contextlib.suppress(InputError):
        model = hyperparameters(config, "it")
        assert encode_metadata(model.metadata) and all(
            min(shape) > 0 for shape in tensor_shapes(model).values()
        )


def test_a_template_saved_on_windows_gives_the_same_files():
    llama()
    converted()
    Path("model/chat_template.jinja").write_text(CHATML, "utf-8-sig", newline="\r\n")
    converted(out="windows")
    assert contents("windows") == contents("out")


def test_the_modelfile_has_the_stops_and_the_sampling():
    llama()
    Path("model/generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": null}')
    converted()
    lines = Path("out/model_gguf_bf16.Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./model_gguf_bf16.gguf" and lines[1].startswith("TEMPLATE")
    parameters = ['stop "<|endoftext|>"', 'stop "<|im_end|>"', "temperature 0.6", "top_k 20"]
    assert lines[-4:] == [f"PARAMETER {each}" for each in parameters]


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("{{ m.role }}", "{{ loop.index }}"),
        CHATML.replace("messages", "messages[-1:]"),
        "{{ strftime_now('%Y') }}" + CHATML,
        "{{ raise_exception('no') }}",
    ],
)
def test_a_template_that_go_cannot_repeat_is_left_to_the_file(template):
    plain_llama()
    save_tokenizer("model", chat_template=template)
    converted()
    assert "TEMPLATE" not in Path("out/model_gguf_bf16.Modelfile").read_text()
    assert "no TEMPLATE" in stats()["input_warnings"][0]


def test_the_modelfile_keeps_a_name_and_a_templates_words_as_text():
    words = 'a\u00a0\u3000\U000e0001é"""\\\n}}FROM x'
    plain_llama()
    save_tokenizer("model", chat_template="{% raw %}" + words + "{% endraw %}" + CHATML)
    path = converted(name="m[1]*")
    source, template, *_ = lines = path.with_suffix(".Modelfile").read_text().split("\n")
    assert list(Path("out").glob(source.removeprefix("FROM ./"))) == [path]
    assert all(map(str.isprintable, lines)) and "".join(lines).count('"""') == 2
    # Python reads these escapes as Go does.
    assert ast.literal_eval(re.search(r'else }}{{ (".*") }}', template)[1]) == words + "<|im_start|>user\n"
    with pytest.raises(PrepError, match="name"):
        converted(name="m\nADAPTER x")


@pytest.mark.parametrize("keys", [{"include": ["mlp"]}, {"max_error": 0.01}])
def test_a_limit_that_no_variant_would_obey_is_refused(keys):
    plain_llama()
    with pytest.raises(SettingsError, match=f"{next(iter(keys))} does not apply to GGUF"):
        converted("gguf_q4_0", **keys)
