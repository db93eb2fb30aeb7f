"""What the tasks make of WARC and HTML files."""

from pathlib import Path

import pytest

import prep
from prep.text.readers import framing
from prep.text.report import source_figures
from tests.corpora import tokenize
from tests.crawls_made import page, record, response


@pytest.mark.parametrize("task", ["clean", "stats", "tokenize"])
def test_every_record_is_a_row_or_is_counted_by_its_kind(task, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 1000)
    records = [
        record(b"GET / HTTP/1.1\r\n\r\n", "request"),
        response(page("One."), more="WARC-Identified-Payload-Type: Text/HTML; charset=utf-8\r\n"),
        response(page("Not found."), status="404 Not Found"),
        response(b"Some notes.", headers="Content-Type: text/plain"),
        response(b"\x89PNG", headers="Content-Type: image/png"),
        response(b"?", headers="Content-Type: made/up"),
    ]
    Path("a.warc").write_bytes(b"".join(records * 3))
    Path("b.warc").write_bytes(records[0] * 20)
    keys = {"val_tokens": 0} if task == "tokenize" else {}
    [made] = prep.run(task, dataset={"path": "*.warc"}, out="out", tracking="none", workers=1, **keys)
    assert made.stats["rows"]["read"] == 3
    assert source_figures(made.stats)["other records"] == (
        "23 request, 3 image, 3 other media, 3 status 4xx, 3 text/plain"
    )


def test_a_fixed_val_is_read_as_train_is_so_that_its_copies_stay_out():
    for name, text in {"pages/a": "Held.", "pages/b": "Other.", "held": "Held."}.items():
        Path("pages").mkdir(exist_ok=True)
        Path(f"{name}.html").write_bytes(page(text))
    made = tokenize("./pages", dataset={"markup": True}, val_dataset="held.html")
    assert made.stats["train"]["documents"] == made.stats["copies"]["of_val"] == 1
