"""One interface to a checkpoint's files, whether they are in a local folder, at a URL or in a hub repository."""

import copy
import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from prep.core.errors import InputError, InputUnavailable
from prep.core.secrets import redact
from prep.core.signatures import identify_file
from prep.core.untrusted import check_nesting, printable
from prep.stores.files import Fetch, File, Input, RemoteFile, is_http, read_exactly
from prep.stores.hub import HubModel
from prep.stores.store import Place, open_store

_JSON_LIMIT = 100_000_000
_PAGE = 4 << 20
_PAGES_AHEAD = 3
_PAGES_KEPT = 48

Reader = Callable[[int, int], bytes]


@dataclass(frozen=True, eq=False)
class Blob:
    """One file. `shown` is its name in messages."""

    shown: str
    size: int
    input: Input
    reader: Reader
    remote: Reader | None = None
    """For a file on a server: reads a range and nothing more, where `reader` fetches ahead or downloads it all."""

    @classmethod
    def of(cls, file: Path | File) -> "Blob":
        if isinstance(file, RemoteFile):
            return cls(
                redact(file.url), file.size, file.input, functools.partial(_PAGES.read, file), file.read
            )
        found = Input.of_file(file) if isinstance(file, Path) else file.input
        return cls(found.path, found.bytes or 0, found, functools.partial(read_exactly, found.path))

    def peek(self, start: int, length: int) -> bytes:
        """Read a range, cut at the end of the file, without downloading any more. For headers."""
        length = max(0, min(length, self.size - start))
        return (self.remote or self.reader)(start, length) if length else b""

    def read(self, start: int, length: int) -> bytes:
        """Read a range that the file is known to contain."""
        return self.reader(start, length) if length else b""


class _Pages:
    """The ranges of remote files that were read last. A request for each batch of a tensor would be mostly waiting."""

    def __init__(self) -> None:
        self._lock, self._kept = threading.Lock(), OrderedDict[tuple[int, int], tuple[RemoteFile, Fetch]]()

    def read(self, file: RemoteFile, start: int, length: int) -> bytes:
        end = start + length
        fetches = (self._page(file, number) for number in range(start // _PAGE, -(-end // _PAGE)))
        return b"".join(f.call.result()[max(0, start - f.start) : end - f.start] for f in fetches)

    def _page(self, file: RemoteFile, number: int) -> Fetch:
        """Fetch a page, and as many after it as were read just before it."""
        with self._lock:
            ahead = sum((id(file), number - back) in self._kept for back in range(1, _PAGES_AHEAD + 1))
            for each in range(number, min(number + ahead + 1, -(-file.size // _PAGE))):
                if (key := (id(file), each)) not in self._kept:
                    self._kept[key] = file, file.fetch(each * _PAGE, _PAGE)  # which keeps the id taken
                self._kept.move_to_end(key)
            while len(self._kept) > _PAGES_KEPT:
                self._kept.popitem(last=False)
            return self._kept[id(file), number][1]


_PAGES = _Pages()


def rewritten(old: Blob, body: Mapping[str, Any]) -> Blob:
    """Return a JSON file with new content, which still counts the old one as its input."""
    return with_content(old, json.dumps(body, indent=2).encode() + b"\n")


def with_content(old: Blob, content: bytes) -> Blob:
    return Blob(old.shown, len(content), old.input, lambda start, length: content[start : start + length])


class Folder(Protocol):
    """`shown` is its name in messages."""

    shown: str
    names: list[str]
    """The files directly in it."""
    subfolders: list[str]

    def blob(self, name: str) -> Blob | None: ...
    def subfolder(self, name: str) -> "Folder": ...


class StoreFolder:
    """A folder on this machine or at a URL. A web server lists nothing, so its `names` are those `named`."""

    def __init__(self, place: Place, named: Mapping[str, File] = {}) -> None:
        self.store = open_store(place)
        self.shown, self._blobs = str(self.store), {name: Blob.of(file) for name, file in named.items()}
        names, self.subfolders = self.store.listdir()
        self.names = names or list(named)

    def subfolder(self, name: str) -> "StoreFolder":
        return StoreFolder(self.store.at(name))

    def blob(self, name: str) -> Blob | None:
        # A web server is not asked for optional configs: many answer 403 for a file that they lack.
        is_asked = self.store.path or (is_http(self.store.location) and not name.endswith(".json"))
        may_exist = is_asked or name in self.names or name.partition("/")[0] in self.subfolders
        if name not in self._blobs and may_exist and (file := self.store.stat(name)):
            self._blobs[name] = Blob.of(file)
        return self._blobs.get(name)


class HubFolder:
    """A folder of a hub model. Headers are read by range requests, and whole files through the cache."""

    def __init__(self, repo: str, pins: Mapping[str, str], needed: Sequence[str]) -> None:
        self._model = HubModel.latest(repo, pins, *needed)
        self._paths = self._model.paths()
        self._enter("")

    def _enter(self, prefix: str) -> None:
        self._prefix, self.shown = prefix, f"{self._model.name}/{prefix}".rstrip("/")
        below = [path.removeprefix(prefix) for path in self._paths if path.startswith(prefix)]
        self.names = sorted(path for path in below if "/" not in path)
        self.subfolders = sorted({path.partition("/")[0] for path in below if "/" in path})

    def subfolder(self, name: str) -> "HubFolder":
        folder = copy.copy(self)
        folder._enter(f"{self._prefix}{name}/")
        return folder

    def blob(self, name: str) -> Blob | None:
        model, shown, name = self._model, f"{self.shown}/{name}", self._prefix + name
        if (path := model.folder / name).is_file():
            return Blob(shown, path.stat().st_size, model.input, functools.partial(read_exactly, str(path)))
        if (remote := model.listing.get(name)) is None:
            return None
        download = functools.cache(lambda: str(model.file(name)))
        return Blob(
            shown, remote.size, model.input, lambda *span: read_exactly(download(), *span), remote.read
        )


def required_blob(folder: Folder, name: str) -> Blob:
    """Return a file that the folder lists. Raise InputUnavailable if it cannot be opened."""
    if (blob := folder.blob(name)) is None:
        raise InputUnavailable(f"{folder.shown}/{printable(name)} is a broken link, or was deleted.")
    return blob


def read_json(blob: Blob, kind: type = dict) -> Any:
    """Parse a file as JSON. Raise InputError unless its top level is of type `kind`."""
    if blob.size > _JSON_LIMIT:
        raise InputError(
            f"{blob.shown} takes {blob.size:,} bytes; the limit for an index or a config is 100 MB."
        )
    content = blob.peek(0, blob.size)
    try:
        if isinstance(body := json.loads(content), kind):
            check_nesting(body)
            return body
        cause = f"no JSON {'object' if kind is dict else 'list'}"
    except (ValueError, RecursionError) as error:
        named = None if content.lstrip().startswith(b"{") else identify_file(content[:64])
        cause = named or f"cut off or not valid JSON ({error})"
    raise InputError(f"{blob.shown} is {cause}.")
