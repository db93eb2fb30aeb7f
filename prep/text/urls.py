"""From a URL to an ordered list of files, by the rules for local folders."""

import logging
import os
import re
from collections.abc import Mapping

from prep.core.errors import InputUnavailable
from prep.core.names import natural_key, printable, some
from prep.core.remote.files import find, is_http
from prep.core.secrets import redact
from prep.text.files import NOT_DATA
from prep.text.source import SourceFile

log = logging.getLogger(__name__)


def find_url(url: str, pins: Mapping[str, str]) -> list[SourceFile]:
    files = [SourceFile(file.input, file) for file in find(url, pins)]
    last = url.rstrip("/").rpartition("/")[2]
    if is_http(url) or (len(files) == 1 and os.path.basename(files[0].path) == last):
        return files
    # The folders that were typed may have any name.
    depth = re.split(r"[*?\[]", url.rstrip("/") + "/")[0].count("/")
    sniff = bool(re.search(r"[*?\[]", last)) and last.strip("*.") != ""
    files = [
        file
        for file in files
        if not any(part.startswith(".") or NOT_DATA.fullmatch(part) for part in file.path.split("/")[depth:])
    ]
    unknown = [redact(file.path) for file in files if not (sniff or file.format)]
    files = [file for file in files if sniff or file.format]
    if not files:
        hint = f" Of unknown type: {some(unknown)}. Name them, or match them with a glob such as '*.ext'."
        raise InputUnavailable(f"No data files in {printable(redact(url))}.{hint if unknown else ''}")
    if unknown:
        log.warning("Not reading %s file(s) of unknown type: %s.", f"{len(unknown):,}", some(unknown))
    return sorted(files, key=lambda file: [natural_key(part) for part in file.path.split("/")])
