"""Joins checkpoints into one list of tensors, each source with its own filter, prefix and cast."""

from collections.abc import Sequence
from dataclasses import dataclass

from prep.checkpoints.architectures import float32_rule, tables_among
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import WIDE_FLOATS, Metadata, joined, narrowed
from prep.checkpoints.names import unattached_adapter_tensors, weight_groups
from prep.checkpoints.splitting import REST
from prep.checkpoints.writing import Copy
from prep.core.errors import InputError, SettingsError
from prep.core.settings import matches
from prep.core.untrusted import natural_key, printable, some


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
        """List the tensors to copy. Filters keep a weight with its scales, and a cast skips quantised weights."""
        groups = weight_groups(self.checkpoint.tensors)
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
        found, needs_float32 = [], float32_rule(self.checkpoint.read_config() if self.dtype else {})
        floats = {t.name: t.shape for t in self.checkpoint.tensors if self.dtype and t.dtype in WIDE_FLOATS}
        tables = tables_among(floats)
        for weight, group in groups.items():
            if (not self.include or matches(self.include, *names[weight])) and not matches(
                self.exclude, *names[weight]
            ):
                cast = self.dtype if all(tensor.dtype in WIDE_FLOATS for tensor in group) else None
                for t in group:
                    kept = cast != "F32" and (t.name in tables or needs_float32(weight))
                    found.append(Copy(self.rename(t.name), t.dtype if kept else cast or t.dtype, t.shape, t))
        # ComfyUI applies the scales of such a file only if it finds this marker.
        if any(copy.name.endswith(".scale_weight") for copy in found):
            taken = {copy.original.name for copy in found}
            markers = (
                t for t in self.checkpoint.tensors if t.name.endswith("scaled_fp8") and t.name not in taken
            )
            found += [
                Copy(self.rename(t.name), t.dtype, t.shape, t)
                for t in markers
                if not matches(self.exclude, t.name)
            ]
        return found


def join(members: Sequence[Member]) -> tuple[list[Copy], Metadata]:
    found: dict[str, Copy] = {}
    metadata, taken = [], []
    for member in members:
        copies = member.copies()
        for copy in copies:
            if copy.name in found or copy.name == "__metadata__":
                raise InputError(
                    f"Two tensors would be called {printable(copy.name)}: one from "
                    f"{found.get(copy.name, copy).original.source.shown}, and one from {copy.original.source.shown}.\n"
                    "To blend the weights of fine-tunes, use task=average: merge only joins tensors.\n"
                    "To keep both, give one input a prefix or an exclude, as in 'input=[a,{path: b, prefix: b.}]'. "
                    "Name a set of shards only once."
                )
            found[copy.name] = copy
        sources = (copy.original for copy in copies)
        metadata.append(narrowed(member.checkpoint.metadata, sources, member.rename))
        taken.append([copy.name for copy in copies])
    if adapter := find_adapter(members, taken):
        raise InputError(
            f"{adapter} is a LoRA or similar adapter. merge only joins tensors, so it would append these and "
            "leave every weight of the model unchanged.\nApply the adapter with task=convert lora=ADAPTER."
        )
    return [found[name] for name in sorted(found, key=natural_key)], joined(metadata)


def find_adapter(members: Sequence[Member], taken: Sequence[Sequence[str]]) -> str | None:
    """Name an adapter that would be appended to a model. Adapters alone may be joined, and so may a split's parts."""
    everything = {name for names in taken for name in names}
    adapters = [
        f"{member.checkpoint.shown} ({some(found, 2)})"
        for member, names in zip(members, taken, strict=True)
        if not member.checkpoint.stem.endswith(REST)
        and (found := _adapter_tensors(member, names, everything))
    ]
    return adapters[0] if 0 < len(adapters) < len(members) else None


def _adapter_tensors(member: Member, names: Sequence[str], everything: set[str]) -> Sequence[str]:
    checkpoint = member.checkpoint
    if checkpoint.stem == "adapter_model" and "adapter_config.json" in checkpoint.folder.names:
        return names
    found = unattached_adapter_tensors(names, everything)
    return (
        found if 4 * len(found) >= len(names) else []
    )  # some architectures have low-rank layers of their own
