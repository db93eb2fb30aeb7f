import gzip
import json
import random
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from prep.core.errors import PrepError
from tests.cleaning.made import clean, kept, removed
from tests.corpora import write_jsonl


def write_pages(urls):
    Path("a.jsonl").write_text("".join(json.dumps({"text": "A page.", "url": url}) + "\n" for url in urls))
    return "a.jsonl"


BLOCKED = [
    "https://bad.test/a",
    "HTTP://a.b.Bad.Test.:80",
    "bad.test",
    "ftp://me:x@bad.test?q",
    "//bücher.test",
]
ALLOWED = [
    "https://notbad.test",
    "https://bad.test.good.test",
    "https://bad.test@good.test/bad.test",
    "",
    None,
]


@pytest.mark.parametrize(
    "content",
    [
        b"bad.test\nxn--bcher-kva.test",
        "\ufeff# Ours\r\n\r\n  BAD.test  # spam\r\nBücher.test\r\n".encode(),
        "bad.test\rbücher.test\r".encode("utf-16"),
        gzip.compress("0.0.0.0 bad.test\n127.0.0.1\tbücher.test\n".encode()),
        "::1 localhost ip6-loopback\nfe80::1%lo0 localhost\n10.0.0.1 bad.test bücher.test".encode(),
        "[Adblock Plus 2.0]\n! Adblock\n||bad.test^\n*.bücher.test\n".encode(),
        '"https://bad.test/",\n.bücher.test.\n'.encode(),
    ],
)
def test_a_list_blocks_its_domains_and_their_subdomains_however_it_is_saved(content):
    Path("domains").write_bytes(content)
    clean(write_pages(BLOCKED + ALLOWED), block_urls="domains")
    assert [row["url"] for row in kept()] == ALLOWED and {each["reason"] for each in removed()} == {
        "block_urls"
    }


def test_long_lists_block_what_a_set_does():
    rng = random.Random(0)
    hosts = [
        ".".join(str(rng.randrange(150)) for _ in range(rng.randint(2, 4))) + ".test" for _ in range(2000)
    ]
    listed = {f"{rng.randrange(150)}.{rng.randrange(150)}.test" for _ in range(9000)}
    Path("a").write_text("\n".join([*(f"filler-{n}.test" for n in range(100_000)), *sorted(listed)[::2]]))
    Path("b").write_text("\n".join(sorted(listed)[1::2]))
    clean(write_pages(f"https://{host}/" for host in hosts), block_urls="a,b")
    expected = [host for host in hosts if ".".join(host.split(".")[-3:]) not in listed]
    assert [urlsplit(row["url"]).hostname for row in kept()] == expected and 1000 < len(expected) < 1900


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.test\nb.test/page\n", "line 2 is not one domain"),
        (b"a.test,spam\n", "line 1 is not one domain"),
        ("bücher.test".encode("latin-1"), "line 1 is not one domain"),
        (b"# none\n", "lists no domain"),
        (b"a" * 100_000, "too long"),
    ],
)
def test_a_list_that_is_not_understood_is_refused(content, message):
    Path("domains").write_bytes(content)
    with pytest.raises(PrepError, match=message):
        clean(write_pages(BLOCKED), block_urls="domains")


def test_rows_without_a_url_column_are_refused():
    Path("domains").write_text("bad.test")
    with pytest.raises(PrepError, match="needs a column url"):
        clean(write_jsonl("a.jsonl", ["A page."]), block_urls="domains")
