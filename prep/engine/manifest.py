"""The manifest, `<name>.prep.json`: what an artifact holds and how it was made."""

import builtins
import functools
import hashlib
import json
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from prep.core.errors import InputError
from prep.core.names import stays_inside
from prep.core.nesting import check_nesting
from prep.migrations.manifests import SCHEMA, migrate
from prep.stores.files import Input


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


def setting_differences(ours: dict[str, Any], theirs: dict[str, Any], their_cwd: str) -> dict[str, str]:
    """Map each key whose value differs from an earlier run's to a description of the change."""

    def value(settings: dict[str, Any], name: str) -> str:
        return "unset" if settings.get(name) is None else json.dumps(settings[name], ensure_ascii=False)

    return {
        name: f"{name} was {value(theirs, name)} and is now {value(ours, name)}"
        for name in sorted(ours.keys() | theirs.keys())
        if not same(ours.get(name), theirs.get(name), their_cwd)
    }


BLOCK = 4 << 20
_MARK = "blocks-4MiB:"
_BLOCKS_AHEAD = 16


class Hash(Protocol):
    def update(self, data: Any, /) -> None: ...

    def hexdigest(self) -> str: ...


class BlockHash:
    """The sha256 of the joined sha256 digests of a file's blocks. A file of one block has its plain sha256.

    With a `pool`, blocks are hashed there, and data must not change after `update`.
    """

    def __init__(self, pool: Executor | None = None) -> None:
        self._pool, self._size = pool, 0
        self._digests, self._pending = hashlib.sha256(), deque[Future[bytes]]()
        self._last, self._unhashed = hashlib.sha256(), list[memoryview]()
        """The last block: the hash of its start, and the rest of it."""

    def update(self, data: Any, /) -> None:
        view = memoryview(data).cast("B")
        while view:
            if self._size and not self._size % BLOCK:
                self._end_block()
            piece, view = view[: (room := BLOCK - self._size % BLOCK)], view[room:]
            self._size += len(piece)
            if self._pool:
                self._unhashed.append(piece)
            else:
                self._last.update(piece)

    def hexdigest(self) -> str:
        last, self._unhashed = _digest(self._last, self._unhashed), []
        if self._size <= BLOCK:
            return last.hex()
        self._collect(0)
        return _MARK + _digest(self._digests.copy(), [last]).hex()

    def _end_block(self) -> None:
        if self._pool:
            self._pending.append(self._pool.submit(_digest, self._last, self._unhashed))
            self._collect(_BLOCKS_AHEAD)
        else:
            self._digests.update(self._last.digest())
        self._last, self._unhashed = hashlib.sha256(), []

    def _collect(self, ahead: int) -> None:
        while len(self._pending) > ahead:
            self._digests.update(self._pending.popleft().result())


def _digest(state: "hashlib._Hash", pieces: Sequence[bytes | memoryview]) -> bytes:
    for piece in pieces:
        state.update(piece)
    return state.digest()


def hash_like(recorded: str) -> Hash:
    """Start a hash of the same kind as a recorded one."""
    return BlockHash() if recorded.startswith(_MARK) else hashlib.sha256()


def has_hash(path: Path, recorded: str) -> bool:
    """Tell whether a file has the recorded hash, of either kind."""
    state, buffer = hash_like(recorded), memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest() == recorded


WORK = ".prep"
"""The folder in `out` that holds unfinished work."""
SUFFIX = ".prep.json"
OWN_FILE = re.compile(r"[^/]+\.prep\.(json|(files|inputs)\.jsonl)")
"""The name of a manifest, or of one of its lists."""
INLINE_LIMIT = 10_000
"""Longer lists of files and inputs move to a JSON Lines file beside the manifest."""


class DamagedManifest(InputError):
    """A manifest that does not parse, or says something impossible."""


