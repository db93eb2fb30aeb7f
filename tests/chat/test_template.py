"""Compares the texts and masks made from TRL's templates with those that transformers makes."""

import datetime
import importlib.util
import random
import re
from pathlib import Path

import pytest

from prep.chat.jinja import compile_template
from prep.chat.template import Template
from prep.chat.turns import BadChat, Chat, read_turns
from tests.chat.models import (
    CALL,
    TOOLS,
    alternating,
    byte_tokenizer,
    encode,
    load,
    random_chat,
    save_model,
    shown_or_refused,
    stretches,
    turn,
    without_shortcuts,
)

pytestmark = pytest.mark.peer

STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma|gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
PLAIN = alternating("Name a metal.", "Zinc, naïvely.", "Another?", "Tin.", "More?", "Lead.")
CHATS = {
    "turns": {"messages": PLAIN},
    "reasoning": {
        "messages": [
            each | {"reasoning_content": f"Idea {at}."} if at % 2 else each
            for at, each in enumerate(PLAIN[:4])
        ]
    },
    "tools": {
        "messages": [
            turn("user", "Rain today?"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "Drizzle", name="forecast", tool_call_id=CALL["id"]),
            turn("assistant", "A little."),
            *alternating("Thanks.", "Welcome."),
        ],
        "tools": TOOLS,
    },
}
_MARKUP = re.compile(r"(\s|</?think>|<\|channel>thought|<channel\|>|<\|turn>model)*")


class _FixedDate(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2025, 1, 1)


def templates_folder():
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def stops_of(name):
    return next(tokens for family, tokens in STOPS.items() if re.match(family, name))


def stock_templates():
    paths = sorted(templates_folder().glob("*.jinja"))
    assert len(paths) > 180
    return [(path.stem, path.read_text()) for path in paths if not path.stem.endswith("_training")]


def compare(name):
    """Return for each chat the names of the differences, as trl_templates.md lists them. Fail on any other."""
    from transformers import PreTrainedTokenizerFast

    stock, marked = ((templates_folder() / f"{name}{end}.jinja").read_text() for end in ("", "_training"))
    stops = stops_of(name)
    tokenizer = byte_tokenizer(["<bos>", *stops, "<think>", "</think>"])
    encoder = load(save_model(stock, stops, tokenizer))
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>", eos_token=stops[0])
    template = Template(stock, {"bos_token": "<bos>", "eos_token": stops[0]}, keep_history=True)
    any_stop = "|".join(map(re.escape, stops))

    def trained(ids, mask):
        return [text.strip() for text, on in stretches(encoder.decode, ids, mask) if on]

    def differences(kind, row):
        try:
            samples = encode(encoder, row)
        except BadChat:
            return "refused"
        found = {"per turn"} if len(samples) > 1 else set()
        chat = template.fitted(Chat(read_turns(row["messages"]), row.get("tools"), {}))
        messages = template.messages(chat.turns)
        if (kind == "reasoning" and template.form.reasoning_inline) or (
            kind == "tools" and (template.form.calls_as_text or not template.has_tools)
        ):
            found.add("as text")
        options = {"tools": chat.tools, "return_dict": True} | (
            template.switches if kind == "reasoning" else {}
        )
        ids = samples[-1].ids.tolist()
        expected = theirs.apply_chat_template(messages, chat_template=stock, **options)["input_ids"]
        assert ids[: len(expected)] == expected[: len(ids)], (name, kind)

        if template.form.arguments_as_text and "arguments'] | tojson" in marked:  # TRL's copy wants objects
            messages = [each | {"tool_calls": [CALL]} if "tool_calls" in each else each for each in messages]

        def oracle(end):
            return theirs.apply_chat_template(
                messages[:end], chat_template=marked, return_assistant_tokens_mask=True, **options
            )

        whole = oracle(None)
        replies = trained(whole["input_ids"], whole["assistant_masks"])
        if len(samples) > 1:
            each_turn = (oracle(at + 1) for at, each in enumerate(messages) if each["role"] == "assistant")
            replies = [trained(each["input_ids"], each["assistant_masks"])[-1] for each in each_turn]
        elif ids != whole["input_ids"][: len(ids)]:
            found.add("history")
        for ours, other in zip([t for sample in samples for t in trained(*sample)], replies, strict=True):
            assert ours.endswith(tuple(stops)), (name, kind)
            bare = [re.sub(rf"(\s*({any_stop}))+$", "", text) for text in (ours, other)]
            if ours.removeprefix(bare[0]) != other.removeprefix(bare[1]):
                found.add("stop")
            short, long = sorted(bare, key=len)
            if short != long:
                assert long.endswith(short) and _MARKUP.fullmatch(long.removesuffix(short)), (
                    name,
                    ours,
                    other,
                )
                found.add("prompt")
        return ", ".join(sorted(found)) or "same"

    return [differences(kind, row) for kind, row in CHATS.items()]


def test_every_difference_from_trls_masks_is_listed(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", _FixedDate)
    table = Path(__file__).with_name("trl_templates.md").read_text()
    rows = (line.strip("| ").split(" | ") for line in table.splitlines() if line.count(" | ") == 3)
    listed = {name: cells for names, *cells in rows for name in re.findall(r"`(\w+)`", names)}
    names = [
        path.name.removesuffix("_training.jinja") for path in templates_folder().glob("*_training.jinja")
    ]
    assert len(names) > 80
    assert {name: compare(name) for name in names} == listed


def test_every_template_gives_the_text_of_transformers(monkeypatch):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    def text(render, variables):
        try:
            return render(variables)
        except Exception as error:
            return type(error), str(error)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", _FixedDate)
    rng, rendered = random.Random(0), 0
    for path in sorted(templates_folder().glob("*.jinja")):
        ours, theirs = compile_template(path.read_text())[0], _compile_jinja_template(path.read_text()).render
        for row in (*CHATS.values(), *(random_chat(rng, 3) for _ in range(5))):
            variables = row | {
                "bos_token": "<s>",
                "eos_token": "</s>",
                "add_generation_prompt": rng.random() < 0.5,
            }
            found = text(ours, variables)
            assert found == text(theirs, variables), path.name
            rendered += isinstance(found, str)
    assert rendered > 1000


def test_shapes_and_trials_change_no_sample_of_any_template(monkeypatch):
    rng, accepted = random.Random(0), 0
    for name, source in stock_templates():
        stops = stops_of(name)
        folder = save_model(source, stops, byte_tokenizer(["<bos>", *stops]))
        header = Template(source, {"bos_token": "", "eos_token": stops[0]}, True).generation_prompt
        chats = [
            random_chat(rng, 4, [header, stops[0], "<tool_response>a</tool_response>"]) for _ in range(10)
        ]
        encoder = load(folder, train_on=rng.choice(["assistant", "assistant", "all"]))
        quickly = [shown_or_refused(encoder, chat) for chat in chats]
        accepted += sum(isinstance(each, list) for each in quickly)
        with monkeypatch.context() as patch:
            without_shortcuts(patch)
            for chat, found in zip(chats, quickly, strict=True):
                assert shown_or_refused(encoder, chat) == found, name
    assert accepted > 700
