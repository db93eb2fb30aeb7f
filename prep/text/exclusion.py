"""Accounts for the files below a dataset's path that are not read: excluded, known not to matter, or unknown."""

import fnmatch
import os
import re
from collections.abc import Sequence

from prep.core.errors import InputError
from prep.core.names import printable, some
from prep.core.secrets import redact
from prep.engine.manifest import portable
from prep.stores.files import without_query
from prep.text.braces import expand_braces
from prep.text.source import SourceFile

_MARKER = re.compile(
    r"""
      \..* | thumbs\.db | desktop\.ini | __macosx | __pycache__ | ~\$.* | .*_\$folder\$
    | _success | _temporary | _metadata | _common_metadata | _(started|committed)_.*
    | readme | licen[cs]e | dataset_infos?\.json | dataset_dict\.json
    | .*\.(crc|lock|done) | .*\.prep\.json | .*\.prep\..*\.jsonl
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_ABOUT = re.compile(
    r"""
      (readme|licen[cs]e|copying|notice|citation|data(set)?[-_]?(card|sheet)|terms[-_]of[-_]use)
      ([._-]([a-z]{2}([-_][a-z]{2})?|mit|apache|data|code))? (\.(md|txt|rst|markdown|html|pdf|cff|bib))?
    | authors | changelog | contributors
    | (check|md5|sha\d+)[-_]?sums?(\.(txt|json))? | .*\.((md5|sha\d+)(sums?)?|sig|torrent)
    | manifest(\.(json|txt|csv|ya?ml|xml))? | (croissant|datapackage|dataset-metadata)\.json
    | .*\.(jsonl?|parquet|arrow|gz|zst)\.(idx|index)
    """,
    re.IGNORECASE | re.VERBOSE,
)
UNKNOWN_TYPE = "file(s) of unknown type"
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_SCRIPTS = (".py", ".sh", ".ipynb", ".yaml", ".yml")


def is_marker(name: str) -> bool:
    """Tell whether a file or folder is hidden, or is one that tools and publishers leave beside data."""
    return _MARKER.fullmatch(name) is not None


def is_data(name: str) -> bool:
    """Tell whether a file may hold data. Markers, READMEs, licences and checksums do not."""
    return not (is_marker(name) or _ABOUT.fullmatch(name))


class Exclusion:
    """The patterns of `dataset.exclude`, and the paths that a search has not taken."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [(typed, each) for typed in patterns for each in expand_braces(typed)]
        self.unused = dict.fromkeys(patterns)
        self.left_out: dict[str, None] = {}
        """What the patterns matched."""
        self.skipped: dict[str, None] = {}
        """What is known not to matter and is worth a mention, such as checksums."""
        self.unknown: dict[str, str] = {}
        """What may be data, each with the reason why it is not read."""

    def skips(self, path: str, root: str | None = None) -> bool:
        """Tell whether a file is known not to matter, by its name or that of a folder below `root`."""
        *folders, name = path.removeprefix(f"{root or os.path.dirname(path)}/").split("/")
        if any(map(is_marker, (*folders, name))):
            return True
        if about := not is_data(name):
            self.skipped[path] = None
        return about

    def refuse_unknown(self, files: Sequence[SourceFile]) -> None:
        """Raise if something may be data, and is neither among the files that are read nor excluded."""
        if not self.unknown:
            return
        read = {file.path for file in files}
        read |= {os.path.dirname(path) for path in read}
        tables = all(file.is_table for file in files)
        cards = {
            os.path.dirname(path) for path in self.skipped if os.path.basename(path).lower() == "readme.md"
        }
        unknown: dict[str, list[str]] = {}
        for path, why in self.unknown.items():
            if path in read:
                continue
            if tables and _goes_with_card(path, cards):
                self.skipped[path] = None
            else:
                unknown.setdefault(why, []).append(redact(path))
        for why, paths in unknown.items():
            name = os.path.basename(paths[0])
            pattern = f"*{suffix}" if (suffix := os.path.splitext(name)[1]) and why == UNKNOWN_TYPE else name
            raise InputError(
                f"The source has {len(paths):,} {why}: {some(portable(paths))}.\n"
                f"Leave them out, as in 'dataset.exclude={printable(pattern)}'. "
                "To read them, add them to dataset.path, by name or by a glob."
            )

    def matches(self, path: str, root: str) -> bool:
        """Tell whether a path, or a folder between it and `root`, is excluded.

        `root` is the folder that was searched. Names above it are ignored, so that `*test*` does not
        match everything in `/home/tester/corpus`.
        """
        if not self._patterns:
            return False
        path = without_query(path)
        parts, depth = _parts(path), len(_parts(root))
        found = [typed for typed, pattern in self._patterns if _matches(pattern, parts, depth)]
        for typed in found:
            self.unused.pop(typed, None)
            self.left_out[path] = None
        return bool(found)


def _goes_with_card(path: str, cards: set[str]) -> bool:
    """Tell whether a file is a picture below a dataset's README, or a script beside it."""
    if path.lower().endswith(_PICTURES):
        return any(path.startswith(f"{folder}/") for folder in cards)
    return path.endswith(_SCRIPTS) and os.path.dirname(path) in cards


def _parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part not in ("", ".")]


def _matches(pattern: str, parts: list[str], depth: int) -> bool:
    wanted = _parts(pattern)
    if len(wanted) == 1:
        names = parts[depth:]
        return any(_same(name, wanted[0]) or name.partition(".")[0] == wanted[0] for name in names)
    whole = _parts(pattern if "://" in pattern else os.path.abspath(os.path.expanduser(pattern)))
    # A leading `**` must not match the names above the root.
    if wanted[:1] != ["**"] and wanted and _starts_with(parts, whole):
        return True
    first = depth if wanted[:1] == ["**"] else max(0, depth - 1)
    return bool(wanted) and any(_starts_with(parts[at:], wanted) for at in range(first, len(parts)))


def _starts_with(parts: list[str], wanted: list[str]) -> bool:
    if not wanted:
        return True
    if wanted[0] == "**":
        return any(_starts_with(parts[at:], wanted[1:]) for at in range(len(parts) + 1))
    return bool(parts) and _same(parts[0], wanted[0]) and _starts_with(parts[1:], wanted[1:])


def _same(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
