"""Reading WARC and WET files beside FastWARC and Resiliparse alone, on a crawl made of Debian's manuals."""

import os
import random
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from isal import igzip

from benchmarks.corpus import document_groups
from benchmarks.measure import Bench, Row

PACKAGES = (
    *("apache2-doc", "debian-handbook", "debian-reference-en", "git-doc"),
    *("postgresql-doc-15", "python3.11-doc", "sqlite3-doc"),
)
"""Those of Debian 12. They hold 6,851 pages and 230 MB of HTML, in over twenty languages."""


def rows(bench: Bench) -> Iterator[Row]:
    def repeated(folder: Path) -> None:
        (folder / "crawl.warc.gz").write_bytes(4 * (once / "crawl-0.warc.gz").read_bytes())

    once = crawl(bench, files=1)
    cores = len(os.sched_getaffinity(0))
    for case, folder in ("one WARC file", bench.built("large-crawl", repeated)), ("one WET file", wet(bench)):
        commands = bench.peer("read_corpus", folder, cores), bench.peer("bare_resiliparse", folder)
        ours, theirs = bench.best(*commands)
        yield Row(
            f"reading {case} on {cores} cores",
            f"{ours.cpu_seconds:.1f} CPU s, {ours.seconds:.1f} s",
            f"the libraries alone, {theirs.cpu_seconds:.1f} CPU s",
            theirs.cpu_seconds / ours.cpu_seconds,
            "× their rate per core",
            at_least=0.8,
        )


def pages(bench: Bench) -> Path:
    """A folder for each package, with its files. It needs apt-get and dpkg-deb."""

    def build(folder: Path) -> None:
        subprocess.run(["apt-get", "download", *PACKAGES], cwd=folder, check=True)
        for package in sorted(folder.glob("*.deb")):
            subprocess.run(["dpkg-deb", "-x", package, folder / package.name.partition("_")[0]], check=True)
            package.unlink()

    return replace(bench, scale=1).built("debian-pages", build)


def crawl(bench: Bench, files: int = 4) -> Path:
    """The pages in a seeded order, laid out as Common Crawl's files are. A scale below 1 takes that share."""

    def build(folder: Path) -> None:
        paths = sorted(path for path in root.rglob("*.html") if path.is_file() and not path.is_symlink())
        random.Random(0).shuffle(paths)
        paths = paths[: max(files, round(len(paths) * bench.scale))]
        for number in range(files):
            with open(folder / f"crawl-{number}.warc.gz", "wb") as file:
                for path in paths[number::files]:
                    package, *parts = path.relative_to(root).parts
                    url, body = f"https://{package}.example/{'/'.join(parts)}", path.read_bytes()
                    head = (
                        f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: {len(body)}\r\n\r\n"
                    )
                    file.write(_record("request", url, f"GET {url} HTTP/1.1\r\n\r\n".encode()))
                    file.write(_record("response", url, head.encode() + body))
                    file.write(_record("metadata", url, b"fetchTimeMs: 100\r\n"))

    root = pages(bench)
    return bench.built(f"crawl-{files}", build)


def wet(bench: Bench, documents: int = 100_000) -> Path:
    def build(folder: Path) -> None:
        texts = (text for table in document_groups(bench) for text in table["text"].to_pylist())
        with open(folder / "crawl.warc.wet.gz", "wb") as file:
            for number in range(round(documents * bench.scale)):
                file.write(_record("conversion", f"https://books.example/{number}", next(texts).encode()))

    return bench.built("wet", build)


_MEDIA = {"metadata": "application/warc-fields", "conversion": "text/plain"}


def _record(kind: str, url: str, block: bytes) -> bytes:
    fields = {
        "WARC-Type": kind,
        "WARC-Date": "2024-05-06T07:08:09Z",
        "WARC-Record-ID": f"<{uuid.uuid5(uuid.NAMESPACE_URL, kind + url).urn}>",
        "Content-Length": len(block),
        "Content-Type": _MEDIA.get(kind, f"application/http; msgtype={kind}"),
        "WARC-Target-URI": url,
    } | ({"WARC-Identified-Payload-Type": "text/html"} if kind == "response" else {})
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return igzip.compress(f"WARC/1.0\r\n{head}\r\n".encode() + block + b"\r\n\r\n", mtime=0)
