"""Saves a tiktoken encoding as a folder that transformers loads: `python -m prep.tokens.encoding.export NAME`.

transformers' own converter renumbers the special tokens, which gives cl100k_base a wrong EOS.
"""

import argparse
import json
from pathlib import Path

import tiktoken
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from prep.core.errors import ConflictError, PrepError
from prep.tokenizers.lookup import find_tokenizer
from prep.tokenizers.tokenizer import NO_EOS, byte_level_name


def export_encoding(name: str, folder: Path) -> None:
    """Write `tokenizer.json` and its config into a new folder, with every token at tiktoken's id."""
    if folder.exists():
        raise ConflictError(f"{folder} exists already. Remove it, or run this in another folder.")
    eos = find_tokenizer(name).eos
    encoding = tiktoken.get_encoding(name)
    # A vocabulary has one id per name. If a special token shares its name, the special token wins.
    ranks = {
        t: n
        for t, n in encoding._mergeable_ranks.items()
        if byte_level_name(t) not in encoding._special_tokens
    }
    specials = {number: token for token, number in encoding._special_tokens.items()}
    names = {number: byte_level_name(token) for token, number in ranks.items()} | specials
    # nanotron sizes the model by the number of tokens, so the ids that the encoding skips get a filler.
    vocabulary = {names.get(number, f"<|unused {number}|>"): number for number in range(encoding.n_vocab)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(ranks), ignore_merges=True))
    # In the regex engine of tokenizers, `$` is the end of a line and `{1,3}+` is not possessive.
    pattern = encoding._pat_str.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials.values()))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | (
        {} if eos == NO_EOS else {"eos_token": names[eos]}
    )
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))


def _merges(ranks: dict[bytes, int]) -> list[tuple[str, str]]:
    """List every pair of tokens that joins to a token, in the order of the result's rank."""
    pairs = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    known = [(left, right) for left, right in pairs if left in ranks and right in ranks]
    known.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    return [(byte_level_name(left), byte_level_name(right)) for left, right in known]


def main() -> None:
    parser = argparse.ArgumentParser(description="Save a tiktoken encoding as ./NAME, for transformers.")
    parser.add_argument("name", choices=tiktoken.list_encoding_names())
    name = parser.parse_args().name
    try:
        export_encoding(name, Path(name))
    except (PrepError, OSError) as error:
        parser.exit(1, f"{error}\n")
    print(f"Wrote {Path(name).absolute()}.")


if __name__ == "__main__":
    main()
