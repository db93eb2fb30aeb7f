"""The errors a user can act on. They are printed without a traceback; anything else is our bug."""

import contextlib
import difflib
import os
from collections.abc import Iterable

from prep.core.untrusted import printable


class PrepError(Exception):
    """Its message names the cause and what to do about it."""

    temporary = False
    """Whether the same request may succeed later, as after a network fault."""


class SettingsError(PrepError):
    """A key or value that cannot work."""


class InputError(PrepError):
    """An input that is not what it should be."""


class InputUnavailable(InputError):
    """An input that is gone or out of reach. An intact artifact made from it can still be reused."""


class ConflictError(PrepError):
    """Continuing would destroy something, or collide with another run."""


class OutputError(PrepError):
    """The output cannot be written, or would be wrong."""


class Damaged(OutputError):
    """A part that fails its checksum, or is gone."""

    def __init__(
        self, message: str = "A work file was damaged. Run the same command again to redo it."
    ) -> None:
        super().__init__(message)


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or an empty string."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {close[0]}?" if close else ""


def not_found(path: str | os.PathLike[str], suggest: bool = True) -> InputUnavailable:
    """Build the error for a missing local input, with a suggestion from its folder."""
    (folder, name), hint = os.path.split(path), ""
    if os.path.islink(path):
        return InputUnavailable(printable(f"{path} is a broken link."))
    with contextlib.suppress(OSError):
        hint = nearest(name, os.listdir(folder)) if suggest else ""
    return InputUnavailable(printable(f"{path} does not exist.{hint}"))


def missing_extra(what: str, packages: str, extra: str) -> SettingsError:
    """Build the error for optional packages. It names a path, since `prep` on the package index is someone else's."""
    return SettingsError(
        f"{what} needs {packages}, from prep's extra `{extra}`.\n"
        f"Run `make setup` in a checkout, or pip install '/path/to/prep[{extra}]'."
    )


def one_line(error: BaseException, limit: int | None = 400) -> str:
    """Shorten another library's message to fit inside one of ours."""
    return " ".join(str(error).split())[:limit]
