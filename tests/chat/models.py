"""Tiny models for the tests of chats: one token per byte, a few merges and some special tokens."""

import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from prep.chat.encoder import ChatEncoder
from prep.chat.history import History
from prep.chat.model import chat_model
from prep.chat.passages import ShapeCache
from prep.chat.turns import BadChat
from prep.text.records import as_record

MARKERS = ["<bos>", "<end>", "<eos>", "<system>", "<user>", "<assistant>", "<tool>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "Gives the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
            },
        },
    }
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "forecast", "arguments": {"city": "Oslo"}},
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def alternating(*texts):
    return [turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]


def random_chat(rng, exchanges, odd=()):
    """Return a row with tools, calls, reasoning and weights. Some of its texts hold the `odd` words."""
    plain = ["a", "a", "Yes", "user", 'é "1"\n2']
    words = [*plain, *rng.choice([[], [" ", "\n", "", "<think>x</think>", "/no_think", *odd]])]
    calls, reasons, weighs = (rng.choice([0, 0.5]) for _ in range(3))

    def said(role, **more):
        return turn(role, "".join(rng.choices(words, k=rng.choice([1, 2]))), **more)

    def reply(**more):
        more |= {"reasoning": rng.choice(plain)} if rng.random() < reasons else {}
        return said("assistant", weight=int(rng.random() > weighs / 2), **more)

    turns = [said("system")] * rng.randrange(2)
    for _ in range(rng.randint(1, exchanges)):
        turns.append(said("user"))
        while rng.random() < calls:
            made = [CALL | {"id": f"call{rng.randrange(10**5):05}"} for _ in range(rng.choice([1, 1, 1, 2]))]
            turns.append(reply(tool_calls=made) | rng.choice([{}, {"content": ""}]))
            turns += [said("tool", name="forecast", tool_call_id=call["id"]) for call in made]
        turns.append(reply())
    return {"messages": turns, "tools": TOOLS if calls else None}


def without_shortcuts(monkeypatch):
    """Have every reply rendered by itself, after its whole history."""
    monkeypatch.setattr(ShapeCache, "passages", lambda self, chat: self.planner.passages(chat))
    monkeypatch.setattr(History, "earlier", lambda *given: iter(()))


def template(body="{{ m.content }}", head="", close="<end>", prompt="", tail=""):
    return (
        f"<bos>{head}{{% for m in messages %}}<{{{{ m.role }}}}>{body}{close}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<assistant>{prompt}{{% else %}}{tail}{{% endif %}}"
    )


def byte_tokenizer(specials=MARKERS):
    merges = [("Ġ", "Ġ"), ("Ġ", "Y"), ("e", "s"), ("1", "2")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    made = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(list(specials))
    return made


def save_model(source, stops=("<end>",), tokenizer=None, folder="model", **config):
    """Write a model's tokenizer files, and return their folder. The first stop token is its EOS."""
    folder, tokenizer = Path(folder).absolute(), tokenizer or byte_tokenizer()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    base = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": stops[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(base | {"chat_template": source} | config))
    ids = list(map(tokenizer.token_to_id, stops))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return str(folder)


def load(folder, **options):
    return ChatEncoder(chat_model(folder, None, {}), **options)


def encode(encoder, row):
    """Return the samples of a row, or of a list of turns. Raise if it is refused."""
    row = row if isinstance(row, dict) else {"messages": row}
    [found] = encoder.encode([as_record(next(iter(row)), row, named=False)], True)
    if isinstance(found, BadChat):
        raise found
    return found.samples


def stretches(decode, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [(decode([int(token) for token, _ in pairs]), on) for on, pairs in runs]


def shown(encoder, row):
    """Return each sample's text, with what is trained on in «»."""
    return [
        "".join(f"«{text}»" if on else text for text, on in stretches(encoder.decode, *sample))
        for sample in encode(encoder, row)
    ]


def shown_or_refused(encoder, row):
    try:
        return shown(encoder, row)
    except BadChat as error:
        return str(error)