@dataclass(frozen=True, slots=True)
class FileEntry:
    path: str
    """Relative to the manifest, with forward slashes."""
    bytes: int
    sha256: str
    """The file's sha256 or, if the job asked for that, a marked hash of its blocks. See `hashes.py`."""
    mtime_ns: int = 0
    info: dict[str, Any] | None = None
    """What the task knows of this one file."""
    version: str | None = None
    """In an object store: the ETag, which takes the place of the time."""

    @property
    def trusted(self) -> bool:
        return self.bytes >= 0

    def to_json(self) -> dict[str, Any]:
        return {name: value for name in self.__slots__ if (value := getattr(self, name)) is not None}

    def checked(self, folder: Path, name: str | None = None) -> "FileEntry | None":
        """Return this entry with the file's present time, or None if it is damaged. Hash only if the time changed."""
        path = os.path.join(folder, name or self.path)
        try:
            status = os.stat(path)
            if status.st_size != self.bytes:
                return None
            if status.st_mtime_ns == self.mtime_ns:
                return self
            intact = has_hash(Path(path), self.sha256)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        return replace(self, mtime_ns=status.st_mtime_ns) if intact else None


@dataclass(frozen=True)
class Manifest:
    path: Path
    """Where the manifest lies. It is not stored, so the folder can be moved."""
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
    """For each rank of a divided job: its host, and the seconds and bytes of its share."""
    revision: int = 1
    """The revision of the task's code that wrote it."""
    replaces: dict[str, Any] = field(default_factory=dict)
    """Set if it was rebuilt because of a correction: when its predecessor was `created`, the `reasons`,
    and those faults that `propagated` to whatever was made from the predecessor."""

    input_hashes: list[str | None] = field(default_factory=list, repr=False)
    """The XXH3-128 of each local input, in the order of `inputs`. Empty if none was hashed."""
    tracking: dict[str, str] = field(default_factory=dict)
    """Its MLflow run: `run_id`, `experiment`, `experiment_id` and `uri`. Empty if it is not recorded."""
    typed: dict[str, Any] = field(default_factory=dict)
    """For a plugin, what to type where the stored value will not do: `task` as `package.module:TASK`, and
    keys such as sizes. It is shown in the command that rebuilds the artifact, and never imported."""
    url: str = ""
    """The folder that holds the files, if it was written to a URL. `path` is then a local copy of the manifest."""

    def distrusting(self, names: Iterable[str]) -> "Manifest":
        """Return a copy in which no file can match the entries of these names, so that they are made again."""
        wrong = set(names)
        return replace(self, files=[replace(e, bytes=-1) if e.path in wrong else e for e in self.files])

    @property
    def run_id(self) -> str | None:
        """The id of the MLflow run that recorded this artifact, if there is one."""
        return self.tracking.get("run_id")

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
        listing = json.dumps([(entry.path, entry.sha256) for entry in self.files])
        return Input(
            str(self.path), "artifact", self.bytes, version=hashlib.sha256(listing.encode()).hexdigest()
        )

    def own_names(self) -> list[str]:
        """List the manifest's own files: any long lists, then the manifest itself."""
        long = [self._list_name(key) for key in _LISTS if len(getattr(self, key)) > INLINE_LIMIT]
        return [*long, self.path.name]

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
    def read(cls, path: Path) -> "Manifest":
        content = path.read_bytes()
        lists = [each.stat() for key in _LISTS if (each := path.with_suffix(f".{key}.jsonl")).exists()]
        return _parse(path, content, tuple((each.st_size, each.st_mtime_ns) for each in lists))

    def _validate(self) -> None:
        tables = self.settings, self.typed, self.stats, self.identity, self.selection, self.versions
        texts = (
            self.task,
            self.fingerprint,
            self.created,
            self.cwd,
            self.url,
            *(entry.path for entry in self.inputs),
        )
        if not all(isinstance(t, dict) for t in tables) or not all(isinstance(t, str) for t in texts):
            raise TypeError("a field has the wrong type")
        if not (isinstance(self.ranks, list) and all(isinstance(rank, dict) for rank in self.ranks)):
            raise TypeError("its ranks are no list of tables")
        if not (isinstance(self.input_hashes, list) and len(self.input_hashes) in (0, len(self.inputs))):
            raise TypeError("its hashes do not match its inputs")
        if not (isinstance(self.tracking, dict) and all(isinstance(v, str) for v in self.tracking.values())):
            raise TypeError("its tracking is not a table of strings")
        if type(self.revision) is not int or not isinstance(self.replaces, dict):
            raise TypeError("its revision is no number, or what it replaces is no table")
        if self.replaces and not (
            isinstance(self.replaces["created"], str) and isinstance(self.replaces["propagated"], list)
        ):
            raise TypeError("what it replaces has no time or no list of faults")
        f"{self.fingerprint}{self.created}".encode()  # a lone surrogate would break `key`
        for entry in self.files:
            if not (
                stays_inside(entry.path)
                and can_be_path(entry.path)
                and _is_size(entry.bytes)
                and isinstance(entry.sha256, str)
                and isinstance(entry.mtime_ns, int)
                and (entry.info is None or isinstance(entry.info, dict))
            ):
                raise ValueError(f"bad entry for {entry.path[:200]}")
        for source in self.inputs:
            if not (
                isinstance(source.role, str)
                and (source.bytes is None or _is_size(source.bytes))
                and (source.mtime_ns is None or isinstance(source.mtime_ns, int))
                and (source.version is None or isinstance(source.version, str))
            ):
                raise ValueError(f"bad entry for {source.path[:200]}")
        check_nesting([entry.info for entry in self.files])


