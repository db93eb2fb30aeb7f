"""A target model as its files describe it. Nothing is loaded."""

import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable, SettingsError
from prep.core.hub import cached_file
from prep.core.inputs import Input
from prep.core.plan import digest

WEIGHTS = ("config.json", "*.safetensors")
TOKENIZER = (
    "tokenizer*",
    "*.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*",
    "merges.txt",
)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    commit: str | None
    """Of a hub model."""
    inputs: Sequence[Input]
    first: Path
    """The file that it was found by."""

    @property
    def version(self) -> str:
        return (
            self.commit or digest([(os.path.basename(i.path), i.bytes, i.mtime_ns) for i in self.inputs])[:40]
        )


def find_model(name: str, first: str, patterns: Sequence[str], pins: Mapping[str, str]) -> ModelFiles:
    """A cached hub model needs no network."""
    if os.path.isabs(name):
        folder = Path(name)
        if not (folder / first).is_file():
            raise InputUnavailable(
                f"{folder} is no model folder: it has no {first}. A hub id is written org/name."
            )
        paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
        return ModelFiles(name, None, [Input.of_file(path, "model") for path in paths], folder / first)
    path = cached_file(name, first, pins.get(f"hf://{name}"))
    return ModelFiles(name, path.parent.name, [Input(f"hf://{name}", "hub", version=path.parent.name)], path)


@dataclass(frozen=True)
class Architecture:
    blocks: int
    hidden_size: int
    vocabulary: int | None
    positions: int | None
    """Only where a longer sample cannot be run at all."""

    @classmethod
    def of(cls, path: Path) -> "Architecture":
        def first(*names: str) -> Any:
            return next((config[name] for name in names if type(config.get(name)) is int), None)

        try:
            whole = json.loads(path.read_bytes())
            config = whole | (whole.get("text_config") or whole.get("llm_config") or {})
            blocks = first("num_hidden_layers", "n_layer", "num_layers", "n_layers")
            hidden_size = first("hidden_size", "n_embd", "d_model")
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a model's JSON config ({error}).") from None
        if not (blocks and hidden_size):
            raise InputError(f"{path} gives no number of blocks or no hidden size.")
        return cls(blocks, hidden_size, first("vocab_size"), first("n_positions"))

    def layers(self, asked: Sequence[int]) -> tuple[int, ...]:
        """Ascending, and always with the last block's output, which the trainer takes the logits from."""
        last = self.blocks
        if not asked:
            if last < 7:
                raise SettingsError(
                    f"The default layers 2, {last // 2} and {last - 3} collide in a model of {last} blocks. "
                    f"Choose some from 0 to {last}, as in layers=0,1."
                )
            asked = [2, last // 2, last - 3]
        if max(asked) > last:
            raise SettingsError(
                f"There is no layer {max(asked)}: with {last} blocks, the ids run from 0 to {last}."
            )
        if list(asked) != sorted(set(asked)):
            raise SettingsError("layers must ascend, without repeats: that is the order of the slots.")
        return tuple(sorted({*asked, last}))


def require(what: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise SettingsError(
            f"{what} needs {' and '.join(missing)}, from prep's extra `torch`.\n"
            "Run `make setup` in a checkout, or pip install '/path/to/prep[torch]'."
        )
