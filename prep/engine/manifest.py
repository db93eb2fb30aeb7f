"""The manifest, `<name>.prep.json`: what an artifact holds and how it was made, and the hashes that it records."""

import builtins
import contextlib
import functools
import hashlib
import io
import json
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol, TypedDict

from prep.core.errors import InputError
from prep.core.untrusted import check_nesting, stays_inside
from prep.migrations.manifests import SCHEMA, migrate
from prep.stores.files import File, Input, without_query
from prep.stores.store import FolderStore, Place, Store, open_store, sha256_of, split

WORK = ".prep"
"""The folder in `out` that holds unfinished work."""
SUFFIX = ".prep.json"
OWN_FILE = re.compile(r"[^/]+\.prep\.(json|(files|inputs)\.jsonl)")
"""The name of a manifest, or of one of its lists."""
INLINE_LIMIT = 10_000
"""Longer lists of files and inputs move to a JSON Lines file beside the manifest."""
BLOCK = 4 << 20
_MARK = "blocks-4MiB:"
_BLOCKS_AHEAD = 16


class DamagedManifest(InputError):
    """A manifest that does not parse, or says something impossible."""


@dataclass(frozen=True, slots=True)
class FileEntry:
    path: str
    """Relative to the manifest, with forward slashes."""
    bytes: int
    sha256: str
    """The file's sha256 or, if the job asked for that, a marked hash of its blocks."""
    mtime_ns: int = 0
    info: dict[str, Any] | None = None
    """What the task knows of this one file."""
    version: str | None = None
    """In an object store: the ETag, which takes the place of the time."""

    @classmethod
    def of(cls, path: Path, name: str, info: dict[str, Any] | None = None) -> "FileEntry":
        status = path.stat()
        return cls(name, status.st_size, sha256_of(path), status.st_mtime_ns, info)

    @property
    def trusted(self) -> bool:
        return self.bytes >= 0

    def to_json(self) -> dict[str, Any]:
        return {name: value for name in self.__slots__ if (value := getattr(self, name)) is not None}

    def checked(self, folder: Place, name: str | None = None) -> "FileEntry | None":
        """Return this entry with its file's present time or version, or None if that is damaged or missing."""
        return self.matching(open_store(folder).stat(name or self.path))

    def matching(self, file: File | None) -> "FileEntry | None":
        """Do the same for a file that was listed. It is hashed only if its time or version has changed."""
        if file is None or file.size != self.bytes:
            return None
        found = file.input
        if found.version == self.version if found.version else found.mtime_ns == self.mtime_ns:
            return self
        try:
            return self.stamped(file) if has_hash(file, self.sha256) else None
        except FileNotFoundError:
            return None

    def stamped(self, file: File) -> "FileEntry":
        found = file.input
        return (
            replace(self, version=found.version)
            if found.mtime_ns is None
            else replace(self, mtime_ns=found.mtime_ns)
        )


class Predecessor(TypedDict, total=False):
    created: str
    reasons: list[str]
    propagated: list[str]
    """The faults that also affect whatever was made from it."""


