"""A model folder loads as the model that was trained, with transformers as the judge, or the job fails."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prep import PrepError
from prep.checkpoints import skeletons
from prep.checkpoints.architectures import DECODERS, MIXTURES, decoder_shapes, is_whole_mixture
from tests.models_made import SIZES, assert_loads_as, edit, model, tokenizer
from tests.safetensors_made import run

LLAMA, GPT2, BERT = "LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"


def convert(source, **keys):
    """Write a model folder without the cast, so that logits can be compared closely."""
    run(
        "convert", input=source, **{"variants": "bf16", "save_as": "model", "exclude": "*", "out": "o"} | keys
    )
    return "o/bf16"


def export(state, **keys):
    torch.save({"state_dict": state, "epoch": 3}, "last.ckpt")
    return convert("last.ckpt", base_model="base", **keys)


def under(prefix, trained):
    return {prefix + name: value for name, value in trained.state_dict().items()}


def resave(change):
    save_file(change(load_file("base/model.safetensors")), "base/model.safetensors")


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setattr(skeletons, "_LIBRARIES", ("not_installed",))


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("more", [{}, {"attention_bias": True, "mlp_bias": True}])
def test_the_shapes_known_without_transformers_are_its_own(kind, more):
    settings = SIZES | {"vocab_size": 12, "num_key_value_heads": 1, "head_dim": 4, "pad_token_id": 0} | more
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    shapes, tied = decoder_shapes(settings | {"model_type": kind, "architectures": [type(built).__name__]})
    assert shapes == {name: each.shape for name, each in built.state_dict().items()}
    assert tied == config.tie_word_embeddings


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.parametrize("more", [{}, {"attention_bias": True, "tie_word_embeddings": True, "head_dim": 4}])
def test_only_a_whole_mixture_is_passed_without_transformers(kind, more):
    model(f"{MIXTURES[kind][0]}ForCausalLM", "base", num_local_experts=8, moe_intermediate_size=6, **more)
    config = json.loads(Path("base/config.json").read_text())
    shapes = {name: tuple(each.shape) for name, each in load_file("base/model.safetensors").items()}
    assert is_whole_mixture(config, shapes)
    assert not any(
        is_whole_mixture(config, {n: s for n, s in shapes.items() if n != gone}) for gone in shapes
    )
    for change in {"num_experts": 9}, {"mlp_only_layers": [0]}, {"vocab_size": 13}, {"architectures": ["X"]}:
        assert not is_whole_mixture(config | change, shapes)


def test_transformers_is_asked_again_only_if_there_is_work(monkeypatch):
    model(GPT2, folder="base")
    keys = {"input": "base", "save_as": "model", "out": "o"}
    run("convert", variants="bf16", **keys)
    asked, built = [], skeletons._built
    monkeypatch.setattr(skeletons, "_built", lambda text: asked.append(text) or built(text))
    run("convert", variants="bf16", **keys)
    assert not asked
    tensors = load_file("base/model.safetensors")
    del tensors["transformer.ln_f.bias"]
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    with pytest.raises(PrepError, match=r"lacks transformer\.ln_f\.bias"):
        run("convert", variants="bf16", **keys)


def test_a_sound_llama_is_checked_without_importing_torch():
    model(folder="base")
    code = (
        "import prep, sys; prep.run('convert', input='base', variants='fp8_dynamic', out='o', tracking='none');"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize("name", [LLAMA, GPT2, BERT])
@pytest.mark.parametrize("prefix", ["net.", "model.", "module._orig_mod.student.lm."])
def test_a_wrappers_prefix_is_removed(name, prefix, request):
    model(name, "base")
    if name != BERT:  # whose state dict has tied weights that only transformers knows
        request.getfixturevalue("without_transformers")
    trained = model(name, seed=1)
    assert_loads_as(export(under(prefix, trained)), trained)


def test_of_two_models_under_prefixes_the_user_chooses():
    model(folder="base")
    state = under("student.", trained := model(seed=1)) | under("teacher.", model(seed=2))
    with pytest.raises(PrepError, match=r"several models .*strip=student\."):
        export(state)
    with pytest.raises(PrepError, match=r"head\.weight would be ignored.*strip=student\. leaves out"):
        export(under("student.", trained) | {"head.weight": torch.ones(2)})
    assert_loads_as(export(state, strip="student."), trained)


@pytest.mark.parametrize(
    ("name", "settings", "trained"),
    [
        (LLAMA, {}, "1.mlp"),
        (LLAMA, {"tie_word_embeddings": True}, "embed"),
        (GPT2, {}, "ln_"),
        (BERT, {}, "word_"),
    ],
)
def test_frozen_weights_come_from_the_base_model_and_are_an_input(name, settings, trained, capsys):
    tuned = model(name, "base", **settings)
    save_file({key: each.clone() for key, each in tuned.state_dict().items()}, "base/model.safetensors")
    state = {
        key: each.data.add_(torch.randn_like(each))
        for key, each in tuned.named_parameters()
        if trained in key
    }
    assert_loads_as(export(state), tuned)
    assert "frozen weights from base_model" in capsys.readouterr().out
    resave(lambda tensors: {key: each + 1 for key, each in tensors.items()})
    with pytest.raises(PrepError, match=r"base/model\.safetensors changed"):
        convert("last.ckpt", base_model="base")


@pytest.mark.parametrize(
    ("base", "name", "settings"),
    [
        (LLAMA, LLAMA, {"vocab_size": 15}),
        (GPT2, GPT2, {"vocab_size": 15, "tie_word_embeddings": False}),
        (BERT, BERT, {"vocab_size": 15, "tie_word_embeddings": False}),
        (LLAMA, "LlamaForSequenceClassification", {"num_labels": 1}),
        (GPT2, "GPT2ForSequenceClassification", {"num_labels": 3}),
        (BERT, "BertForTokenClassification", {"num_labels": 3}),
    ],
)
def test_the_config_gets_the_true_vocabulary_head_and_class(base, name, settings):
    model(base, "base")
    trained = model(name, seed=1, **settings)
    found = assert_loads_as(export(trained.state_dict()), trained)
    assert {key: getattr(found.config, key) for key in settings} == settings


@pytest.mark.parametrize("name", [LLAMA, GPT2])
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"num_hidden_layers": 1}, "may have fewer"),
        ({"num_hidden_layers": 3}, r"\.2\..* would be ignored"),
        ({"hidden_size": 8}, r"is \[.*\], not"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(name, settings, said):
    model(name, "base")
    with pytest.raises(PrepError, match=f"{said}.*\n.*check_fit=false"):
        export(model(name, **settings).state_dict())
    assert not Path("o/bf16").exists()


@pytest.mark.parametrize(("name", "tasks"), [(LLAMA, ("convert", "shard", "merge")), (GPT2, ("convert",))])
def test_a_folder_that_lacks_a_weight_is_refused(name, tasks):
    model(name, "base")
    resave(
        lambda tensors: {
            key: each for key, each in tensors.items() if not key.endswith(("l.norm.weight", "f.bias"))
        }
    )
    for task in tasks:
        with pytest.raises(PrepError, match="would be random"):
            convert("base") if task == "convert" else run(task, input="base", out="o")
    assert convert("base", check_fit=False) and run("shard", input="base", name="weights", out="shards")


def test_a_folder_is_repaired_and_keeps_the_parts_that_its_class_does_without():
    trained = model(folder="base")
    resave(lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 16)})
    edit("base/config.json", vocab_size=10, tie_word_embeddings=True, architectures=[f"FSDP{LLAMA}"])
    assert "v_head.summary.weight" in load_file(f"{convert('base')}/model.safetensors")
    config = json.loads(Path("o/bf16/config.json").read_text())
    assert config == json.loads(trained.config.to_json_string()) | {"dtype": "bfloat16"}
    with pytest.raises(PrepError, match="Choose another out"):
        run("shard", input="base", out="base")


def test_without_transformers_what_cannot_be_checked_is_refused(without_transformers):
    trained = model(GPT2, "base")
    assert_loads_as(convert("base"), trained)
    torch.save(under("net.", trained), "base/last.ckpt")
    with pytest.raises(PrepError, match=r"cannot be checked.*torch extra"):
        convert("base/last.ckpt", out="other")
    with pytest.raises(PrepError, match=r"score\.weight would be ignored.*torch extra"):
        export(model("GPT2ForSequenceClassification").state_dict(), out="other")
    edit("base/config.json", n_layer=3)
    with pytest.raises(PrepError, match="2 of 3 layers"):
        convert("base", out="other")


def test_merge_keeps_the_config_true():
    model(folder="base")
    for item in {"exclude": "lm_head"}, {"prefix": "text."}:
        with pytest.raises(PrepError, match="name=weights"):
            run("merge", input=[{"path": "base"} | item], out="o")
    run("merge", input=[{"path": "base", "cast": "bf16"}], out="o")
    assert transformers.AutoModelForCausalLM.from_pretrained("o").dtype == torch.bfloat16


def test_the_summary_says_that_vllm_does_not_read_an_untied_gemma(capsys):
    model("Gemma2ForCausalLM", "base")
    trained = model("Gemma2ForCausalLM", tie_word_embeddings=False)
    assert_loads_as(export(trained.state_dict()), trained)
    said = capsys.readouterr()
    assert "transformers, not vLLM" in said.out and "vLLM does not read this folder" in said.err


@pytest.mark.parametrize("name", [LLAMA, BERT])
@pytest.mark.parametrize("order", [["a", "b"], ["b", "a"]])
def test_a_tied_and_an_untied_model_have_an_untied_mean(name, order):
    a, b = (model(name, folder, seed, tie_word_embeddings=not seed) for seed, folder in enumerate("ab"))
    run("average", input=order, out="o")
    b.load_state_dict({key: (each + b.state_dict()[key]) / 2 for key, each in a.state_dict().items()})
    assert not assert_loads_as("o", b).config.tie_word_embeddings


def test_an_average_needs_the_same_token_ids_and_labels():
    for folder, added in ("a", ["<y>", "<n>"]), ("b", ["<n>", "<y>"]), ("c", ["<y>", "<n>"]):
        model(folder=folder), tokenizer(folder, added, model_max_length=ord(folder))
    for other in "b", "b/model.safetensors":
        with pytest.raises(PrepError, match="<y> is 10 in the first and 11 in the second"):
            run("average", input=["a", other], out="o")
    run("average", input=["a", "c"], out="o")
    run("average", input=["a", "b"], tokenizer="b", out="chosen")
    assert transformers.AutoTokenizer.from_pretrained("chosen").convert_tokens_to_ids("<y>") == 11
    for folder, labels in ("a", ["good", "bad"]), ("c", ["bad", "good"]):
        model("LlamaForSequenceClassification", folder, id2label=dict(enumerate(labels)))
    with pytest.raises(PrepError, match="id2label"):
        run("average", input=["a", "c"], out="labels")


TEMPLATE = "{% for m in messages %}{{ m.content }}<end>\n{% endfor %}"


def adapter(folder="lora", **settings):
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    Path(folder).mkdir()
    save_file(
        {f"{name}A.weight": torch.ones(8, 16), f"{name}B.weight": torch.zeros(16, 8)},
        f"{folder}/adapter_model.safetensors",
    )
    Path(folder, "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return tokenizer(folder, **settings)


@pytest.mark.parametrize(
    ("settings", "stops"),
    [
        ({"added": ["<a>", "<end>"], "eos_token": "<end>", "pad_token": "<a>"}, [11, 1]),
        ({"added": ["<end>"], "chat_template": TEMPLATE}, [10, 1]),
        ({"added": ["<a>"]}, 1),
    ],
)
@pytest.mark.parametrize("has_generation_config", [True, False])
def test_an_adapters_tokenizer_template_and_stop_tokens_win(settings, stops, has_generation_config):
    model(folder="base"), tokenizer("base", chat_template="{{ messages }}")
    if not has_generation_config:
        Path("base/generation_config.json").unlink()
    trained = adapter(**settings)
    found = transformers.AutoTokenizer.from_pretrained(folder := convert("base", lora="lora"))
    assert (found.get_vocab(), found.eos_token) == (trained.get_vocab(), trained.eos_token)
    assert found.chat_template == settings.get("chat_template", "{{ messages }}")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.generation_config.eos_token_id == stops
    assert loaded.config.pad_token_id == loaded.generation_config.pad_token_id == (trained.pad_token_id or 0)


def test_tokens_without_rows_and_tokenizers_that_disagree_are_refused():
    model(folder="base"), tokenizer("base")
    (
        adapter("many", added=["<a>", "<b>", "<c>"]),
        adapter("a", added=["<a>"]),
        adapter("b", added=["<b>"]),
        adapter("none"),
    )
    with pytest.raises(PrepError, match=r"13 tokens, .* 12 rows"):
        convert("base", lora="many")
    with pytest.raises(PrepError, match="does not give <a> the id"):
        convert("base", lora=["a", "b"])
    assert (
        "<a>" in transformers.AutoTokenizer.from_pretrained(convert("base", lora=["a", "none"])).get_vocab()
    )


def test_the_config_beside_an_adapter_is_that_of_training():
    model(folder="base"), adapter()
    model(max_position_embeddings=9999, use_cache=False).config.save_pretrained("lora")
    config = transformers.AutoConfig.from_pretrained(convert("base", lora="lora"))
    assert (config.max_position_embeddings, config.use_cache, config.architectures) == (9999, True, [LLAMA])
    edit("lora/config.json", num_hidden_layers=3)
    with pytest.raises(PrepError, match="would be random"):
        convert("base", lora="lora", out="other")
