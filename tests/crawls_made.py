"""Small WARC files, written by the standard's own layout."""

import gzip

DATE = "2024-05-06T07:08:09Z"


def record(
    block, kind="response", url="https://example.org/", media="application/http; msgtype=response", more=""
):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: {DATE}\r\n{more}"
    return (
        f"{head}Content-Type: {media}\r\nContent-Length: {len(block)}\r\n\r\n".encode() + block + b"\r\n\r\n"
    )


def response(body, url="https://example.org/", headers="Content-Type: text/html", status="200 OK", more=""):
    return record(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body, url=url, more=more)


def page(text, encoding="utf-8", head=""):
    menu = '<nav><a href="/">Home</a></nav><script>var a = 1;</script>'
    return f"<!DOCTYPE html><html><head>{head}</head><body>{menu}<main><p>{text}</p></main>".encode(encoding)


def crawl(texts):
    """Return a page for each text, after its request, with each record compressed alone."""
    records = [record(b"software: test", "warcinfo", media="application/warc-fields")]
    for number, text in enumerate(texts):
        url = f"https://example.org/{number}"
        records += [record(b"GET / HTTP/1.1\r\n\r\n", "request", url), response(page(text), url)]
    return b"".join(gzip.compress(each, mtime=0) for each in records)
