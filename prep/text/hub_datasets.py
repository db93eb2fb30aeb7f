"""Lists the files of a hub dataset through `datasets`, which also streams those that prep cannot read itself."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Collection, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.core.errors import SettingsError, nearest, one_line
from prep.core.untrusted import printable, some
from prep.stores.files import Input, RemoteFile
from prep.stores.hub import Repository, parse_hub_url
from prep.stores.retry import Backoff, RemoteError, Scope, Transient, as_transient
from prep.text.exclusion import Exclusion, splits_in
from prep.text.source import SourceFile, Streamed

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_NEUTRAL_OPTIONS = {"features", "batch_size", "chunksize", "block_size", "use_threads"}
"""Builder options that change no row."""
_STREAMED_BYTES = 256 << 20
_STREAMED_ROWS = 1000


class NoSuchSplit(SettingsError):
    splits: Collection[str] = ()
    """The splits that the dataset has."""


class HubDataset(NamedTuple):
    files: list[SourceFile]
    config: str
    split: str


def hub_dataset(
    repository: Repository,
    commit: str,
    name: str | None,
    split: str | None,
    own_text: bool,
    exclusion: Exclusion,
) -> HubDataset:
    """Find a split's files. `own_text` says that `dataset.document` is set, so prep reads plain text itself."""
    builder = repository.call(lambda: _load_builder(repository.name, name, commit))
    splits = {str(key): list(urls) for key, urls in builder.config.data_files.items()}
    named, split = split, split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        error = NoSuchSplit(
            f"{repository.name} has no split '{printable(split)}'. Set dataset.split to one of: "
            f"{some(splits, 20)}.{printable(nearest(split, splits))}"
        )
        error.splits = list(splits)
        raise error
    urls = splits[split]
    if not all(url.startswith(f"{repository.url}@{commit}/") for url in urls):
        raise SettingsError(
            f"The card of {repository.name} names files outside it. Put their URLs in dataset.path."
        )
    paths = [parse_hub_url(url)[2] for url in urls]
    # Only the config `default` can be a guess of `datasets`, which must then be held against all files.
    guessed = [config.name for config in builder.BUILDER_CONFIGS] == ["default"]
    folder = "" if guessed else posixpath.commonpath([posixpath.dirname(path) for path in paths])
    listed = repository.files(commit, folder)
    if guessed and not _card_lists_files(listed):
        _account_for_others(listed, splits, paths, bool(named), repository.url, exclusion)
    files = [SourceFile(listed[path].input, listed[path]) for path in paths]
    files = [file for file in files if not exclusion.matches(file.path, repository.url)]
    kind = builder.info.builder_name
    readable = all(file.format and file.format.hub_builder == kind for file in files)
    # To `datasets` a blank line of text is a row, and to our reader it is not.
    if not files or (readable and (own_text if kind == "text" else not _has_options(builder.config))):
        return HubDataset(files, builder.config.name, split)
    groups: list[list[SourceFile]] = [[]]
    size = 0
    for file in files:
        # A folder of images or sounds must stay together with its metadata file.
        if size >= _STREAMED_BYTES and not kind.endswith("folder"):
            groups, size = [*groups, []], 0
        groups[-1].append(file)
        size += file.size
    streamed = [
        SourceFile(
            Input(group[0].path, "data", sum(file.size for file in group), None, commit),
            streamed=Streamed(repository.name, name, commit, split, tuple(file.path for file in group)),
        )
        for group in groups
    ]
    return HubDataset(streamed, builder.config.name, split)


def _card_lists_files(listed: Mapping[str, RemoteFile]) -> bool:
    card = listed.get("README.md")
    header = re.match(rb"(?s)\s*---.*?\n---", card.read(0, card.size)) if card else None
    return bool(header and re.search(rb"data_(files|dir)", header[0]))


def _account_for_others(
    listed: Mapping[str, RemoteFile],
    splits: Mapping[str, list[str]],
    paths: list[str],
    is_named: bool,
    root: str,
    exclusion: Exclusion,
) -> None:
    """Note the files that `datasets` put in no split. It drops those of other formats, and all beside a `test`."""
    taken = {url for urls in splits.values() for url in urls}
    ours, folders = splits_in(" ".join(paths)), set(map(posixpath.dirname, paths))
    # A publisher who calls some files `train` has said what the others are not.
    is_clear = "train" in ours or (is_named and bool(ours))
    for path, file in listed.items():
        if file.url in taken or exclusion.skips(file.url, file.url.removesuffix(f"/{path}")):
            continue
        if exclusion.matches(file.url, root):
            continue
        if is_clear and not (splits_in(path) == ours and posixpath.dirname(path) in folders):
            exclusion.skipped[file.url] = None
        else:
            exclusion.unknown[file.url] = "file(s) that `datasets` puts in no split"


def _load_builder(repository: str, name: str | None, commit: str) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a third host, at every load
    try:
        return datasets.load_dataset_builder(f"hf://datasets/{repository}", name, revision=commit)
    except ValueError as error:
        if not str(error).startswith(("BuilderConfig", "Config name is missing")):
            raise
    module = datasets.load.dataset_module_factory(f"hf://datasets/{repository}", revision=commit)
    names = [config.name for config in module.builder_configs_parameters.builder_configs]
    problem = f"has no config '{printable(name)}'" if name else "has several configs"
    raise SettingsError(
        f"{repository} {problem}. Set dataset.name to one of: {some(names, 20)}."
        f"{printable(nearest(name or '', names))}"
    )


def _has_options(config: Any) -> bool:
    import datasets

    plain = type(config)()
    general = _NEUTRAL_OPTIONS | {field.name for field in dataclasses.fields(datasets.BuilderConfig)}
    names = (field.name for field in dataclasses.fields(config) if field.name not in general)
    return any(repr(getattr(config, name)) != repr(getattr(plain, name)) for name in names)


def streamed_tables(streamed: Streamed) -> Generator[bytes, None, None]:
    """Yield the rows as Arrow IPC streams. A child process reads them, since an abandoned stream can hang at exit."""
    from prep.core.processes import Child, ChildDied

    url, scope, given = streamed.urls[0], Scope.current(), 0
    backoff = Backoff(url)
    while True:
        try:
            with closing(Child("stream", partial(_send_tables, streamed, given), quiet=True)) as child:
                scope.on_cancel.append(child.close)
                scope.check()
                while isinstance(message := child.receive(), bytes):
                    given, backoff.faults = given + 1, 0
                    yield message
        except Transient as fault:
            backoff.wait(fault)
            continue
        except ChildDied:
            scope.check()
            message = "its process died, perhaps for lack of memory"
        if message is None:
            return
        raise RemoteError(url, f"`datasets` cannot stream it: {message}")


def _send_tables(streamed: Streamed, skip: int, parent: "Connection") -> None:
    """Send each table after the first `skip`, and then None or the cause of a failure."""
    try:
        import pyarrow as pa
        from datasets.data_files import DataFilesDict, DataFilesList

        builder = _load_builder(streamed.repository, streamed.name, streamed.commit)
        files = DataFilesList(list(streamed.urls), [()] * len(streamed.urls))
        builder.config.data_files = DataFilesDict({streamed.split: files})
        tables = builder.as_streaming_dataset(streamed.split).with_format("arrow").iter(_STREAMED_ROWS)
        for table in itertools.islice(tables, skip, None):
            # Pickling a slice of a table would send all of it.
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table)
            parent.send(sink.getvalue().to_pybytes())
        parent.send(None)
    except Exception as error:
        parent.send(as_transient(error) or f"{one_line(error)} ({type(error).__name__})")
