"""Tells from their names which files of a source are a test or validation split that the user did not ask for."""

import fnmatch
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prep.stores.files import without_query
from prep.text.braces import expand_path
from prep.text.formats import extensions, is_code
from prep.text.source import SourceFile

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
_MANUALS = ("md", "markdown", "rst")
"""Their `testing.md` and `dev/` are chapters."""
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
        is_page = self._is_project or extensions(name)[0] in _MANUALS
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
