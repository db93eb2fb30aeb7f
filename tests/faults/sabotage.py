"""Safeguards to take out of prep, to show that the harness notices."""

import os
import types

from prep.engine import manifest, workfile
from prep.stores.store import FolderStore


def _os_with(**changed):
    """The `os` module as one file sees it. The rest is looked up late, since the harness watches it."""

    class Changed(types.SimpleNamespace):
        def __getattr__(self, name):
            return getattr(os, name)

    return Changed(**changed)


def rename():
    def copy(store, source, name):
        (store.path / name).parent.mkdir(parents=True, exist_ok=True)
        (store.path / name).write_bytes(store.read(source))
        store.delete(source)

    FolderStore.move = copy


def sync():
    workfile.os = _os_with(fsync=lambda descriptor: None)


def check():
    manifest.FileEntry.matching = lambda self, file: self if file else None


SAFEGUARDS = {each.__name__: each for each in (rename, sync, check)}
