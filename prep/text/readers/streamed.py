"""Reads hub files through `datasets`, in a child process, because an abandoned stream can hang at exit.

The child writes frames to its stdout: a kind, a length, then an Arrow table or an error message.
"""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import IO

import pyarrow as pa

from prep.core.errors import one_line
from prep.stores.retry import Backoff, Call, RemoteError, Scope, Transient, as_transient
from prep.text.batch import Chunk, Piece, ReadOptions, catching_piece
from prep.text.hub_datasets import load_builder
from prep.text.readers.tables import table_batch, text_column
from prep.text.source import SourceFile, Streamed

_ROWS = 1000
_FRAME = struct.Struct("<cQ")
_TABLE, _END, _TRANSIENT, _FAILED = b"T", b"E", b"P", b"F"


def streamed_piece(file: SourceFile, streamed: Streamed, options: ReadOptions) -> Piece:
    def chunks() -> Iterator[Chunk]:
        left = file.size
        with closing(_retried_tables(file.path, streamed)) as tables:
            for table in tables:
                # The stored size of a table is unknown, so its size in memory is used.
                share = min(left, table.nbytes)
                left -= share
                yield partial(table_batch, table, text_column(table.schema, options), options, share)

    return catching_piece(chunks, file.size)


def _retried_tables(url: str, streamed: Streamed) -> Generator[pa.Table, None, None]:
    backoff, given = Backoff(url), 0
    while True:
        try:
            with closing(_frames(url, streamed)) as frames:
                for index, frame in enumerate(frames):
                    if index == given:
                        given, backoff.faults = given + 1, 0
                        yield pa.ipc.open_stream(frame).read_all()
            return
        except Transient as fault:
            backoff.wait(fault)


def _frames(url: str, streamed: Streamed) -> Generator[bytes, None, None]:
    command = [sys.executable, "-P", "-m", __name__]
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    Scope.current().on_cancel.append(child.kill)
    try:
        while True:
            kind, data = Call(partial(_receive, child, streamed)).result()
            if kind == _END:
                return
            if kind == _TRANSIENT:
                raise Transient(data.decode())
            if kind == _FAILED:
                raise RemoteError(url, f"`datasets` cannot stream it: {data.decode()}")
            yield data
    finally:
        child.kill()
        child.wait()
        assert child.stdout
        child.stdout.close()


def _receive(child: "subprocess.Popen[bytes]", streamed: Streamed) -> tuple[bytes, bytes]:
    assert child.stdin and child.stdout
    with suppress(EOFError, BrokenPipeError):
        if not child.stdin.closed:
            with child.stdin:
                request = json.dumps(asdict(streamed)).encode()
                while request:
                    request = request[child.stdin.write(request) :]
        kind, length = _FRAME.unpack(_exactly(child.stdout, _FRAME.size))
        return kind, _exactly(child.stdout, length)
    return _FAILED, b"its process died, perhaps for lack of memory"


def _exactly(pipe: IO[bytes], length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (part := pipe.read(min(1 << 20, length - len(data)))):
            raise EOFError
        data += part
    return bytes(data)


def _serve(streamed: Streamed, out: IO[bytes]) -> None:
    def send(kind: bytes, data: bytes) -> None:
        out.writelines([_FRAME.pack(kind, len(data)), data])
        out.flush()

    try:
        from datasets.data_files import DataFilesDict, DataFilesList

        builder = load_builder(streamed.repository, streamed.name, streamed.commit)
        files = DataFilesList(list(streamed.urls), [()] * len(streamed.urls))
        builder.config.data_files = DataFilesDict({streamed.split: files})
        for table in builder.as_streaming_dataset(streamed.split).with_format("arrow").iter(_ROWS):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            send(_TABLE, sink.getvalue())
        send(_END, b"")
    except Exception as error:
        fault = as_transient(error)
        cause = str(fault or f"{one_line(error)} ({type(error).__name__})")
        send(_TRANSIENT if fault else _FAILED, cause.encode(errors="replace"))


if __name__ == "__main__":
    with open(os.dup(1), "wb") as frames_out:
        os.dup2(2, 1)  # a library's output must not get mixed into the frames
        _serve(Streamed(**json.load(sys.stdin)), frames_out)
