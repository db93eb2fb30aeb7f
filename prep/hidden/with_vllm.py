"""The vLLM back end: a client of a running server, with which it shares a file system."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

from prep.core.errors import InputError, InputUnavailable
from prep.core.names import printable
from prep.core.threads import ordered_map
from prep.hidden.backend import Accept
from prep.hidden.payload import BadPayload, Payload
from prep.hidden.saved import Row

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = None
    concurrency: int = 32
    timeout: float = 120
    retries: int = 3
    pause: float = 2

    def call(self, path: str, body: Any = None) -> Any:
        """Raises BadPayload, with a cause that holds no URL."""
        key = self.api_key or os.environ.get("VLLM_API_KEY")
        try:
            reply = requests.request(
                "GET" if body is None else "POST",
                f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}",
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=self.timeout,
            )
            if not reply.ok:
                raise BadPayload(f"the server answered {reply.status_code}: {printable(reply.text[:200])}")
            return reply.json()
        except requests.RequestException as error:
            raise BadPayload(f"the request failed ({type(error).__name__})") from None

    def model(self) -> dict[str, Any]:
        try:
            served = self.call("models")["data"][0]
            return {"id": str(served["id"]), "root": str(served.get("root") or served["id"])}
        except BadPayload as fault:
            raise InputUnavailable(f"There is no vLLM server at {self.url}: {fault}.") from None
        except (LookupError, TypeError):
            raise InputUnavailable(f"The server at {self.url} names no model, as vLLM would.") from None


class VllmBackend:
    def __init__(self, server: Server, model: str, out: Path, command: str) -> None:
        try:
            served = server.model()
        except InputUnavailable as error:
            raise InputError(f"{error}\nStart one with:\n{command}") from None
        # A server may know the model by a path of its own.
        if not any(
            os.path.basename(model).lower() in served[key].lower().replace("--", "/").split("/")
            for key in served
        ):
            raise InputError(
                f"The server runs {printable(served['id'])}, not {model}.\nStart one with:\n{command}"
            )
        self._server, self._served, self._out = server, served["id"], out.resolve()

    def run(self, rows: Iterable[Row], accept: Accept) -> Generator[tuple[Row, str | None], None, None]:
        stopping = threading.Event()
        fetch = functools.partial(self._with_retries, accept, stopping)
        return ordered_map(fetch, rows, self._server.concurrency, stopping=stopping)

    def _with_retries(self, accept: Accept, stopping: threading.Event, row: Row) -> tuple[Row, str | None]:
        cause = None
        for attempt in range(self._server.retries + 1):
            if stopping.wait(self._server.pause * 2 ** (attempt - 1) if attempt else 0):
                break
            try:
                self._fetch(row, accept, stopping)
            except BadPayload as fault:
                cause = str(fault)
            else:
                return row, None
        return row, cause or "the run was stopped"

    def _fetch(self, row: Row, accept: Accept, stopping: threading.Event) -> None:
        body = {"model": self._served, "prompt": row.ids.tolist(), "max_tokens": 1, "return_token_ids": True}
        reply = _abandonable(lambda: self._server.call("completions", body), stopping)
        try:
            path = Path(reply["kv_transfer_params"]["hidden_states_path"])
            echoed = reply["choices"][0]["prompt_token_ids"]
        except (LookupError, TypeError):
            raise BadPayload(
                "the reply names no file of hidden states; the server lacks the connector"
            ) from None
        # We delete what the reply names, so it must be what the protocol says, and none of our own.
        if path.suffix != ".safetensors" or (
            path.resolve().parent == self._out and path.name.startswith("hs_")
        ):
            raise BadPayload(f"the reply names {printable(str(path))}, which is no staged payload")
        lock = Path(f"{path}.lock")
        try:
            self._wait_for(path, lock, stopping)
            if echoed != body["prompt"]:
                raise BadPayload("the server ran other token ids than the row's")
            accept(row, Payload.open(path))
        finally:  # also a bad one, or the staging folder fills up
            for each in (path, lock):
                with contextlib.suppress(OSError):
                    each.unlink()

    def _wait_for(self, path: Path, lock: Path, stopping: threading.Event) -> None:
        """The server replies first, and holds the lock until it has written the file or failed to."""
        deadline = time.monotonic() + self._server.timeout
        while (writing := _is_held(lock)) or not path.exists():
            if not writing:  # on a network file system, a written file may show a little later
                deadline = min(deadline, time.monotonic() + (5 if lock.exists() else 30))
            if stopping.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                state = (
                    "is still locked"
                    if writing
                    else "never appeared; the server's disk may be full, or not shared"
                )
                raise BadPayload(f"its file {printable(str(path))} {state}")


def _is_held(lock: Path) -> bool:
    import fcntl

    try:
        with open(lock, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _abandonable(call: Callable[[], Any], stopping: threading.Event) -> Any:
    """On a thread that nobody need wait for, so that Ctrl-C does not sit out a request's timeout."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], 0.2).done:
        if stopping.is_set():
            raise BadPayload("the run was stopped")
    return future.result()
