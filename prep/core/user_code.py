"""Imports what the user names as `package.module:attribute`, hashes its files, and describes its errors."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from prep.core.errors import one_line

REFERENCE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*:[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)

_added_folders: set[str] = set()


def search_working_folder() -> None:
    """Let imports find modules in the working folder, and no longer in an earlier one."""
    folder = os.getcwd()
    for earlier in (_added_folders - {folder}).intersection(sys.path):
        sys.path.remove(earlier)
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that no file there can hide a library
        _added_folders.add(folder)


def import_attribute(module: str, attribute: str) -> Any:
    return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))


def is_library(path: str) -> bool:
    """Tell whether a file was put there by an installer."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def describe_error(error: BaseException) -> str:
    """Give an error's type and message, and the last line of its traceback that is the user's."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in {"prep", *sys.stdlib_module_names}
    ]
    # Compiled libraries add frames whose files do not exist.
    own = [(path, line) for path, line in places if os.path.exists(path) and not is_library(path)]
    where = "\nIt was raised in {}, line {}.".format(*(own or places)[-1]) if places else ""
    return f"{type(error).__name__}: {one_line(error)}{where}"


class Source(NamedTuple):
    module: str
    path: str
    sha256: str

    @property
    def relative_path(self) -> str:
        """Its path below a folder of `sys.path`."""
        path = Path(self.path)
        return "/".join(path.parts[-1 - self.module.count(".") - (path.stem == "__init__") :])

    @property
    def is_installed(self) -> bool:
        return _must_stay(self.module) or is_library(self.path)


def own_sources(module: str) -> list[Source]:
    """List a module, its parent packages and what they import of the user's code, by name. Nothing is run."""
    importlib.invalidate_caches()
    home = module.partition(".")[0]
    sources, seen, waiting = [], set(), [module]
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        if not (name == module or _is_own(top, home)):
            continue
        waiting.append(name.rpartition(".")[0])
        if path := _file_of(name):
            content = Path(path).read_bytes()
            sources.append(Source(name, path, hashlib.sha256(content).hexdigest()))
            if path.endswith(".py"):
                package = name if Path(path).stem == "__init__" else name.rpartition(".")[0]
                waiting.extend(_imported_names(content, package))
    return sorted(sources)


def use_current_sources(sources: Sequence[Source]) -> None:
    """Make later imports compile these files, and forget the modules if they may hold other code."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    ours = [each for each in sources if each.path.endswith(".py") and not _must_stay(each.module)]
    _FINDER.paths.update({each.module: each.path for each in ours})
    if not all(_is_current(each) for each in ours if each.module in sys.modules):
        packages = {each.module.partition(".")[0] for each in ours}
        for name, loaded in list(sys.modules.items()):
            is_python = (getattr(loaded, "__file__", None) or ".py").endswith(".py")
            if name.partition(".")[0] in packages and is_python:  # an extension cannot be loaded twice
                del sys.modules[name]


def _must_stay(module: str) -> bool:
    return module.partition(".")[0] in {"prep", "__main__", *sys.stdlib_module_names}


def _is_current(source: Source) -> bool:
    loader = getattr(sys.modules[source.module], "__loader__", None)
    return isinstance(loader, _SourceLoader) and (loader.path, loader.sha256) == (source.path, source.sha256)


def _is_own(top: str, home: str) -> bool:
    """Tell whether a top-level name is the user's code rather than Python, prep or an installed library."""
    if _must_stay(top) or not (spec := _find(top)):
        return False
    places = list(spec.submodule_search_locations or filter(None, [spec.has_location and spec.origin]))
    return top == home or any(not _is_installed(str(place)) for place in places)


def _is_installed(place: str) -> bool:
    folder = Path(place).absolute().parent  # `pip install --target` fills a folder of any name
    return folder != Path.cwd() and (is_library(place) or any(folder.glob("*.dist-info")))


def _file_of(name: str) -> str | None:
    if name == "__main__":
        path = getattr(sys.modules[name], "__file__", None)
    else:
        path = spec.origin if (spec := _find(name)) and spec.has_location else None
    return os.path.abspath(path) if path else None


def _find(name: str) -> ModuleSpec | None:
    """Find a module. `importlib.util.find_spec` would run its parents, and trust what is already imported."""
    top, *rest = name.split(".")
    spec = _ask_finders(top, None)
    for part in rest:
        if not (spec and spec.submodule_search_locations):
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec


def _ask_finders(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = (each for each in sys.meta_path if each is not _FINDER and hasattr(each, "find_spec"))
    return next(filter(None, (each.find_spec(name, path) for each in others)), None)


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Yield each name that may be a module, from the import statements anywhere in a file."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will report that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{base}.{alias.name}" for alias in node.names)


class _SourceLoader(SourceFileLoader):
    """Ignores `.pyc` files, which look current after an edit of the same size within the same second."""

    sha256 = ""

    def get_code(self, fullname: str) -> CodeType:
        content = self.get_data(self.path)
        self.sha256 = hashlib.sha256(content).hexdigest()
        return compile(content, self.path, "exec", dont_inherit=True)


class _SourceFinder:
    """Stays installed, since a function may import its helpers only when it is called."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = _ask_finders(name, path) if name in self.paths else None
        if not (spec and spec.origin and os.path.abspath(spec.origin) == self.paths[name]):
            return None
        spec.loader = _SourceLoader(name, self.paths[name])
        return spec


_FINDER = _SourceFinder()