def can_be_path(name: str) -> bool:
    """Tell whether a relative path is short enough, and encodable, for a file system."""
    try:
        raw = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return len(raw) <= 255 or (len(raw) <= 1024 and max(map(len, raw.split(b"/"))) <= 255)


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 2**64


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is no finite number")
    return number


_STORED = [f.name for f in fields(Manifest) if f.name != "path"]
_LISTS: dict[str, type[Input | FileEntry]] = {"inputs": Input, "files": FileEntry}


@functools.lru_cache(maxsize=2)
def _parse(path: Path, content: bytes, lists: object) -> Manifest:
    """Parse a manifest. Cached, since a job reads its manifest several times and a long one takes seconds."""
    try:
        body = json.loads(content, parse_float=_finite, parse_constant=_finite)
        check_nesting(body)
        if body["schema"] > SCHEMA:
            raise InputError(f"{path} has schema {body['schema']}, from a newer prep. Upgrade to read it.")
        body = migrate(body)
        for key, entry_type in _LISTS.items():
            body[key] = [entry_type(**entry) for entry in _entries(path.parent, body[key])]
        manifest = Manifest(path, **{name: body[name] for name in _STORED if name in body})
        manifest._validate()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedManifest(f"The manifest {path} is damaged ({error!r}).") from None
    return manifest


def _entries(folder: Path, stored: Any) -> Iterator[Any]:
    if isinstance(stored, list):
        yield from stored
        return
    if not (stays_inside(name := stored["path"]) and can_be_path(name) and (folder / name).is_file()):
        raise ValueError(f"its list {name[:200]} is missing")
    count = 0
    with open(folder / name, "rb") as lines:
        for line in lines:
            count += 1
            yield json.loads(line)
    if count != stored["count"]:
        raise ValueError(f"{name} has {count} entries, not {stored['count']}")


def manifests_in(folder: Path) -> list[Manifest]:
    """List the readable manifests that lie directly in a folder."""
    found = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            found.append(Manifest.read(path))
        except (DamagedManifest, FileNotFoundError):
            continue
    return found


if TYPE_CHECKING:
    from prep.engine.output import RemoteOutput


class FileChecks:
    """Remembers the result of checking each published file, so that a run checks it once."""

    def __init__(self, out: Path, remote: "RemoteOutput | None" = None) -> None:
        self.check_now = remote.checked if remote else lambda entry: entry.checked(out)
        self._results: dict[str, tuple[FileEntry, FileEntry | None]] = {}

    def checked(self, entry: FileEntry) -> FileEntry | None:
        # Whoever replaces a file records another entry, which is then checked anew.
        known = self._results.get(entry.path)
        if known is None or known[0] != entry:
            known = self._results[entry.path] = entry, self.check_now(entry)
        return known[1]

    def forget_failures(self) -> None:
        """Check failed files again: a rank records a file just before it renames it into place."""
        self._results = {name: known for name, known in self._results.items() if known[1]}


def intact(manifest: Manifest, checks: FileChecks | None = None) -> Manifest | None:
    """Return the manifest with its files' present times, or None if one is damaged or missing."""
    files, checks = [], checks or FileChecks(manifest.folder)
    for entry in manifest.files:
        if (checked := checks.checked(entry)) is None:
            return None
        files.append(checked)
    return manifest if files == manifest.files else replace(manifest, files=files)