@dataclass(frozen=True)
class Manifest:
    path: Path
    """Where the manifest lies. It is not stored, so the folder can be moved. For a URL, use `store`."""
    task: str
    settings: dict[str, Any]
    """Every key of the task, resolved. A later request is compared with these."""
    fingerprint: str
    inputs: list[Input] = field(repr=False)
    files: list[FileEntry] = field(repr=False)
    stats: dict[str, Any] = field(repr=False)
    identity: dict[str, Any] = field(default_factory=dict)
    """The dotted keys that shape the bytes, less those at their defaults: what to type to make it."""
    selection: dict[str, Any] = field(default_factory=dict)
    """The same for the keys that only choose how much is made."""
    created: str = ""
    cwd: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of prep and of the libraries that shape the bytes."""
    ranks: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """For each rank or node of a divided job: its host, and the seconds and bytes of its share."""
    revision: int = 1
    """The revision of the task's code that wrote it."""
    replaces: Predecessor = field(default_factory=lambda: Predecessor())
    """The artifact that stood here before, if this one was built because of a correction."""
    input_hashes: list[str | None] = field(default_factory=list, repr=False)
    """The XXH3-128 of each local input, in the order of `inputs`. Empty if none was hashed."""
    tracking: dict[str, str] = field(default_factory=dict)
    """Its MLflow run: `run_id`, `experiment`, `experiment_id` and `uri`. Empty if it is not recorded."""
    typed: dict[str, Any] = field(default_factory=dict)
    """For a plugin, what to type where the stored value will not do: `task` as `package.module:TASK`, and
    keys such as sizes. It is shown in the command that rebuilds the artifact, and never imported."""
    url: str = ""
    """The folder that holds the files, if it was written to a URL or read from one."""
    read_from: Any = field(default=None, repr=False, compare=False)
    """The Store that it was read from. It is not stored."""

    @property
    def store(self) -> Store:
        """Its folder, for reading its files."""
        return self.read_from or FolderStore(self.folder)

    def distrusting(self, names: Iterable[str]) -> "Manifest":
        """Return a copy in which no file can match the entries of these names, so that they are made again."""
        wrong = set(names)
        return replace(self, files=[replace(e, bytes=-1) if e.path in wrong else e for e in self.files])

    @property
    def run_id(self) -> str | None:
        """The id of the MLflow run that recorded this artifact, if there is one."""
        return self.tracking.get("run_id")

    @property
    def pins(self) -> dict[str, str]:
        """The commit of each hub repository that it was made from, by the repository's URL."""
        return {entry.path: entry.version for entry in self.inputs if entry.role == "hub" and entry.version}

    def moved(self, path: str) -> str:
        """Return where a recorded path is now, if the project was moved as a whole. A URL stays."""
        return path if "://" in path else os.path.abspath(str(portable(path, self.cwd)))

    def replaced_since(self, time: str) -> bool:
        """Tell whether a faulty predecessor stood in this artifact's place at the given time."""
        return bool(self.replaces) and self.replaces["created"] <= time <= self.created

    @property
    def key(self) -> str:
        """An id that is unique to this artifact and survives moving its folder."""
        return hashlib.sha256(f"{self.fingerprint} {self.created}".encode()).hexdigest()[:24]

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(SUFFIX)

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def location(self) -> str:
        """The manifest's URL or absolute path."""
        return f"{self.url}/{self.path.name}" if self.url else str(self.path.absolute())

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.files)

    def as_input(self) -> Input:
        """Describe this artifact as another job's input, identified by its files' hashes."""
        version = digest([(entry.path, entry.sha256) for entry in self.files])
        location = str(self.path) if self.store.path else self.store.locate(self.path.name)
        return Input(location, "artifact", self.bytes, version=version)

    def own_names(self) -> list[str]:
        """List the manifest's own files: any long lists, then the manifest itself."""
        long = [self._list_name(key) for key in _LISTS if len(getattr(self, key)) > INLINE_LIMIT]
        return [*long, self.path.name]

    def all_names(self) -> list[str]:
        """List its files and then its own, in the order of their publication."""
        return [entry.path for entry in self.files] + self.own_names()

    def _list_name(self, key: str) -> str:
        return f"{self.name}.prep.{key}.jsonl"

    def serialise(self) -> Iterator[tuple[str, Iterable[builtins.bytes]]]:
        """Yield each of `own_names` with its content."""
        body: dict[str, Any] = {"schema": SCHEMA} | {name: getattr(self, name) for name in _STORED}
        for key in _LISTS:
            entries = body[key]
            if len(entries) > INLINE_LIMIT:
                yield self._list_name(key), ((json.dumps(e.to_json()) + "\n").encode() for e in entries)
                body[key] = {"path": self._list_name(key), "count": len(entries)}
            else:
                body[key] = [entry.to_json() for entry in entries]
        yield self.path.name, [(json.dumps(body, indent=1, allow_nan=False) + "\n").encode()]

    @classmethod
    def read(cls, location: str | Path) -> "Manifest":
        """Read the manifest at a path or URL. Raise FileNotFoundError or DamagedManifest."""
        folder, name = split(location)
        store, bare = open_store(folder), split(without_query(str(location)))[1]
        stem = bare.removesuffix("json")
        lists = [store.stat(f"{stem}{key}.jsonl") for key in _LISTS]
        return _parse(store.location, bare, store.read(name), tuple(file and file.input for file in lists))

    def _validate(self) -> None:
        """Check what the types cannot say."""
        if len(self.input_hashes) not in (0, len(self.inputs)):
            raise ValueError("its hashes do not match its inputs")
        if self.replaces and not {"created", "propagated"} <= self.replaces.keys():
            raise ValueError("what it replaces has no time or no list of faults")
        f"{self.fingerprint}{self.created}".encode()  # a lone surrogate would break `key`
        bad = [each.path for each in self.files if not (stays_inside(each.path) and can_be_path(each.path))]
        entries: list[FileEntry | Input] = [*self.files, *self.inputs]
        bad += [each.path for each in entries if not 0 <= (each.bytes or 0) < 2**64]
        if bad:
            raise ValueError(f"bad entry for {bad[0][:200]}")
        check_nesting([entry.info for entry in self.files])


def can_be_path(name: str) -> bool:
    """Tell whether a relative path is short enough, and encodable, for a file system."""
    try:
        raw = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return len(raw) <= 255 or (len(raw) <= 1024 and max(map(len, raw.split(b"/"))) <= 255)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is no finite number")
    return number


_STORED = [each.name for each in fields(Manifest) if each.name not in ("path", "read_from")]
_LISTS = "inputs", "files"


@functools.lru_cache(maxsize=2)
def _parse(folder: str, name: str, content: bytes, lists: object) -> Manifest:
    """Parse a manifest. Cached, since a job reads its manifest several times and a long one takes seconds."""
    import msgspec  # not needed at start-up

    store = open_store(folder)
    path = (store.path or Path(str(store))) / name
    shown = path if store.path else f"{store}/{name}"
    try:
        body = json.loads(content, parse_float=_finite, parse_constant=_finite)
        check_nesting(body)
        if body["schema"] > SCHEMA:
            raise InputError(f"{shown} has schema {body['schema']}, from a newer prep. Upgrade to read it.")
        body = migrate(body) | {key: _entries(store, body[key]) for key in _LISTS}
        body |= (
            {"path": path, "read_from": None}
            if store.path
            else {"path": path, "read_from": store, "url": str(store)}
        )
        manifest = msgspec.convert(body, Manifest)
        manifest._validate()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedManifest(f"The manifest {shown} is damaged ({error!r}).") from None
    return manifest


