"""The ids are those of transformers, whatever the tokenizer's class does to its files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from prep.chat.model import KNOWN_CLASSES, why_samples_meet
from tests.chat.models import MARKERS, alternating, byte_tokenizer, encode, load, save_model, template

CHAT = alternating("Is  12 a cafe\u0301?", "Yes  12 🙂", "a <new> b", "Yes")
MARKED = (
    "{{ bos_token }}{{ unk_token }}{% for m in messages %}<{{ m.role }}>{{ '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '\\n' }}{% endif %}"
)


def check(folder, chats=(CHAT, CHAT[2:])):
    """Compare ids and masks with transformers', and return who read the tokenizer."""
    from transformers import AutoTokenizer

    theirs, encoder = AutoTokenizer.from_pretrained(folder), load(folder)
    for chat in chats:
        expected = theirs.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
        [sample] = encode(encoder, chat)
        assert (sample.ids.tolist(), sample.mask.tolist()) == (
            expected["input_ids"],
            expected["assistant_masks"],
        )
    [plain] = encode(load(folder, per_turn=True), {"text": "Yes 12"})
    assert plain.ids.tolist() == theirs("Yes 12")["input_ids"]
    return encoder.choices()["tokenizer"]


def pieces(rstrip=False):
    tokens = ["<unk>", "▁", "Y", "e", "s", "▁Y", "es", *(f"<0x{byte:02X}>" for byte in range(256))]
    bpe = models.BPE({t: at for at, t in enumerate(tokens)}, [("▁", "Y"), ("e", "s")], byte_fallback=True)
    made = Tokenizer(bpe)
    made.add_special_tokens(
        [AddedToken(token, rstrip=rstrip, normalized=False) for token in ["<unk>", *MARKERS]]
    )
    return made


@pytest.mark.parametrize("name", KNOWN_CLASSES)
def test_the_known_classes_are_read_without_transformers(name):
    tokenizer = byte_tokenizer([*MARKERS, "<|endoftext|>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    bos = ("<bos>", tokenizer.token_to_id("<bos>"))
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[bos])
    for model_type in KNOWN_CLASSES[name].model_types:
        folder = save_model(
            MARKED, tokenizer=tokenizer, tokenizer_class=name + "Fast" * ("Backend" not in name)
        )
        if model_type:
            Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        assert check(folder) == "read by prep"


@pytest.mark.parametrize(
    "config",
    [{"tokenizer_class": "LlamaTokenizer", "legacy": legacy} for legacy in (True, False)]
    + [{"additional_special_tokens": ["<new>"]}],
)
def test_transformers_loads_a_tokenizer_that_its_class_or_settings_change(config):
    assert "loaded by transformers" in check(save_model(MARKED, tokenizer=pieces(), **config))


@pytest.mark.parametrize("prefix", [False, True])
def test_masks_are_right_where_tokens_do_not_add_up_to_the_text(prefix):
    tokenizer = pieces(rstrip=prefix)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    )
    assert check(save_model(MARKED, tokenizer=tokenizer)) == "read by prep"


def test_a_tokenizer_without_a_tokenizer_json_is_loaded_by_transformers():
    Path("model").mkdir()
    config = {"tokenizer_class": "ByT5Tokenizer", "chat_template": template(close="</s>")}
    Path("model/tokenizer_config.json").write_text(json.dumps(config))
    encoder = load(str(Path("model").absolute()))
    [sample] = encode(encoder, alternating("a", "é"))
    assert sample.ids[sample.mask].tolist() == [*(byte + 3 for byte in "é".encode()), 1]


@pytest.mark.peer
def test_the_kernels_give_the_same_samples_and_nothing_imports_transformers():
    model, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [*CHAT, *alternating("<|im_end|>x", "\n\n  1")]
    script = (
        "import sys; from tests.chat.models import *; "
        f"[s] = encode(load({model!r}, expected_bytes=10**9), {chat!r}); print(s.ids.tolist()); "
        "assert 'numba' in sys.modules and not {'torch', 'transformers'} & sys.modules.keys()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True
    )
    from transformers import AutoTokenizer

    assert (
        json.loads(done.stdout) == AutoTokenizer.from_pretrained(model).apply_chat_template(chat)["input_ids"]
    )


ROTARY = {
    "model_type": "new",
    "architectures": ["New"],
    "rope_theta": 1e4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
}


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (ROTARY, None),
        ({"model_type": "llama", "train_steps": 9}, None),
        ({"model_type": "gemma3", "vision_config": {}, "text_config": {"model_type": "gemma3_text"}}, None),
        (ROTARY | {"layer_types": ["full_attention", "conv"]}, "type conv"),
        (ROTARY | {"memory_slots": 4}, "memory_slots"),
        (ROTARY | {"alibi": True}, "position 0"),
        (ROTARY | {"model_type": "qwen2_5_vl", "vision_config": {}}, "multimodal"),
        ({"model_type": "jamba"}, "position 0"),
    ],
)
def test_only_a_structure_that_is_understood_may_be_packed(config, why):
    assert why in why_samples_meet(config) if why else why_samples_meet(config) is None
