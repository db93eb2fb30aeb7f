"""Finds the files behind a URL: HTTP, the Hugging Face hub, or anything that fsspec supports."""

from collections.abc import Mapping

from prep.core.errors import InputUnavailable
from prep.stores.files import RemoteFile, is_http
from prep.stores.hub_api import hub_files
from prep.stores.object_stores import fsspec_files
from prep.stores.retry import RemoteError
from prep.stores.stored_artifacts import files_to_read


def find(
    url: str, pins: Mapping[str, str] | None = None, unread: dict[str, str] | None = None
) -> list[RemoteFile]:
    """Return the file at a URL, or the files below a folder or matching a glob.

    `pins` maps a hub repository's URL to the commit to read. `unread` is filled as by `files_to_read`.
    """
    try:
        if is_http(url):
            from prep.stores.http import http_file

            return [http_file(url)]
        if url.startswith("hf://"):
            return hub_files(url, pins or {})
        return files_to_read(url, fsspec_files(url), {} if unread is None else unread)
    except RemoteError as error:
        raise InputUnavailable(str(error)) from None
