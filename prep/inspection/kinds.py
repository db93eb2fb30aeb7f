"""The table of the kinds of file that inspect and verify know: how to recognise, describe and check each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.checkpoints.names import TORCH_SUFFIXES, is_dcp_file, is_index, is_torch_index
from prep.checkpoints.readers.archives import is_archive
from prep.core.arrays import Array
from prep.core.signatures import Signature
from prep.engine.manifest import FileEntry, Manifest
from prep.inference.folder import row_of
from prep.inspection import arrays, cleaned, gguf, sft, states, tokens, trainer_files, weights
from prep.inspection.artifact import reading_manifest
from prep.inspection.scan import Content
from prep.inspection.tokens import DecodeOptions
from prep.stores.files import read_head
from prep.tokens.formats import FORMATS, llmc

_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test)(?![a-z])")

Recogniser = Callable[[Path, bool], bool]
"""Takes a path, and whether the user named this file rather than a folder above it."""


@dataclass(frozen=True)
class Context:
    """What a file is checked against."""

    decoding: DecodeOptions
    note: Callable[[str], None]
    """Adds a line to verify's output that is not a fault."""
    manifest: Manifest | None = None
    entry: FileEntry | None = None
    row_ids: Array | None = None
    """For hidden states, the token ids of the file's sample."""
    row_shape: tuple[int, ...] | None = None
    """For hidden states, the expected number of slots and hidden size."""


@dataclass(frozen=True)
class FileKind:
    name: str
    recognise: Recogniser
    describe: Callable[[Path, DecodeOptions], dict[str, Any]] | None
    """None for a kind that only verify tells apart."""
    check: Callable[[Path, Context], Content]


def kind_of(path: Path, named: bool = False, verifying: bool = False) -> FileKind | None:
    """Return the first kind in the table that recognises a file."""
    kinds = (kind for kind in KINDS.values() if verifying or kind.describe)
    return next((kind for kind in kinds if kind.recognise(path, named)), None)


def _has_suffix(path: Path, suffix: str) -> bool:
    return path.name.lower().endswith(suffix)


def _by_suffix(suffix: str) -> Recogniser:
    return lambda path, named: _has_suffix(path, suffix)


def _may_be_bare_ids(path: Path, named: bool) -> bool:
    """Ids without a header have no signature, so in a folder only a name such as `train` marks them."""
    return named or _SPLIT.search(path.name.lower()) is not None


def _is_samples(path: Path, named: bool) -> bool:
    # The trainer writes its own cache files beside the data.
    if path.suffix != ".arrow" or path.name.startswith("cache-"):
        return False
    from prep.inspection.samples import holds_samples  # loads pyarrow

    return holds_samples(path.parent)


def _is_gguf(path: Path, named: bool) -> bool:
    return _has_suffix(path, ".gguf") or (named and Signature.GGUF.matches(read_head(path)))


def _is_torch(path: Path, named: bool) -> bool:
    if is_torch_index(path.name):
        return True
    return path.name.lower().endswith(TORCH_SUFFIXES) and is_archive(read_head(path))


def _is_npy_tokens(path: Path, named: bool) -> bool:
    return _has_suffix(path, ".npy") and _may_be_bare_ids(path, named) and arrays.holds_ids(path)


def _is_olmo(path: Path, named: bool) -> bool:
    if not _has_suffix(path, ".npy") or Signature.NPY.matches(read_head(path)):
        return False
    return path.name.lower().startswith("part-") or path.with_suffix(".csv.gz").exists()


def _is_llmc(path: Path, named: bool) -> bool:
    return _has_suffix(path, ".bin") and int.from_bytes(read_head(path, 4), "little") in llmc.WIDTH_OF_MAGIC


def _is_megatron(path: Path, named: bool) -> bool:
    return _has_suffix(path, "_text_document.bin") or (
        _has_suffix(path, ".bin") and Signature.MEGATRON_INDEX.matches(read_head(path.with_suffix(".idx")))
    )


def _is_nanogpt(path: Path, named: bool) -> bool:
    return _has_suffix(path, ".bin") and _may_be_bare_ids(path, named)


def _check_samples(path: Path, context: Context) -> Content:
    from prep.inspection import samples

    decoding, settings = context.decoding, context.manifest.settings if context.manifest else {}
    return samples.content(path, decoding.size if decoding.tokenizer else None, settings.get("max_length"))


def _check_sft(path: Path, context: Context) -> Content:
    assert context.manifest and context.entry and context.entry.info
    with reading_manifest(context.manifest):
        return sft.content(path, context.manifest, context.entry.info)


def _check_cleaned(path: Path, context: Context) -> Content:
    assert context.manifest and context.entry
    with reading_manifest(context.manifest):
        return cleaned.content(path, context.manifest, context.entry)


def _check_payload(path: Path, context: Context) -> Content:
    return states.content(path, context.row_ids, context.row_shape)


def _describe_weights(path: Path, _: DecodeOptions) -> dict[str, Any]:
    return weights.describe(path)


def _token_format(name: str, recognise: Recogniser) -> FileKind:
    def check(path: Path, context: Context) -> Content:
        decoding, recorded = context.decoding, None
        if context.manifest and context.entry:
            with reading_manifest(context.manifest):
                decoding, recorded = DecodeOptions.of(context.manifest), (context.entry.info or {})["tokens"]
        file = tokens.open_tokens(path, name, decoding)
        if file.assumed:
            keys = ", ".join(map("=".join, file.assumed.items()))
            context.note(f"Assumed for token files without a manifest: {keys}.")
        return tokens.content(file, recorded)

    return FileKind(name, recognise, lambda path, decoding: tokens.describe(path, name, decoding), check)


def _self_describing(
    name: str,
    recognise: Recogniser,
    describe: Callable[[Path], dict[str, Any]],
    check: Callable[[Path], Content],
) -> FileKind:
    return FileKind(name, recognise, lambda path, _: describe(path), lambda path, _: check(path))


KINDS = {
    kind.name: kind
    for kind in (
        FileKind("payload", lambda path, _: row_of(path.name) is not None, None, _check_payload),
        FileKind("sft", lambda path, _: False, None, _check_sft),  # known by its manifest alone
        FileKind("clean", lambda path, _: False, None, _check_cleaned),
        FileKind("samples", _is_samples, None, _check_samples),
        _self_describing(
            "index", lambda path, _: is_index(path.name.lower()), weights.describe, weights.index_content
        ),
        _self_describing("safetensors", _by_suffix(".safetensors"), weights.describe, weights.content),
        _self_describing("f32bin", _by_suffix(".f32bin"), arrays.describe, arrays.content),
        _self_describing("gguf", _is_gguf, gguf.describe, gguf.content),
        _token_format("datatrove", _by_suffix(".ds")),
        _token_format("npy", _is_npy_tokens),
        _token_format("olmo", _is_olmo),
        _self_describing("array", _by_suffix(".npy"), arrays.describe, arrays.content),
        _token_format("llmc", _is_llmc),
        _token_format("megatron", _is_megatron),
        FileKind(
            "torch", _is_torch, _describe_weights, lambda path, at: trainer_files.torch_content(path, at.note)
        ),
        FileKind(
            "dcp",
            lambda path, _: is_dcp_file(path.name),
            _describe_weights,
            lambda path, at: trainer_files.dcp_content(path, at.note),
        ),
        _token_format("nanogpt", _is_nanogpt),
    )
}
"""In the order in which they are tried: a special case comes before the general one."""
# Files of any other token format are known by their manifest alone.
KINDS |= {name: _token_format(name, lambda path, named: False) for name in FORMATS if name not in KINDS}
