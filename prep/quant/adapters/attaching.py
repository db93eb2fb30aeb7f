"""Attaches adapters to a model's weights: each change to the weight that it means, in the adapters' order."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prep.checkpoints.architectures import (
    CONV1D,
    TASK_HEAD,
    TIE,
    Config,
    declares_tied_head,
    has_conv1d,
    has_row_per_token,
    last_word,
    stated,
)
from prep.checkpoints.header import FP8, WIDE_FLOATS, Tensor
from prep.checkpoints.skeletons import INSTALL, Loaded, Skeleton, can_ask_transformers, ties_of
from prep.core.errors import InputError
from prep.core.untrusted import natural_key, printable, some
from prep.quant.adapters.applying import MATRICES, of_expert, same_values, same_weights
from prep.quant.adapters.reading import Adapter, Change, Finder, Saved, refused
from prep.quant.weights import Update, Weight

_POOLER = re.compile(r"(\w+\.)?pooler\.")
_STACKS_SINCE = (0, 19, 1)
"""Before this release, PEFT's factors for a stack of experts were transposed."""
_OTHER_BASE = "Is the input the model that the adapter was trained on?"


@dataclass(frozen=True)
class _Padded:
    """Zeros, with a tensor's bytes among them at `offset`, which may be negative."""

    tensor: Tensor
    offset: int

    @property
    def shown(self) -> str:
        return self.tensor.source.shown

    def read(self, start: int, length: int) -> bytes:
        start -= self.offset
        first, end = max(start, 0), min(start + length, self.tensor.bytes)
        held = bytes(first - start) + self.tensor.read(first, end - first) if first < end else b""
        return held.ljust(length, b"\0")

    def peek(self, start: int, length: int) -> bytes:
        return self.read(start, length)


