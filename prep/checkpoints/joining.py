"""Joins checkpoints into one list of tensors, each source with its own filter, prefix and cast."""

from collections.abc import Sequence
from dataclasses import dataclass

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.copying import Copy
from prep.checkpoints.header import Metadata
from prep.checkpoints.metadata import joined, narrowed, renamed
from prep.checkpoints.shards import weight_groups, weight_of
from prep.checkpoints.weights import WIDE_FLOATS
from prep.core.errors import InputError, SettingsError
from prep.core.names import natural_key, printable, some
from prep.core.patterns import matches


@dataclass(frozen=True)
class Member:
    checkpoint: Checkpoint
    prefix: str = ""
    strip: str = ""
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    dtype: str | None = None

    def rename(self, name: str) -> str:
        return self.prefix + name.removeprefix(self.strip)

    def copies(self) -> list[Copy]:
        """A filter takes or leaves a weight with its scales, and a cast leaves quantised ones alone."""
        groups = {weight_of(group[0].name): group for group in weight_groups(self.checkpoint.tensors)}
        names = {weight: [tensor.name for tensor in group] for weight, group in groups.items()}
        for pattern in (*self.include, *self.exclude):
            if not any(matches([pattern], *each) for each in names.values()):
                shown = self.checkpoint.shown
                raise SettingsError(
                    f"{printable(pattern)} matches no tensor of {shown}. It has {some(groups)}."
                )
        if self.strip and not any(tensor.name.startswith(self.strip) for tensor in self.checkpoint.tensors):
            raise SettingsError(
                f"strip: no tensor of {self.checkpoint.shown} starts with {printable(self.strip)}. "
                f"It has {some(groups)}."
            )
        found = []
        for weight, group in groups.items():
            if (not self.include or matches(self.include, *names[weight])) and not matches(
                self.exclude, *names[weight]
            ):
                cast = self.dtype if all(tensor.dtype in WIDE_FLOATS for tensor in group) else None
                found += [Copy(self.rename(t.name), cast or t.dtype, t.shape, t) for t in group]
        return found


def join(members: Sequence[Member]) -> tuple[list[Copy], Metadata]:
    found: dict[str, Copy] = {}
    metadata = []
    for member in members:
        copies = member.copies()
        for copy in copies:
            if copy.name in found or copy.name == "__metadata__":
                raise InputError(
                    f"Two tensors would be called {printable(copy.name)}: one from "
                    f"{found.get(copy.name, copy).source.blob.shown}, and one from {copy.source.blob.shown}.\n"
                    "Give one input a prefix or an exclude, as in 'input=[a,{path: b, prefix: b.}]'. "
                    "Name a set of shards only once."
                )
            found[copy.name] = copy
        metadata.append(
            renamed(narrowed(member.checkpoint.metadata, (copy.source for copy in copies)), member.rename)
        )
    return [found[name] for name in sorted(found, key=natural_key)], joined(metadata)
