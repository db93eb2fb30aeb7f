"""Keeps tokens and passwords out of everything that prep prints or stores."""

import functools
import itertools
import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

MASK = "***"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_STEP = re.compile(r"^[+~]*steps\.[^.]*")
_ALWAYS = re.compile(
    r"secret(?!ar)|passw(or)?d|passphrase|credential|authorization|(api|access|private)key|connectionstring|authtoken"
)
_GLUED = re.compile(r"(?=(?:token|key)$)")
_SECRET_WORDS = {
    *("token", "key", "pass", "pw", "pwd", "auth", "pat", "sas", "dsn"),
    *("cookie", "bearer", "jwt", "creds", "webhook", "headers"),
}
_HARMLESS_BEFORE = {
    "token": {"bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "stop", "special", "per"}
    | {"tik", "giga"},
    "key": {"text", "id", "sort", "group", "input", "output", "label", "content", "prompt", "json", "public"}
    | {"mon", "tur", "don", "hoc", "answer", "query"},
    "pass": {"first", "second", "single", "one", "two"},
}
"""The words before one of these that make it an ordinary name, as in `eos_token`."""
_HARMLESS_AFTER = {
    *("id", "ids", "file", "files", "path", "dir", "name", "names", "type", "mode", "format", "map", "prefix"),
    *("column", "field", "count", "counts", "limit", "budget", "length", "size", "freq", "rate", "index", "indices"),
}  # fmt: skip
"""The last words that make a name say something about a token or key, as in `token_budget`."""
_GENERATED = re.compile(r"(?=.*\d)\w[\w/+=.-]{11,}")
"""What looks like a generated key. Another password may be an ordinary word, and occur in a path by chance."""
_remembered: set[str] = set()
# What `Path` makes of a URL. With any scheme this would also match `host:/folder` and lists of paths.
_ONE_SLASH = re.compile(r"(?i)\b(?:https?|s3a?|gc?s|az|abfss?|s?ftp|ssh|smb|hdfs|hf):/(?!/)")
# Both patterns also match a URL without a secret, or each `://` inside it would start the search anew.
_LOGIN = r"[^/\s:@]+:(?!\d+/)[^\s,]*"
_USER = re.compile(rf"(?<=://)(?:({_LOGIN}@|[^/\s]+@)|{_LOGIN}(?=://))")
# Any part of a query may be a signature, and signatures change between runs of one request.
_QUERY = re.compile(r"(?i)(\b[a-z]\w{0,15}+://[^\s?'\"]+)(\?(?:(?!,\w+://)[^\s'\"\]])*[^\s'\",\]:.;)])?")
_PARAMETER = re.compile(r"(?i)((?:[?&;]|\b\w+\.)(?:token|password|passwd|pwd|secret|api_?key)=)[^\s&;'\"]+")
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]++)=|(?<=[{,])\s*+['\"]?([\w.-]++)['\"]?:\s*+")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|\{[^{}]*\}|\[[^][]*\]|[^\s&;'"]*[^\s&;'"}\]]""")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Tell whether a key's name suggests a secret, as `AWS_SECRET_ACCESS_KEY` and `backend.apiKey` do."""
    parts = [[word.lower() for word in _WORD.findall(part)] for part in _STEP.sub("", name).split(".")]
    if _ALWAYS.search("".join(word for part in parts for word in part)):
        return True
    words = ["", *(each for word in parts[-1] for each in _GLUED.split(word) if each)]
    return words[-1] not in _HARMLESS_AFTER and any(
        word in _SECRET_WORDS and before not in _HARMLESS_BEFORE.get(word, ())
        for before, word in itertools.pairwise(words)
    )


def remember_secrets(config: Mapping[str, Any]) -> None:
    """Have the secrets of a config masked wherever they turn up, as in a URL that interpolates one."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            remember_secrets(value)
        elif (
            isinstance(value, str)
            and is_secret(str(name))
            and _GENERATED.fullmatch(value)
            and not os.path.exists(value)
        ):
            _remembered.add(value)


def redact(text: str) -> str:
    """Return a text with its secrets masked."""
    for secret in tuple(_remembered):
        text = text.replace(secret, MASK)
    if ":/" in text:
        restored = _ONE_SLASH.sub(r"\g<0>/", text)
        masked = _USER.sub(lambda found: f"{MASK}@" if found[1] else found[0], restored)
        masked = _QUERY.sub(_without_query, masked)
        text = text if masked == restored else masked
    if "=" in text:
        text = _PARAMETER.sub(rf"\1{MASK}", text)
    return _HUB_TOKEN.sub(MASK, text) if "hf_" in text else text


def _without_query(url: re.Match[str]) -> str:
    # In the URL of a store, a `?` may also be part of a glob.
    has_query = url[2] and (re.match(r"\?[\w-]+=", url[2]) or url[1].lower().startswith("http"))
    return f"{url[1]}?{MASK}" if has_query else url[0]


def redact_script(text: str) -> str:
    """Also mask the value in `NAME=value` and `{NAME: value}`. Not for paths and conditions, which have those too."""
    kept, end = [], 0
    for found in _ASSIGNED.finditer(text):
        name = found[1] or found[2]
        if found.start() >= end and is_secret(name) and (value := _VALUE.match(text, found.end())):
            kept += [text[end : found.end()], MASK]
            end = value.end()
    return redact("".join(kept) + text[end:])


def redact_all(value: Any, name: str = "", in_text: Callable[[str], str] = redact) -> Any:
    """Copy nested settings without their secrets, with lists in place of tuples."""
    if isinstance(value, Mapping):
        in_text = redact_script if name == "launcher" else in_text  # whose `setup` is shell commands
        inherited = _holds_only_secrets(name) and "task" not in value  # a step may be named `no_secrets`
        return {
            key: redact_all(item, name if inherited else str(key), in_text) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_all(item, name, in_text) for item in value]
    if isinstance(value, str):
        return MASK if is_secret(name) else in_text(value)
    return MASK if type(value) in (int, float) and _holds_only_secrets(name) else value


def _holds_only_secrets(name: str) -> bool:
    """Tell a name such as `credentials` from one such as `token`, under which a number or a table is no secret."""
    return is_secret(name) and bool(_ALWAYS.search("".join(_WORD.findall(name)).lower()))


def marked(name: str, value: Any) -> Any:
    """Mask the value of a key that shapes the bytes. Four digits of its hash stay, so that a change is noticed."""
    if isinstance(value, Mapping) and not _holds_only_secrets(name):
        return {inner: marked(str(inner), item) for inner, item in value.items()}
    if redact_all(value, name) == redact_all(value) or str(value).startswith(MASK):
        return redact_all(value)
    return f"{MASK}{zlib.crc32(repr(value).encode()) & 0xFFFF:04x}"
