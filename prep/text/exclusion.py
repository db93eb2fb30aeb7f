"""Accounts for the files of a source that are not read: excluded, known not to matter, unknown, or held out.

A test or validation split is told from the names of its files.
"""

import fnmatch
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from prep.core.errors import InputError, SettingsError
from prep.core.secrets import redact
from prep.core.untrusted import printable, some
from prep.engine.manifest import portable
from prep.stores.files import without_query
from prep.text.formats import is_code, is_markup
from prep.text.source import SourceFile

_MOST_BRACES, _MOST_EXPANSIONS = 64, 100_000


def expand_braces(pattern: str) -> list[str]:
    """List the distinct expansions of `{a,b}` and `{00..12}`, in a shell's order."""
    if "{" not in pattern:
        return [pattern]
    import bracex

    with suppress(bracex.ExpansionLimitException):
        if pattern.count("{") <= _MOST_BRACES:
            # A backslash is part of a name, and no escape.
            expanded = bracex.iexpand(
                pattern.replace("\\", "\\\\"), limit=_MOST_EXPANSIONS, return_empty=True
            )
            return list(dict.fromkeys(expanded))
    raise SettingsError(
        f"{printable(redact(pattern))} has over {_MOST_BRACES} braces or {_MOST_EXPANSIONS:,} expansions. Use a glob."
    )


def expand_path(path: str) -> tuple[str, list[str]]:
    """Return the fixed start of a path or URL, and all its expansions.

    The part of a local path that exists is never a pattern, and neither is a URL's query.
    """
    if "{" not in path or os.path.lexists(path):
        return path, [path]
    start, end = 0, len(without_query(path))
    while (slash := path.find("/", start)) >= 0 and os.path.isdir(path[: slash + 1]):
        start = slash + 1
    found = [path[:start] + each + path[end:] for each in expand_braces(path[start:end])]
    return path[:start] + path[start:end].partition("{")[0], found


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
        parts, depth = _path_parts(path), len(_path_parts(root))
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


def _path_parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part not in ("", ".")]


def _matches(pattern: str, parts: list[str], depth: int) -> bool:
    wanted = _path_parts(pattern)
    if len(wanted) == 1:
        names = parts[depth:]
        return any(_same(name, wanted[0]) or name.partition(".")[0] == wanted[0] for name in names)
    whole = _path_parts(pattern if "://" in pattern else os.path.abspath(os.path.expanduser(pattern)))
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


