"""Writes the id of an MLflow run into a finished manifest.

MLflow assigns the id, so it is added after the commit, which therefore never waits for MLflow.
It is not part of the fingerprint, nor of the identity by which other jobs know the artifact.
"""

import contextlib
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from prep.core.errors import PrepError
from prep.engine.manifest import Manifest
from prep.stores.store import write_atomic

if TYPE_CHECKING:
    from prep.engine.output import RemoteOutput

log = logging.getLogger(__name__)


def link_manifest(manifest: Manifest, link: dict[str, str], remote: "RemoteOutput | None" = None) -> None:
    """Set a manifest's `tracking` on disk, unless another job has replaced it. A failure is only a warning."""
    from prep.engine.claim import folder_lock  # not needed at start-up

    if manifest.tracking == link:
        return
    try:
        if not manifest.path.exists():  # locking would create its folder again
            return
        with folder_lock(manifest.folder), remote.writing() if remote else contextlib.nullcontext():
            current = Manifest.read(manifest.path)
            if current.key == manifest.key:
                files = dict(replace(current, tracking=link).serialise())
                write_atomic(manifest.path, files[manifest.path.name])
                if remote:
                    remote.upload_record(manifest.path)
    except (OSError, PrepError) as error:
        log.warning(
            "Cannot write the MLflow run id into %s: %s. task=sync adds it later.", manifest.path, error
        )
