"""What a file's first bytes tell: its format, and the encoding of its text."""

import json
import re
from enum import Enum

from prep.core.errors import InputError

LFS_POINTER = "a Git LFS pointer, not the file itself. Run `git lfs pull`"
HTML_PAGE = "an HTML page, probably from a failed download. Download it again"
_TORCH = "a zip archive, or a pickle from torch.save. The checkpoint tasks read the latter under a name such as x.pt"
_PICKLE = "a plain pickle, which prep does not read. Save its tensors with torch.save"
_COMPRESSED = "a compressed file. Unpack it first"


class Signature(Enum):
    """A pattern for a file's first bytes, and the words that complete "The file is ..." in an error.

    `identify_file` tries the members in order. Those without a description are only matched by name.
    """

    LFS_POINTER = rb"version https://git-lfs\.github\.com/spec/", LFS_POINTER
    HTML = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml)", HTML_PAGE
    HTML_FRAGMENT = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|body)", HTML_PAGE
    ZIP = rb"PK\x03\x04", _TORCH
    LEGACY_TORCH = rb"(?s)\x80([\x02\x03]|[\x04\x05]\x95.{8})\x8a\x0a", _TORCH
    PICKLE = rb"\x80[\x02-\x05][^\0]", _PICKLE
    GGUF = rb"GGUF", "a GGUF file, which task=gguf_extract reads"
    SAFETENSORS = rb"(?s).{4}\0\0\0\0\{", "a safetensors file"
    LEGACY_GGML = rb"lmgg|fmgg|tjgg", "in a GGML format from before GGUF. Convert it with llama.cpp"
    GZIP = rb"\x1f\x8b", _COMPRESSED
    XZ = rb"\xfd7zXZ\0", _COMPRESSED
    BZIP2 = rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", _COMPRESSED
    ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _COMPRESSED
    TAR = rb"(?s).{257}ustar(\x0000|  \0)", "a tar archive. Unpack it first"
    PDF = rb"%PDF-\d", "a PDF"
    PARQUET = rb"PAR1[\x15\x00]", "a Parquet file"
    ARROW_FILE = rb"ARROW1\0\0", "an Arrow file"
    ARROW_STREAM = rb"\xff\xff\xff\xff", None
    NPY = rb"\x93NUMPY", None
    MEGATRON_INDEX = rb"MMIDIDX", None
    JSON = rb"\s*\{\s*\"", "JSON text, perhaps a server's error message"
    EMPTY = rb"\Z", "empty, probably from a failed download. Download it again"

    def __init__(self, pattern: bytes, description: str | None) -> None:
        self.pattern, self.description = pattern, description

    def matches(self, head: bytes) -> bool:
        """Tell whether a file that starts with these bytes has this format."""
        return re.match(self.pattern, head) is not None


def identify_file(head: bytes) -> str | None:
    """Describe a file by its first bytes, for an error about a file of the wrong format."""
    return next((each.description for each in Signature if each.description and each.matches(head)), None)


def saved_text(data: bytes, shown: str) -> str:
    """Decode a small file as editors save it: in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{shown} is not valid UTF-8 in line {line:,}. Save it in that encoding.") from None


def misread_by_loaders(name: str, head: bytes) -> bool:
    """Tell whether a config or a template is other than bare UTF-8. A template's byte-order mark gets into prompts."""
    return name.endswith((".json", ".jinja")) and json.detect_encoding(head) != "utf-8"