class Attacher:
    """Holds the weights as the adapters so far have left them."""

    def __init__(
        self, weights: Sequence[Weight], configs: Mapping[str, Config], skeleton: Skeleton | None
    ) -> None:
        """`configs` are by component, and empty where there is none."""
        self._configs, self._config, self._skeleton = configs, configs.get("", {}), skeleton
        self._base = {weight.key: weight for weight in weights}
        self._now = dict(self._base)
        self._ties = ties_of(
            self._config, {key: weight.shape for key, weight in self._base.items()}, skeleton
        )
        for first, *rest in self._ties:
            self._now |= {name: _renamed(self._base[first], name) for name in rest if name not in self._base}
        self._original = dict(self._now)
        types = [str(each["model_type"]) for each in configs.values() if "model_type" in each]
        self._finder = Finder(self._now.values(), types, skeleton if isinstance(skeleton, Loaded) else None)
        self._conv1d = has_conv1d({weight.layer: weight.shape for weight in weights})
        self._copies = set[str]()
        """The keys of the weights that training gave a copy of their own."""
        self.named = set[str]()
        """The keys of the weights that an adapter names."""
        self._parts: dict[str, list[tuple[str, int]]] | None = None
        self.has_new_head = False
        self.resized: int | None = None
        """After `finish`, the new size of the vocabulary."""
        self.untied: list[str] = []
        """After `finish`, the tied weights that now differ."""

    def attach(self, adapter: Adapter) -> None:
        before = dict(self._now)
        changes = [each for change in adapter.changes for each in self._as_stored(change, adapter)]
        saved, keys, tokens = self._targets(adapter, changes)
        self.named.update(saved, keys, tokens)
        self._attach_saved(list(zip(adapter.saved, saved, strict=True)), before)
        self._attach_tokens(adapter, tokens)
        updated = dict[tuple[str, bool, int], Tensor]()
        for change, key in zip(changes, keys, strict=True):
            weight, up = self._now[key], change.update.up
            if (other := updated.setdefault((key, not change.update.down, change.first_row), up)) is not up:
                raise refused(up, f"and {other.name} both mean {key}", _OTHER_BASE)
            self._now[key] = _with(weight, weight.tensor, (*weight.updates, self._fitted(change, weight)))

    def finish(self) -> list[Weight]:
        """Return the merged model's weights. The tied ones that the base lacks are among them if any are untied."""
        self._settle_vocabulary()
        now = dict(self._now)
        for group in (group for group in self._ties if self.named.intersection(group)):
            first, *rest = self._tied_with(group[0])
            if differing := [key for key in rest if not same_weights(now[first], now[key])]:
                self.untied += [first, *differing]
        if not (self._ties or self._skeleton):
            self._refuse_unknown_tie()
        if not self.untied:
            now = {
                key: weight for key, weight in now.items() if key in self._base or key not in self._original
            }
        if now.keys() == self._base.keys():
            return list(now.values())
        return sorted(now.values(), key=lambda weight: natural_key(weight.name))

    def _as_stored(self, change: Change, adapter: Adapter) -> Iterator[Change]:
        """Yield a change for each weight that holds a part of what training saw as one."""
        update, stack = change.update, change.module
        if parts := self._stored_rows(change):
            for key, start in parts:
                up = _among_zeros(update.up, self._base[key].shape[0], start)
                yield Change(key.removesuffix(".weight"), "weight", replace(update, up=up), first_row=start)
        elif not update.experts:
            yield change
        elif weight := self._finder.find(f"{stack}.{change.parameter}"):
            yield replace(change, update=replace(update, transposed=self._is_turned(change, weight, adapter)))
        elif change.peft_version < _STACKS_SINCE:
            advice = "Merge this adapter with the release of PEFT that wrote it."
            raise refused(
                update.up, "adapts a stack of experts in the layout from before PEFT 0.19.1", advice
            )
        elif self._finder.find(f"{stack}.{update.experts}.down_proj.weight"):
            raise refused(update.up, "is for fewer experts than the input has", _OTHER_BASE)
        else:
            matrices = MATRICES[change.parameter]
            for number in range(update.experts):
                for part, matrix in enumerate(matrices):
                    own = of_expert(update, number, part, len(matrices))
                    yield Change(f"{stack}.{number}.{matrix}", "weight", own)

    def _stored_rows(self, change: Change) -> list[tuple[str, int]]:
        """Find a matrix that transformers cuts from a fused one as it loads, or joins from several."""
        loaded, update = self._skeleton, change.update
        if not (isinstance(loaded, Loaded) and update.down) or update.experts or update.magnitude:
            return []
        if self._parts is None:
            self._parts = loaded.stored_rows({key: weight.shape for key, weight in self._base.items()})
        name = f"{change.module}.weight"
        forms = (name, loaded.trunk + name, name.removeprefix(loaded.trunk))
        fitting = (each for each in forms if loaded.shapes.get(each, ())[:1] == update.up.shape[:1])
        return self._parts.get(next(fitting, ""), [])

    def _is_turned(self, change: Change, weight: Weight, adapter: Adapter) -> bool:
        """Tell whether a stack has the transpose of the factors' product. Its shape shows it, or its partner's."""
        for each in (change, *(each for each in adapter.changes if each.module == change.module)):
            stack = self._finder.find(f"{each.module}.{each.parameter}")
            if stack and len(stack.shape) == 3 and stack.shape[1] != stack.shape[2]:
                return each.update.up.shape[0] != stack.shape[1]
        loaded = self._skeleton
        if (
            isinstance(loaded, Loaded)
            and change.peft_version >= _STACKS_SINCE
            and not loaded.converts(weight.name)
        ):
            return loaded.is_transposed(loaded.place(weight.name) or weight.name)
        advice = "Merge this adapter with PEFT." if can_ask_transformers() else INSTALL
        raise refused(change.update.up, "is for square experts, and nothing shows which way they lie", advice)

    def _targets(self, adapter: Adapter, changes: Sequence[Change]) -> list[list[str]]:
        """Find the keys of the weights for the saved tensors, the changes and the tokens. Raise if any has none."""
        find = self._finder.find
        found = (
            [(each.tensor, find(each.name) or self._task_head(each)) for each in adapter.saved],
            [
                (c.update.up, find(f"{c.module}.{c.parameter}") or find(f"{c.module}.in_proj_{c.parameter}"))
                for c in changes
            ],
            [(each.tensor, find(f"{each.module}.weight")) for each in adapter.tokens],
        )
        if missing := dict.fromkeys(
            tensor.name for each in found for tensor, weight in each if weight is None
        ):
            layers = (weight.key for weight in self._base.values() if len(weight.shape) > 1)
            unasked = "model_type" in self._config and not (self._skeleton or can_ask_transformers())
            raise InputError(
                f"{adapter.checkpoint.shown} has tensors for weights that the input lacks: {some(missing)}.\n"
                f"{_OTHER_BASE} It has {some(layers, 3)}."
                + f" They may be renamed on loading. {INSTALL}"
                * unasked
            )
        return [[weight.key for _, weight in each if weight] for each in found]

    def _task_head(self, saved: Saved) -> Weight | None:
        if not (
            saved.is_copy
            and (TASK_HEAD.match(saved.name) or _POOLER.match(saved.name))
            and "" in self._configs
        ):
            return None
        weight = self._now[saved.name] = Weight(replace(saved.tensor, name=saved.name))
        self._finder.add(weight)
        self.has_new_head = True
        return weight

    def _attach_saved(self, saved: Sequence[tuple[Saved, str]], before: Mapping[str, Weight]) -> None:
        originals, copies = dict[str, Tensor](), dict[str, Tensor]()
        for each, key in saved:
            other = (copies if each.is_copy else originals).setdefault(key, each.tensor)
            if not same_values(other, each.tensor):
                raise refused(each.tensor, f"and {other.name} both mean {key}, but differ")
        self._copies.update(copies)
        for key, tensor in list(originals.items()):
            originals = dict.fromkeys(self._tied_with(key), tensor) | originals
        for key, tensor in (originals | copies).items():
            weight = self._now[key]
            if key in before and self._is_changed(key):
                if weight.encoding or not same_values(weight.tensor, tensor):
                    advice = "If it was trained on top of that one, merge them in two runs."
                    raise refused(tensor, f"would overwrite what an earlier adapter did to {key}", advice)
                continue
            if TASK_HEAD.match(key) and tensor.shape != weight.shape and tensor.shape[1:] == weight.shape[1:]:
                self.has_new_head = True  # for another number of labels
            else:
                self._check_replacement(weight, tensor)
            self._now[key] = _with(weight, replace(tensor, name=weight.name), ())

    def _attach_tokens(self, adapter: Adapter, keys: Sequence[str]) -> None:
        """Replace the rows that were trained. PEFT gives an embedding's to the weights that are tied to it too."""
        trained = dict(zip(keys, adapter.tokens, strict=True))
        copies = (
            each for each in adapter.saved if each.is_copy and ".token_adapter." not in each.tensor.name
        )
        apart = {weight.key for each in copies if (weight := self._finder.find(each.name))}
        for key, tokens in list(trained.items()):
            if "embed" in key or key == self._tied_with(key)[0]:
                trained = {each: tokens for each in self._tied_with(key) if each not in apart} | trained
        for key, tokens in trained.items():
            weight, rows = self._now[key], max(tokens.rows) + 1
            if not weight.floating or tokens.tensor.shape[1:] != weight.shape[1:]:
                raise refused(
                    tokens.tensor, f"is {list(tokens.tensor.shape)}, but {_described(weight)}", _OTHER_BASE
                )
            tensor = weight.tensor
            if rows > weight.shape[0]:
                if (
                    weight.encoding
                    or sum(row >= weight.shape[0] for row in {*tokens.rows}) < rows - weight.shape[0]
                ):
                    why = (
                        f"has row {rows - 1:,}, but {_described(weight)} and the rows between were not saved"
                    )
                    raise refused(tokens.tensor, why, "Save the adapter with save_embedding_layers=True.")
                tensor = _among_zeros(tensor, rows)
            self._now[key] = _with(
                weight, tensor, (*weight.updates, Update(tokens.tensor, None, 1, rows=tokens.rows))
            )

    def _check_replacement(self, weight: Weight, tensor: Tensor) -> None:
        if not (tensor.dtype in WIDE_FLOATS if weight.floating else tensor.dtype == weight.dtype):
            raise refused(tensor, f"is {tensor.dtype}, and cannot replace the {weight.dtype} of {weight.key}")
        resized = (
            len(tensor.shape) == len(weight.shape)
            and tensor.shape[1:] == weight.shape[1:]
            and not weight.component
            and has_row_per_token(weight.name, weight.shape, stated(self._config, "vocab_size"))
        )
        if tensor.shape != weight.shape and not resized:
            raise refused(tensor, f"is {list(tensor.shape)}, but {_described(weight)}", _OTHER_BASE)

    def _fitted(self, change: Change, weight: Weight) -> Update:
        """Return the update turned the way that the weight is stored. Raise if it does not fit."""
        update, up, down = change.update, change.update.up, change.update.down
        if not weight.floating or (weight.encoding and len(weight.shape) > 2):
            advice = "Convert the input to bf16 first." if weight.encoding else _OTHER_BASE
            raise refused(up, f"is for {weight.key}, which is {weight.tensor.dtype}", advice)
        if weight.updates and weight.updates[0].experts != update.experts:
            raise refused(
                up, f"divides {weight.key} in another way than an earlier adapter", "Merge them in two runs."
            )
        if down is None:
            if up.shape != weight.shape:
                raise refused(up, f"is {list(up.shape)}, but {_described(weight)}", _OTHER_BASE)
            return update
        made = (up.shape[0], *down.shape[1:])
        if update.experts:
            if (stack := (update.experts, *made[:: -1 if update.transposed else 1])) != weight.shape:
                raise refused(up, f"makes an update of {list(stack)}, but {_described(weight)}", _OTHER_BASE)
            return update
        straight = not update.transposed and _same_matrix(made, weight.shape)
        is_conv1d = last_word(weight.layer) in CONV1D
        turned = len(made) == 2 and made[::-1] == weight.shape
        turned &= update.transposed or change.fan_in_fan_out or is_conv1d
        if not (straight or turned):
            shape = list(made[::-1] if update.transposed else made)
            raise refused(up, f"makes an update of {shape}, but {_described(weight)}", _OTHER_BASE)
        if straight and turned:
            # PEFT goes by each layer's class, and saves in fan_in_fan_out only what it found for the last.
            if is_conv1d:
                turned = change.fan_in_fan_out if self._conv1d is None else self._conv1d
            else:  # transformers has no Conv1D of another name
                turned = "model_type" not in self._configs[weight.component]
        return replace(update, transposed=turned)

    def _is_changed(self, key: str) -> bool:
        return self._now[key] is not self._original.get(key)

    def _settle_vocabulary(self) -> None:
        """Bring every weight with a row per token to the size that the adapters give one of them."""
        resized = [
            k for k, w in self._original.items() if self._now[k].shape != w.shape and not TASK_HEAD.match(k)
        ]
        if not resized:
            return
        old, new = self._original[resized[0]].shape[0], self._now[resized[0]].shape[0]
        shared = [key for group in self._ties for key in self._tied_with(group[0])]
        for key in dict.fromkeys([*self._base, *shared]):
            weight = self._now[key]
            if weight.shape[:1] == (new,) or not has_row_per_token(key, self._original[key].shape, old):
                continue
            if (
                weight.shape[0] < new
                or weight.encoding
                or any(each.down or max(each.rows, default=new) >= new for each in weight.updates)
            ):
                raise InputError(
                    f"The adapter resizes {printable(resized[0])} from {old:,} to {new:,} tokens, but not "
                    f"{printable(key)}.\nSave it with both the embedding and the head, as in modules_to_save."
                )
            self._now[key] = _with(
                weight, replace(weight.tensor, shape=(new, *weight.shape[1:])), weight.updates
            )
        self.resized = new

    def _tied_with(self, key: str) -> list[str]:
        """List the weights that have this one's values in the base, itself among them.

        With no word from the config on a head that the base lacks, an adapter that names it shows that there is one.
        """
        group, declared = (
            next((each for each in self._ties if key in each), [key]),
            self._skeleton or declares_tied_head(self._config),
        )
        return [
            name
            for name in group
            if name == key
            or (
                (name in self._base or declared or name in self.named)
                and same_weights(self._original[key], self._original[name])
            )
        ]

    def _refuse_unknown_tie(self) -> None:
        """Raise if an embedding or a head changed, and the weights that may be tied to it are not known."""
        size = stated(self._config, "vocab_size")
        tables = [
            w.key
            for w in self._base.values()
            if len(w.shape) == 2 and has_row_per_token(w.name, w.shape, size)
        ]
        if not (declares_tied_head(self._config) and (len(tables) == 1 or stated(self._config, TIE))):
            return
        if changed := [
            k for k in tables if k in self._copies or any(not u.rows for u in self._now[k].updates)
        ]:
            raise InputError(
                f"The adapter changes {some(changed)}, and prep does not know which weights are tied to it. "
                "They would change too, though they did not in training.\n"
                + (
                    "Save the input with its head, and with tie_word_embeddings set to false."
                    if can_ask_transformers()
                    else INSTALL
                )
            )


