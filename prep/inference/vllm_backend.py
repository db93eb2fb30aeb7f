"""The vLLM back end: a client of a running server that shares a file system with prep."""

import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import requests

from prep.core.errors import InputError, InputUnavailable
from prep.core.secrets import redact
from prep.core.threads import ordered_map
from prep.core.untrusted import printable, some
from prep.engine.locks import is_flocked
from prep.inference.folder import row_of
from prep.inference.inputs import Row
from prep.inference.model import DTYPE_CODES
from prep.inference.payload import FP8, SOURCE, Accept, BadPayload, Payload
from prep.inference.server import SERVED_NAME, BackendSettings, NeededServer, short_name
from prep.stores.retry import Call, RetryPolicy, Transient, status_fault

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_LATE_SECONDS = 5
"""On a network file system, a written file may appear a little later."""
_GRACE_SECONDS = 1
"""How long running requests may continue after the run stops, so that their files can still be removed."""
_LONGEST_PAUSE = 60
_AHEAD = 16
"""How many rows each thread may run ahead, so that one row's retries do not leave the server idle."""


def call_api(server: BackendSettings, path: str, body: Any = None) -> Any:
    """Send one API request and return the JSON reply. Raise Transient for any failure."""
    key = server.api_key or os.environ.get("VLLM_API_KEY")
    url = server.url if "://" in server.url else f"http://{server.url}"
    try:
        reply = requests.request(
            "GET" if body is None else "POST",
            f"{url.rstrip('/').removesuffix('/v1')}/v1/{path}",
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=server.timeout,
        )
        if reply.status_code in (401, 403):
            raise Transient(f"the server answered {reply.status_code}; set backend.api_key to its key")
        if reply.status_code == 404 and body:
            raise Transient(f"the server no longer has {printable(body['model'])}; was it restarted?")
        if not reply.ok:
            busy = status_fault(reply.status_code, reply.headers)
            cause = f"the server answered {reply.status_code}: {printable(reply.text[:200])}"
            raise Transient(cause, busy.pause if busy else 0)
        return reply.json()
    except (requests.RequestException, ValueError) as error:
        raise Transient(f"the request failed ({type(error).__name__})") from None


@dataclass(frozen=True)
class Served:
    name: str
    root: str
    """The folder or hub id that the server loaded."""
    max_model_len: int


def served_models(server: BackendSettings) -> list[Served]:
    """List the names under which the server offers its model. Adapters are left out."""
    try:
        found = [
            Served(str(each["id"]), str(each.get("root") or each["id"]), int(each.get("max_model_len") or 0))
            for each in call_api(server, "models")["data"]
            if not each.get("parent")
        ]
    except Transient as fault:
        raise InputUnavailable(f"No vLLM server can be used at {redact(server.url)}: {fault}.") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        found = []
    if not found:
        raise InputUnavailable(f"The server at {redact(server.url)} names no model, as vLLM would.")
    return found


def _find(needed: NeededServer, server: BackendSettings) -> Served:
    """Return the name to send requests to. Raise unless the server is known to have the model and layers."""
    try:
        offered = served_models(server)
    except InputUnavailable as error:
        raise needed.error(str(error)) from None
    root = offered[0].root
    if named := next((each for each in offered if each.name == needed.name), None):
        if server.layers or root == needed.name or _may_be_same_model(root, needed.model):
            return named
        raise needed.error(f"The server has the right name, but it loaded {printable(root)}.", or_vouch=True)
    names = [each.name for each in offered]
    if others := list(filter(SERVED_NAME.fullmatch, names)):
        raise needed.error(
            f"The server was started for another model, version, dtype or layers: it is {some(others)}, "
            f"not {needed.name}."
        )
    if short_name(needed.model) not in map(short_name, [root, *names]):
        raise needed.error(f"The server runs {some(names)}, not {needed.model}.")
    if not server.layers:
        raise needed.error(
            f"The server runs {printable(root)}, but not from prep's command, so its layers are unknown.",
            or_vouch=True,
        )
    return offered[0]


def _may_be_same_model(root: str, model: str) -> bool:
    if os.path.isabs(root) and os.path.isdir(root) and os.path.isdir(model):
        return os.path.samefile(root, model)
    return short_name(root) == short_name(model)