def _entries(store: Store, stored: Any) -> list[Any]:
    if isinstance(stored, list):
        return stored
    if not (stays_inside(name := stored["path"]) and can_be_path(name) and store.stat(name)):
        raise ValueError(f"its list {name[:200]} is missing")
    entries = list(map(json.loads, io.BytesIO(store.read(name))))
    if len(entries) != stored["count"]:
        raise ValueError(f"{name} has {len(entries)} entries, not {stored['count']}")
    return entries


def manifests_in(folder: Place) -> list[Manifest]:
    """List the readable manifests that lie directly in a folder."""
    store, found, names = open_store(folder), [], list[str]()
    with contextlib.suppress(PermissionError):  # its files may be readable although it cannot be listed
        names = store.listdir()[0]
    for name in names:
        if name.endswith(SUFFIX):
            with contextlib.suppress(DamagedManifest, FileNotFoundError):
                found.append(Manifest.read(store.locate(name)))
    return found


def intact(
    manifest: Manifest, check: Callable[[FileEntry], FileEntry | None] | None = None
) -> Manifest | None:
    """Return the manifest with its files' present times, or None if one is damaged or missing."""
    files, store = [], manifest.store
    for entry in manifest.files:
        if (checked := check(entry) if check else entry.checked(store)) is None:
            return None
        files.append(checked)
    return manifest if files == manifest.files else replace(manifest, files=files)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def portable(value: Any, cwd: str | None = None) -> Any:
    """Return JSON data with the paths below `cwd` made relative."""
    base = os.getcwd() if cwd is None else cwd
    if isinstance(value, dict):
        return {name: portable(item, base) for name, item in value.items()}
    if isinstance(value, list):
        return [portable(item, base) for item in value]
    if base and isinstance(value, str) and (value + os.sep).startswith(base + os.sep):
        return value[len(base) + 1 :] or "."
    return value


def same(ours: Any, theirs: Any, their_cwd: str) -> bool:
    """Compare JSON data, with its paths either absolute or relative to each run's working folder."""
    return bool(ours == theirs or portable(ours) == portable(theirs, their_cwd))


class Hash(Protocol):
    def update(self, data: Any, /) -> None: ...

    def hexdigest(self) -> str: ...


class BlockHash:
    """The sha256 of the joined sha256 digests of a file's blocks. A file of one block has its plain sha256.

    With a `pool`, blocks are hashed there, and data must not change after `update`.
    """

    def __init__(self, pool: Executor | None = None) -> None:
        self._pool, self._size = pool, 0
        self._digests, self._pending = bytearray(), deque[Future[bytes]]()
        self._last, self._unhashed = hashlib.sha256(), list[memoryview]()
        """The last block: the hash of its start, and the rest of it."""

    def update(self, data: Any, /) -> None:
        view = memoryview(data).cast("B")
        while view:
            if self._size and not self._size % BLOCK:
                self._end_block()
            head, view = view[: (room := BLOCK - self._size % BLOCK)], view[room:]
            self._size += len(head)
            if self._pool:
                self._unhashed.append(head)
            else:
                self._last.update(head)

    def hexdigest(self) -> str:
        return self.joined(self.blocks())

    def blocks(self) -> bytes:
        """Return the joined digests of the blocks so far."""
        last, self._unhashed = _digest(self._last, self._unhashed), []
        self._collect(0)
        return bytes(self._digests) + last

    @staticmethod
    def joined(blocks: bytes) -> str:
        """Return a file's hash from its blocks' digests, which several machines may have computed."""
        return blocks.hex() if len(blocks) == 32 else _MARK + hashlib.sha256(blocks).hexdigest()

    def _end_block(self) -> None:
        if self._pool:
            self._pending.append(self._pool.submit(_digest, self._last, self._unhashed))
            self._collect(_BLOCKS_AHEAD)
        else:
            self._digests += self._last.digest()
        self._last, self._unhashed = hashlib.sha256(), []

    def _collect(self, ahead: int) -> None:
        while len(self._pending) > ahead:
            self._digests += self._pending.popleft().result()


def _digest(state: "hashlib._Hash", views: Sequence[bytes | memoryview]) -> bytes:
    for view in views:
        state.update(view)
    return state.digest()


def hash_like(recorded: str) -> Hash:
    """Start a hash of the same kind as a recorded one."""
    return BlockHash() if recorded.startswith(_MARK) else hashlib.sha256()


def has_hash(file: File, recorded: str) -> bool:
    """Tell whether a file has the recorded hash, of either kind."""
    state = hash_like(recorded)
    for data in file.blocks(0, file.size):
        state.update(data)
    return state.hexdigest() == recorded
