"""From a URL to an ordered list of files, by the rules for local folders."""

import os
import re
from collections.abc import Mapping

from prep.core.names import natural_key
from prep.core.remote.files import find, is_http
from prep.core.secrets import redact
from prep.text.files import NOT_DATA, no_data_files, warn_of_unknown
from prep.text.source import SourceFile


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
        raise no_data_files(redact(url), unknown)
    warn_of_unknown(unknown)
    return sorted(files, key=lambda file: [natural_key(part) for part in file.path.split("/")])