class VllmBackend:
    def __init__(self, server: BackendSettings, needed: NeededServer, fp8: bool, out: Path) -> None:
        served = _find(needed, server)
        self._server, self._needed, self._out = server, needed, out.resolve()
        # Every request names the model, so a server that is restarted under another name refuses them.
        self._served, self._length = served.name, served.max_model_len
        self._unknown_settings = "" if served.name == needed.name else f"unknown-{uuid.uuid4().hex[:8]}"
        self._dtypes = (DTYPE_CODES[needed.dtype], "F32", *[FP8] * fp8)
        self._late_files: list[Path] = []
        self._warned = False

    def run(self, rows: Iterable[Row], accept: Accept) -> Generator[tuple[Row, str | None], None, None]:
        stopping = threading.Event()
        fetch = functools.partial(self._with_retries, accept, stopping)
        try:
            yield from ordered_map(fetch, rows, self._server.concurrency, _AHEAD, stopping)
        finally:
            while self._late_files:
                self._remove(self._late_files.pop())

    def _with_retries(self, accept: Accept, stopping: threading.Event, row: Row) -> tuple[Row, str | None]:
        if 0 < self._length <= len(row.ids):
            return row, (
                f"it has {len(row.ids):,} tokens, and the server takes fewer than its --max-model-len "
                f"of {self._length:,}"
            )
        policy = RetryPolicy(self._server.retries + 1, self._server.pause, _LONGEST_PAUSE)
        cause, requested_pause = "the run was stopped", 0.0
        for failures in range(policy.attempts):
            if stopping.wait(policy.pause(failures, requested_pause) if failures else 0):
                break
            try:
                self._fetch(row, accept, stopping)
            except Transient as fault:
                cause, requested_pause = str(fault), fault.pause
            except BadPayload as fault:
                cause, requested_pause = str(fault), 0
            else:
                return row, None
        return row, cause

    def _fetch(self, row: Row, accept: Accept, stopping: threading.Event) -> None:
        body = {"model": self._served, "prompt": row.ids.tolist(), "max_tokens": 1, "return_token_ids": True}
        reply = _call_until_stopped(lambda: call_api(self._server, "completions", body), stopping)
        try:
            path = Path(reply["kv_transfer_params"]["hidden_states_path"])
            echoed = reply["choices"][0]["prompt_token_ids"]
        except (LookupError, TypeError):
            raise BadPayload(
                "the reply names no file of hidden states; the server lacks the connector"
            ) from None
        # The file will be deleted, so it must look like a staged payload and must not be one of our outputs.
        if (
            path.suffix != ".safetensors"
            or "\0" in str(path)
            or (path.resolve().parent == self._out and row_of(path.name) is not None)
        ):
            raise BadPayload(f"the reply names {printable(str(path))}, which is not a staged payload")
        payload = None
        try:
            payload = self._open_when_written(path, stopping)
            if echoed != body["prompt"]:
                raise BadPayload("the server ran other token ids than those sent")
            if payload.dtype not in self._dtypes:
                raise self._needed.error(
                    f"The server gives states as {payload.dtype}, and dtype needs {self._dtypes[0]}."
                )
            # vLLM's fingerprint is a hash of its settings, among them the layers and the quantisation.
            settings = reply.get("system_fingerprint") or self._unknown_settings
            source = printable(f"vllm {self._served} {settings}".strip())
            accept(row, replace(payload, metadata={SOURCE: source}))
        finally:
            # Invalid files are removed too, or the staging folder fills up. But a file that has no lock and
            # is not a payload does not belong to this job.
            if payload or os.path.exists(_lock_of(path)):
                if not os.path.exists(path):  # the server may yet write it
                    self._late_files.append(path)
                self._remove(path)

    def _open_when_written(self, path: Path, stopping: threading.Event) -> Payload:
        try:
            self._wait_for(path, stopping)
            return Payload.open(path)
        except PermissionError as error:
            # Every row would fail alike, so it is not retried.
            raise InputError(
                f"prep may not read the server's file {printable(str(error.filename or path))}: "
                f"{error.strerror}.\nvLLM's files are readable by their owner alone (mode 600), whatever its "
                f"umask. Start the server as the user who runs prep (uid {os.getuid()}), for example with "
                f"`docker run --user {os.getuid()}`, and let that user into its staging folder."
            ) from None
        except OSError as error:
            raise BadPayload(f"its file {printable(str(path))} cannot be used ({error.strerror})") from None

    def _wait_for(self, path: Path, stopping: threading.Event) -> None:
        """Wait for a file. The server replies first, and holds the lock until it has written it or failed."""
        lock, start = _lock_of(path), time.monotonic()
        last_held, grace = start, _GracePeriod(stopping)
        while (writing := is_flocked(lock)) or not path.exists():
            now = time.monotonic()
            last_held = now if writing else last_held
            failed = now - last_held > _LATE_SECONDS and lock.exists()
            if failed or now - start > self._server.timeout or grace.is_over():
                absent = "never appeared; the server's disk may be full, or not shared"
                raise BadPayload(
                    f"its file {printable(str(path))} {'is still locked' if writing else absent}"
                )
            time.sleep(_POLL_SECONDS)

    def _remove(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
            _lock_of(path).unlink(missing_ok=True)
        except OSError as error:
            if not self._warned:
                folder = printable(str(path.parent))
                log.warning("Cannot delete from %s (%s), so it will fill up.", folder, error.strerror)
            self._warned = True


@dataclass
class _GracePeriod:
    """Lasts until shortly after the run is told to stop."""

    stopping: threading.Event
    since: float | None = None

    def is_over(self) -> bool:
        if self.since is None and self.stopping.is_set():
            self.since = time.monotonic()
        return self.since is not None and time.monotonic() - self.since > _GRACE_SECONDS


def _lock_of(path: Path) -> Path:
    return Path(f"{path}.lock")


def _call_until_stopped(function: Callable[[], Any], stopping: threading.Event) -> Any:
    """Call a function on a daemon thread, so that Ctrl-C need not wait for a request's timeout."""
    call, grace = Call(function), _GracePeriod(stopping)
    while not call.wait(0.1):
        if grace.is_over():
            raise BadPayload("the run was stopped")
    return call.result()
