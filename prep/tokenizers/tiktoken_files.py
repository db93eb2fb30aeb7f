"""Finds a tiktoken encoding: GPT-2's on the hub, and the others through tiktoken's loader and cache."""

import hashlib
import json
from typing import Any

from prep.core.errors import InputError, InputUnavailable, SettingsError, nearest
from prep.core.secrets import redact
from prep.engine.disk import sha256_of
from prep.stores.hub_cache import cached_file
from prep.tokenizers.tokenizer import GPT2_REPO, Tokenizer, Vocabulary

_GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"  # as tiktoken pins it
_EOT, _GPT2_EOT = "<|endoftext|>", 50256


def find_encoding(name: str) -> Vocabulary:
    if name in ("gpt2", "r50k_base"):
        return _gpt2()
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise SettingsError(
            f"Unknown tokenizer {name}.{nearest(name, known)}\nGive a hub id as org/name, a folder, "
            f"a tokenizer.json, or one of tiktoken's encodings: {', '.join(known)}."
        )
    try:
        encoding = tiktoken.get_encoding(name)
    except Exception as error:  # a plugin may raise anything
        raise InputUnavailable(
            f"tiktoken cannot load {name} ({type(error).__name__}: {redact(str(error))[:200]}).\n"
            "Its files come from its own host. Run once where that is reachable, with TIKTOKEN_CACHE_DIR "
            "set to a folder, and set it to a copy of that folder here."
        ) from None
    ranks, specials = encoding._mergeable_ranks, encoding._special_tokens
    digest = hashlib.sha256(json.dumps([encoding._pat_str, specials], sort_keys=True).encode())
    digest.update(b"".join(b"%d %d %s" % (rank, len(token), token) for token, rank in sorted(ranks.items())))
    eos = specials.get(_EOT)
    return Vocabulary(
        digest.hexdigest(),
        name,
        encoding.n_vocab,
        lambda token: specials.get(token, ranks.get(token.encode(errors="replace"))),
        eos,
        lambda: specials.get("<|startoftext|>", eos),
        lambda: _load(encoding),
    )


def _gpt2() -> Vocabulary:
    # tiktoken's own download host is blocked on many clusters, and the hub has the same file.
    path = cached_file(GPT2_REPO, "vocab.json")
    if sha256_of(path) != _GPT2_SHA256:
        raise InputError(f"{path.resolve()} is not GPT-2's vocabulary. Delete it to fetch it again.")

    def id_of(token: str) -> int | None:
        from prep.tokenizers.probes import byte_level_name

        ids: dict[str, int] = json.loads(path.read_bytes())
        return ids.get(byte_level_name(token.encode(errors="replace")))

    def load() -> Tokenizer:
        from prep.tokenizers.with_tiktoken import gpt2_encoding

        return _load(gpt2_encoding(path))

    return Vocabulary(_GPT2_SHA256, GPT2_REPO, _GPT2_EOT + 1, id_of, _GPT2_EOT, lambda: _GPT2_EOT, load)


def _load(encoding: Any) -> Tokenizer:
    from prep.tokenizers.with_tiktoken import load_encoding

    return load_encoding(encoding)
