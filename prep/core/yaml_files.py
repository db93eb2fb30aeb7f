"""Reads YAML without the guesses that lose text, such as 1.10 for 1.1, 007 for 7 and `no` for false."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from prep.core.errors import SettingsError, one_line
from prep.core.signatures import saved_text

_TEXT = "tag:yaml.org,2002:str"
_GUESSED = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "timestamp", "value")}
_LOSSLESS = re.compile(
    r"(?i:true|false)|0|-?[1-9][0-9]{0,17}|-?(0|[1-9][0-9]{0,6})\.(0|[1-9][0-9]{0,6}(?<!0))"
)
_INVALID = yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError, OverflowError
"""PyYAML lets Python's own errors through, as for `!!int true` or an escape beyond Unicode."""
_SLIPS = {
    r"^ *\t": "is indented with a tab. Use spaces",
    r"(^[ -]*|:)\xa0": "has a no-break space, as text from a web page does. Type a plain one",
    r"^```": "is a Markdown fence. Remove it",
}
"""Causes that the parser's own message does not name, or places in a later line."""

KeepsType = Callable[[tuple[str, ...], str], bool]
"""Given the keys that lead to a scalar and its text, tells whether YAML's own type for it is wanted."""


def read_yaml(
    path: Path, keeps_type: KeepsType = lambda keys, text: False, loader: type[Any] = yaml.SafeLoader
) -> Any:
    """Read a YAML file. A number or a boolean stays text unless it prints back as it was written."""
    file = io.StringIO(saved_text(path.read_bytes(), str(path)), newline=None)
    file.name = str(path)
    try:
        reader = loader(file)
        if (root := reader.get_single_node()) is None:
            return None
        _mark_text(root, (), keeps_type, set())
        return reader.construct_document(root)
    except _INVALID as error:
        raise SettingsError(f"{path} is not valid YAML: {why_invalid(file.getvalue(), error)}") from None


def why_invalid(text: str, error: Exception) -> str:
    """Explain a parser's error by a usual slip in the text, or else in the parser's words."""
    for number, line in enumerate(text.splitlines(), 1):
        for slip, cause in _SLIPS.items():
            if re.search(slip, line):
                return f"line {number:,} {cause}.\nThe parser says: {one_line(error)}"
    return one_line(error)


def _mark_text(node: yaml.Node, keys: tuple[str, ...], keeps_type: KeepsType, seen: set[int]) -> None:
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        names = set()
        for name, item in node.value:
            if (text := str(name.value)) in names and text != "<<":
                mark = name.start_mark
                raise SettingsError(f"{mark.name} gives {text} twice, again in line {mark.line + 1}.")
            names.add(text)
            name.tag = _TEXT if name.tag in _GUESSED else name.tag
            _mark_text(item, (*keys, text), keeps_type, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _mark_text(item, keys, keeps_type, seen)
    elif node.tag in _GUESSED and not (_LOSSLESS.fullmatch(node.value) or keeps_type(keys, node.value)):
        node.tag = _TEXT
