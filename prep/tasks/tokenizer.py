"""The `tokenizer` keys."""

from dataclasses import dataclass

from prep.core.settings import key, text
from prep.tokens.tokenizer import TokenizerFiles, find_tokenizer


@dataclass(frozen=True)
class TokenizerSettings:
    name: str = key("gpt2", text, "The tokenizer.")

    def find(self) -> TokenizerFiles:
        return find_tokenizer(self.name)