_SPLITS = {
    "train": "train|training",
    "test": "test[ab]?|tst|testing|eval|evaluation|devtest|testdev|newstest|h[eo]ld[-_ ]?out",
    "validation": "validation|valid|val|dev|newsdev",
}
_WORD = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=[a-z])(?=Train|Test|Valid))(?i:(?:"
    + "|".join(f"(?P<{split}>{words})" for split, words in _SPLITS.items())
    + r")(?:set|data|split)?)(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z][a-z]))"
)
_FILLER = re.compile(r"(?i)set|data|split|part|shard|chunk|text|docs|of|v\d|[\W\d_]")
_TESTS = re.compile(r"(?i)(?<![a-z])(test(s|ing|data)?|specs?|fixtures)(?![a-z])")
_REVISION = re.compile(r"^(hf://[^@]*)@(?:refs/(?:convert|pr)/)?[^/]+")
_PROJECT_FILES = (
    *("pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod", "pom.xml"),
    *("build.gradle", "CMakeLists.txt", "Gemfile", "composer.json"),
)
_LARGE_TEXT = 1 << 20
"""A text file of this size is taken for a collection, whose name is no document's title."""


def splits_in(name: str) -> set[str]:
    """Return the splits that a name mentions, of `train`, `test` and `validation`."""
    return {str(word.lastgroup) for word in _WORD.finditer(name)}


def unnamed_held_out(files: Sequence[SourceFile], paths: Sequence[str], rows: bool = False) -> list[str]:
    """List the held-out files that lie beside other data, and that none of the user's `paths` names.

    `rows` says that plain text is divided into rows, so that a file is no single document.
    """
    named = _Named(paths)
    places = [_plain(file.path) for file in files]
    above = os.path.commonprefix([*named.patterns, *places]).rfind("/") + 1  # noqa: RUF071
    if not any(splits_in(place[above:]) - {"train"} for place in places):
        return []
    trees: dict[str, dict[str, SourceFile]] = defaultdict(dict)
    for place, file in zip(places, files, strict=True):
        root = named.root(place)
        trees[root][place[len(root) + 1 :]] = file
    held_out = []
    for root, below in trees.items():
        if "" in below:  # a file that the user named
            continue
        tree = _Tree(root, below, rows)
        held_out += [(root, name, splits) for name in below if (splits := tree.held_out_splits(name))]
    if len(held_out) == sum(map(len, trees.values())):
        return []
    return [
        trees[root][name].path for root, name, splits in held_out if splits - named.splits(f"{root}/{name}")
    ]


def exclusion_for(paths: Sequence[str]) -> str:
    """Suggest a value of `dataset.exclude` for these held-out files."""
    patterns: dict[str, None] = {}
    for parts in (without_query(path).split("/") for path in paths):
        part = next(part for part in reversed(parts) if splits_in(part) - {"train"})
        patterns[re.sub(r"\d+", "*", part)] = None
    return ",".join(list(patterns)[:5])


def _plain(path: str) -> str:
    return _REVISION.sub(r"\1", without_query(path)).rstrip("/")


class _Named:
    """The paths that the user gave, each divided into its fixed start and the pattern below that."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.patterns: dict[str, list[str]] = defaultdict(list)
        for path in (_plain(each) for typed in paths for each in expand_path(typed)[1]):
            self.patterns[path].append("")
            for magic in re.finditer(r"[*?\[]", path):  # a folder may have such a name, so try each
                cut = path.rfind("/", 0, magic.start())
                self.patterns[path[:cut]].append(path[cut + 1 :].replace("**/", "*"))

    def root(self, path: str) -> str:
        """Return the longest part of a file's path that the user spelled out."""
        return next((root for root, _ in self._leading(path)), path)

    def splits(self, path: str) -> set[str]:
        """Return the splits that the globs which lead to a file mention, as `*/test-*` does."""
        return splits_in("/".join(pattern for _, pattern in self._leading(path)))

    def _leading(self, path: str) -> Iterator[tuple[str, str]]:
        root = path
        while root:
            name = path[len(root) + 1 :]
            for pattern in self.patterns.get(root, ()):
                if not pattern or any(fnmatch.fnmatchcase(name, each) for each in (pattern, f"{pattern}/*")):
                    yield root, pattern
            root = root.rpartition("/")[0]


class _Tree:
    """The files below one folder.

    In the path of a table, any mention of a split counts, as it does for `datasets`. A document's name may be a
    title, such as `the_turing_test.txt`, and in a tree of code `test` means something else.
    """

    def __init__(self, root: str, files: dict[str, SourceFile], rows: bool) -> None:
        self._files, self._rows = files, rows
        self._is_code = 3 * sum(map(is_code, files)) > len(files)
        self._is_project = self._is_code or any(os.path.exists(f"{root}/{n}") for n in _PROJECT_FILES)
        tops = [splits_in(top) if "/" in name else set() for name in files for top in name.split("/")[:1]]
        self._only_splits = all(tops) and {"train"} in tops
        self._entries: dict[str, set[str]] = defaultdict(set)
        for name in files:
            while name:
                name, _, entry = name.rpartition("/")
                self._entries[name].add(entry)
        self._shapes = functools.cache(self._shapes_in)

    def held_out_splits(self, name: str) -> set[str]:
        parts, found = name.split("/"), set[str]()
        for depth, part in enumerate(parts):
            if not (splits := splits_in(part)):
                continue
            if splits == {"train"}:  # as in val_Latn/train, where val is a language
                found &= {split for above in parts[:depth] if _is_bare(above) for split in splits_in(above)}
            elif self._is_split(name, "/".join(parts[:depth]), part, depth == len(parts) - 1):
                found |= splits - {"train"}
        return found

    def _is_split(self, name: str, folder: str, part: str, is_file: bool) -> bool:
        file = self._files[name]
        if self._only_splits and not folder:
            return True
        if is_code(name) or (self._is_code and (not is_file or _TESTS.search(folder))):
            return False
        if file.is_table or self._rows or self._has_twin(folder, part):
            return True
        is_page = self._is_project or is_markup(name)  # whose `testing.md` and `dev/` are chapters
        if is_page and not (is_file and file.size >= _LARGE_TEXT):
            return False
        dotted = is_file and any(_WORD.fullmatch(each) for each in part.split(".")[1:])
        return _is_bare(part) or dotted or file.size >= _LARGE_TEXT

    def _has_twin(self, folder: str, part: str) -> bool:
        """Tell whether `a-test.txt` lies beside `a-train.txt` or, outside a project, beside `a.txt`."""
        shapes = self._shapes(folder)
        return _shape(_WORD.sub("train", part)) in shapes or (
            not self._is_project and _shape(_WORD.sub("", part)) in shapes
        )

    def _shapes_in(self, folder: str) -> set[str]:
        others = (entry for entry in self._entries[folder] if splits_in(entry) <= {"train"})
        return {_shape(_WORD.sub("train", entry)) for entry in others}


def _shape(name: str) -> str:
    return re.sub(r"[\W\d_]+", "", name).lower()


def _is_bare(name: str) -> bool:
    """Tell whether a name, less its extensions, says nothing but a split and numbers."""
    stem = name.partition(".")[0]
    return bool(splits_in(stem)) and not _FILLER.sub("", _WORD.sub("", stem))
