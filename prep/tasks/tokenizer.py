"""The `tokenizer` keys, for the tasks that encode or decode text."""

from dataclasses import dataclass, replace
from typing import Any

from prep.core.errors import SettingsError
from prep.core.settings import is_hub_id, key, text
from prep.tokenizers.lookup import find_tokenizer, tokenizer_name
from prep.tokenizers.tokenizer import TokenizerFiles, check_eos


def _token(value: Any) -> str:
    # YAML reads an unquoted [SEP] as a list.
    return f"[{value[0]}]" if isinstance(value, list | tuple) and len(value) == 1 else text(value)


def _bos(value: Any) -> str:
    token = _token(value)
    return token.lower() if token.lower() in ("true", "false") else token


@dataclass(frozen=True)
class TokenizerSettings:
    name: str = key(
        "gpt2",
        lambda value: tokenizer_name(text(value)),
        "A tiktoken encoding, a hub id, a folder or a tokenizer.json.",
    )
    revision: str | None = key(None, text, "The branch, tag or commit of a hub tokenizer.")
    eos: str | None = key(None, _token, "The delimiter, as a token's text or id. By default its end of text.")
    bos: str | None = key(
        None,
        _bos,
        "Begin each document with the BOS (`true`), a token, or none (`false`). By default what it adds itself.",
    )

    def find(self) -> TokenizerFiles:
        if self.revision and not is_hub_id(self.name):
            raise SettingsError(f"tokenizer.revision is for a plain hub id, which {self.name} is not.")
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        files = find_tokenizer(name, self.eos, self.bos)
        check_eos(files.eos, self.name)
        return files

    def decided(self, files: TokenizerFiles) -> "TokenizerSettings":
        """Fill in the delimiters that the tokenizer's files decide. An encoding of tiktoken has no such files."""
        if "/" not in self.name:
            return replace(self, bos=None if self.bos == "false" else self.bos)
        bos = "false" if files.bos is None else "true" if files.bos == files.specials.named_bos else files.bos
        return replace(self, eos=self.eos or str(files.eos), bos=self.bos or str(bos))
