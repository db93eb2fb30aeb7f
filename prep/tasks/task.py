"""What a task module hands to the registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from prep.core.manifest import Manifest
from prep.core.plan import Job, Plan
from prep.core.sections import Figures, Section, Table

S = TypeVar("S")


@dataclass(frozen=True)
class Task(Generic[S]):
    name: str
    about: str
    example: str
    settings: type[S]
    label: Callable[[S], str]
    """The readable part of the default `out`, and the name of the run."""
    plan: Callable[[S, Job], Plan]
    figures: Callable[[Manifest], Figures]
    sections: Callable[[Manifest], Sequence[Section]]
    table: Callable[[Manifest], Table] | None = None
    """Printed with the summary."""
    parts: Callable[[S], Sequence[S]] = lambda settings: [settings]
    """The settings of each artifact, for a task that makes several."""
    default_out: Callable[[S], str | None] = lambda settings: None
    """For a task whose outputs belong with its input."""
    accept: Callable[[S, Manifest], None] = lambda settings, manifest: None
    """Raises if a finished artifact was made under an allowance that these settings do not give."""
