"""Resolves the keys `model` and `chat_template` of the tasks that read chats."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.errors import InputError, SettingsError
from prep.inference.model import TOKENIZER
from prep.stores.files import Input
from prep.stores.hub import ModelFiles, find_model

if TYPE_CHECKING:
    from prep.chat.encoder import ChatEncoder

_ALSO_READ = ("config.json", "generation_config.json", "additional_chat_templates/tool_use.jinja")


@dataclass(frozen=True)
class ChatModel:
    files: ModelFiles
    template: Input | None

    @property
    def inputs(self) -> list[Input]:
        """Everything that shapes the ids and masks."""
        paths = [] if self.files.commit else [self.files.folder / name for name in _ALSO_READ]
        more = [Input.of_file(path, "model") for path in paths if path.is_file()]
        return [*self.files.inputs, *filter(None, [self.template]), *more]

    def template_text(self) -> str | None:
        return _template_text(self.template.path) if self.template else None

    def encoder(self, **options: Any) -> "ChatEncoder":
        """Load the tokenizer and the template. The options are those of ChatEncoder."""
        from prep.chat.encoder import ChatEncoder

        return ChatEncoder(self.files, self.template_text(), **options)


def chat_model(model: str | None, chat_template: str | None, pins: Mapping[str, str]) -> ChatModel:
    if not model:
        raise SettingsError(
            "Say which model the samples are for, as in model=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    files = find_model(model, "tokenizer_config.json", TOKENIZER, pins)
    return ChatModel(files, Input.of_file(chat_template, "model") if chat_template else None)


def _template_text(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save the template in that encoding.") from None
    if "messages" not in text or "{%" not in text or text.lstrip().startswith(('{"', "{\n")):
        raise InputError(f"{path} is not a chat template. Expected a Jinja file with a loop over `messages`.")
    return text