def _with(weight: Weight, tensor: Tensor, updates: tuple[Update, ...]) -> Weight:
    """Return a weight with other values, which keeps its type unless that is too narrow for them."""
    new = Weight(tensor, weight.encoding if tensor is weight.tensor else None, weight.component)
    new.updates, new.dtype = updates, "BF16" if weight.encoding or weight.dtype in FP8 else weight.dtype
    return new


def _among_zeros(tensor: Tensor, rows: int, start: int = 0) -> Tensor:
    """Return a tensor of so many rows, in which this one's begin at `start`."""
    source = _Padded(tensor, start * tensor.bytes // max(1, tensor.shape[0]))
    return Tensor(tensor.name, tensor.dtype, (rows, *tensor.shape[1:]), source, 0)


def _renamed(weight: Weight, name: str) -> Weight:
    return Weight(replace(weight.tensor, name=name), weight.encoding, weight.component)


def _same_matrix(first: Sequence[int], second: Sequence[int]) -> bool:
    """Compare shapes. A convolution's factor may be saved flat, and a Linear layer's as a 1 x 1 convolution."""
    if len(first) == len(second) or len(second) < 2:
        return first == second
    return (first[0], math.prod(first)) == (second[0], math.prod(second))


def _described(weight: Weight) -> str:
    return f"{weight.key} is {list(weight.shape)}"
