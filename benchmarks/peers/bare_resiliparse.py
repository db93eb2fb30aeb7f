"""FastWARC and Resiliparse in a plain loop, on one core. It keeps nothing."""

import sys
from pathlib import Path

from fastwarc.warc import ArchiveIterator, WarcRecordType
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding

for path in sorted(Path(sys.argv[1]).iterdir()):
    with path.open("rb") as file:
        for record in ArchiveIterator(file, WarcRecordType.response | WarcRecordType.conversion):
            data = record.reader.read()
            if record.record_type == WarcRecordType.conversion:
                bytes_to_str(data)
            else:
                html = bytes_to_str(data, detect_encoding(data, from_html_meta=True))
                extract_plain_text(html, main_content=True, alt_texts=False)
