"""Makes a checkpoint and its config fit each other, or refuses them, so that the folder loads as what was trained.

The cheap witnesses come first: the config's sizes, and the headers of the base model. transformers is asked only
where they do not clear the checkpoint.
"""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.architectures import (
    IN_BLOCK,
    TASK_HEAD,
    TIE,
    Config,
    Shape,
    Shapes,
    class_of,
    depth_of,
    describes_weights,
    embedding_and_head,
    has_row_per_token,
    is_whole_mixture,
    may_be_tied,
    size_problem,
    stated,
    with_settings,
)
from prep.checkpoints.checkpoint import SAFETENSORS, TORCH, Checkpoint, locate, read_checkpoint, stripped
from prep.checkpoints.header import WIDE_FLOATS, Tensor
from prep.checkpoints.model import Companions, Model, find_companions
from prep.checkpoints.names import is_standard, weight_groups, wrapper_prefix
from prep.checkpoints.skeletons import (
    BUFFER,
    INSTALL,
    Loaded,
    Misfit,
    Skeleton,
    built_by_transformers,
    can_ask_transformers,
    classes_for,
    from_sizes,
)
from prep.core.errors import InputError, SettingsError
from prep.core.secrets import redact
from prep.core.untrusted import natural_key, printable, some

_PEFT = re.compile(r"base_model\.model\..*|.*\.lora_(embedding_)?[AB]\.default(\.weight)?")
_CALIBRATION = re.compile(r"(.*[._])?(scale|scales|zero_point|amax|scaled_fp8|offset)([._]\w+)?")
_DRAFT_LAYERS = re.compile(r"nextn|mtp")
_MOST_WRAPPERS = 4
_SAMPLED_NAMES = 1000
_BASE = "the base model"


class DoesNotFit(InputError):
    """The message says how, and goes on a sentence that names the checkpoint."""


def with_base_model(model: Model, location: str, pins: Mapping[str, str]) -> Model:
    """Return a model whose config and companions are those of another folder or hub repository."""
    checkpoint, (folder, name) = model.only, locate(location, pins, ("config.json",))
    if "config.json" not in folder.names or name not in (None, "config.json"):
        raise InputError(
            f"base_model: {redact(location)} is not a model folder or a hub model with a config.json."
        )
    found = find_companions(folder)
    # transformers would apply an adapter that lies beside the base model to these weights too.
    files = {path: blob for path, blob in found.files.items() if not path.startswith("adapter_")}
    companions = Companions(files, [*found.left_out, *(path for path in found.files if path not in files)])
    origin = replace(checkpoint.origin, has_base_model=True)
    moved = replace(checkpoint, folder=folder, whole_folder=True, origin=origin)
    return Model(model.shown, [moved], companions, folder.shown, [folder, *model.sources])


def fitted(model: Model, way_out: str, thorough: bool) -> Model:
    """Return the model with the names, weights and config that load. Raise, ending with `way_out`, if there are none.

    Unless it is `thorough`, transformers is imported only for a trainer's file, or if something looks wrong.
    """
    for number, checkpoint in enumerate(model.checkpoints):
        _refuse_unfinished(checkpoint)
        if prefix := wrapper_prefix([tensor.name for tensor in checkpoint.tensors]):
            checkpoint = stripped(checkpoint, prefix).noting(f"removed the prefix {prefix}")
        try:
            checkpoint, config = _Fitter(checkpoint).fit(thorough)
        except DoesNotFit as error:
            raise InputError(
                f"{checkpoint.shown} would not load as it was trained with the config in {checkpoint.folder.shown}: "
                f"{error}\n{way_out}"
            ) from None
        model = replace(
            model, checkpoints=[*model.checkpoints[:number], checkpoint, *model.checkpoints[number + 1 :]]
        )
        model = model.with_config(config, number)
    return model


def _refuse_unfinished(checkpoint: Checkpoint) -> None:
    names = [tensor.name for tensor in checkpoint.tensors]
    is_adapter = checkpoint.stem == "adapter_model" and not checkpoint.origin.has_base_model
    if not is_adapter and (name := next(filter(_PEFT.fullmatch, names), None)):
        raise SettingsError(
            f"The folder made from {checkpoint.shown} would load with random weights.\n"
            f"Names such as {printable(name)} are those of a PEFT adapter that is not merged. "
            "Give the base model as input, and this checkpoint as lora, with its adapter_config.json beside it."
        )
    if 2 * len(empty := [t.name for t in checkpoint.tensors if t.shape == (0,)]) > len(names):
        raise InputError(
            f"{checkpoint.shown} has empty tensors in place of its weights: {some(empty, 2)}.\n"
            "If ZeRO-3 or FSDP trained it, gather the weights from all ranks first, as zero_to_fp32.py does."
        )


@dataclass(frozen=True)
class _Weights:
    """A checkpoint's tensors by the name of the weight that they hold."""

    groups: Mapping[str, Sequence[Tensor]]
    shapes: Shapes
    packed: Collection[str] = ()
    """The quantised weights, whose tensors may have other shapes than their values."""

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "_Weights":
        if not any(t.dtype not in (*WIDE_FLOATS, "I64", "BOOL") and len(t.shape) > 1 for t in tensors):
            return cls({t.name: (t,) for t in tensors}, {t.name: t.shape for t in tensors})
        groups, shapes, packed = dict[str, Sequence[Tensor]](), dict[str, Shape](), set[str]()
        for name, group in weight_groups(tensors).items():
            if (
                codes := max(group, key=lambda t: (t.dtype not in WIDE_FLOATS, t.bytes))
            ).dtype in WIDE_FLOATS:
                groups |= {t.name: (t,) for t in group}
                shapes |= {t.name: t.shape for t in group}
            else:
                groups[name], shapes[name] = group, codes.shape
                packed.add(name)
        return cls(groups, shapes, packed)

    def is_idle(self, name: str) -> bool:
        """Tell whether a tensor is no weight of the model: a buffer, or a quantised model's calibration."""
        return bool(BUFFER.fullmatch(name) or (self.packed and _CALIBRATION.fullmatch(name)))


Build = Callable[[Config], Skeleton | None]


class _Fitter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config, origin = checkpoint, checkpoint.read_config(), checkpoint.origin
        saved_whole = origin.format == SAFETENSORS or (
            origin.format == TORCH and is_standard(checkpoint.stem)
        )
        self._published = saved_whole and not origin.has_base_model
        """Whether the weights were saved with this config. Then they may have parts that its class does not use."""

    def fit(self, thorough: bool) -> tuple[Checkpoint, Config]:
        checkpoint, config, problem = self._checkpoint, self._config, None
        if not checkpoint.config or (checkpoint.stem == "adapter_model" and self._published):
            return checkpoint, config
        if self._published and is_whole_mixture(
            config, {each.name: each.shape for each in checkpoint.tensors}
        ):
            return checkpoint, config
        if any(map(is_stack, checkpoint.tensors)) and self._base_checkpoint:
            theirs = {tensor.name: tensor for tensor in self._base_checkpoint.tensors}
            checkpoint = replace(checkpoint, tensors=unstacked(checkpoint.tensors, theirs))
        # FSDP2 renames the class, and save_pretrained records that name.
        if (name := class_of(config) or "").startswith("FSDP"):
            config = {**config, "architectures": [name.removeprefix("FSDP")]}
            checkpoint = checkpoint.noting(f"set the class to {printable(name.removeprefix('FSDP'))}")
        build = next((each for each in (from_sizes, self._from_base) if each(config)), None)
        try:
            new, settings = self._repaired(checkpoint, config, build) if build else (checkpoint, config)
            if doubt := size_problem(settings, _Weights.of(new.tensors).shapes):
                raise DoesNotFit(f"{doubt}.")
            if build or (self._published and not thorough):
                return new, settings
        except DoesNotFit as error:
            problem = str(error)
        if "auto_map" not in config and built_by_transformers(config):
            return self._repaired(checkpoint, config, built_by_transformers)
        if not (problem or self._published) and describes_weights(config):
            problem = "its weights cannot be checked. Name a base_model that has the model's weights."
        if problem:
            raise DoesNotFit(
                problem if can_ask_transformers() or "model_type" not in config else f"{problem} {INSTALL}"
            )
        return checkpoint, config

    @functools.cached_property
    def _base_checkpoint(self) -> Checkpoint | None:
        with contextlib.suppress(InputError):  # a config and a tokenizer may be all that it has
            if self._checkpoint.origin.has_base_model:
                base = read_checkpoint(self._checkpoint.folder, None)
                is_model = is_standard(base.stem) and not base.origin.part
                return base if is_model and base.inputs() != self._checkpoint.inputs() else None
        return None

    @functools.cached_property
    def _base(self) -> _Weights:
        return _Weights.of(self._base_checkpoint.tensors if self._base_checkpoint else ())

    def _from_base(self, config: Config) -> Skeleton | None:
        old, new = stated(self._config, "vocab_size"), stated(config, "vocab_size")
        shapes = {
            name: (new, *shape[1:]) if old != new and has_row_per_token(name, shape, old) else shape
            for name, shape in self._base.shapes.items()
            if not self._base.is_idle(name)
        }
        ties, pair = [], embedding_and_head(config, shapes)
        if pair and may_be_tied(config) and (pair[1] not in shapes or stated(config, TIE)):
            ties = [pair]
        if pair and may_be_tied(with_settings(config, {TIE: True})):
            shapes.setdefault(pair[1], shapes[pair[0]])
        return Skeleton(_BASE, shapes, ties) if shapes else None

    def _repaired(self, checkpoint: Checkpoint, config: Config, build: Build) -> tuple[Checkpoint, Config]:
        """Mend the prefix, the vocabulary's size, the class and the frozen weights in turn. Raise at anything else."""
        skeleton = build(config)
        assert skeleton
        if prefix := _wrapper([tensor.name for tensor in checkpoint.tensors], skeleton):
            checkpoint = stripped(checkpoint, prefix).noting(f"removed the prefix {printable(prefix)}")
        own = _Weights.of(checkpoint.tensors)
        misfit = self._compare(skeleton, own)
        if (rows := _true_rows(misfit, config)) and (
            resized := build(with_settings(config, {"vocab_size": rows}))
        ):
            checkpoint, config = (
                checkpoint.noting(f"set vocab_size to {rows:,}"),
                with_settings(config, {"vocab_size": rows}),
            )
            skeleton, misfit = resized, self._compare(resized, own)
        has_head = any(map(TASK_HEAD.match, (*misfit.unused, *misfit.shapes)))
        lacking = {*misfit.needed} - {skeleton.place(name) for name in self._frozen(skeleton, misfit)}
        if build is built_by_transformers and (
            has_head or lacking or (misfit.unused and not class_of(config))
        ):
            aside = {*self._checkpoint.origin.outside, *filter(own.is_idle, own.shapes)}
            used = {name: shape for name, shape in own.shapes.items() if name not in aside}
            if found := with_fitting_class(config, used, self._base.shapes):
                config, skeleton = found
                checkpoint, misfit = checkpoint.noting(class_note(config)), self._compare(skeleton, own)
        checkpoint = self._without_unused(checkpoint, skeleton, misfit.unused, prefix)
        if frozen := self._frozen(skeleton, misfit):
            self._check_frozen(own.shapes, frozen, skeleton)
            checkpoint = self._with_frozen(checkpoint, frozen)
            misfit = self._compare(skeleton, _Weights.of(checkpoint.tensors))
        if problem := replace(misfit, unused=[]).problem:
            raise DoesNotFit(f"by {skeleton.by}, {problem}")
        return self._with_usual_names(checkpoint, skeleton), config

    def _compare(self, skeleton: Skeleton, weights: _Weights) -> Misfit:
        misfit = skeleton.compare(weights.shapes)
        packed = {*map(skeleton.place, weights.packed), *(self._base.packed if skeleton.by == _BASE else ())}
        if any(map(skeleton.converts, weights.packed)):  # one that is cut has several places
            packed |= {name for name, (held, _) in misfit.shapes.items() if IN_BLOCK.match(name) and held[1:]}
        return replace(
            misfit, shapes={name: pair for name, pair in misfit.shapes.items() if name not in packed}
        )

    def _without_unused(
        self, checkpoint: Checkpoint, skeleton: Skeleton, unused: list[str], prefix: str
    ) -> Checkpoint:
        """Account for the tensors that the model would ignore. Raise if one of them may have been trained for it."""
        if not unused:
            return checkpoint
        own, declined = _Weights.of(checkpoint.tensors), set(self._checkpoint.origin.outside)
        lists = {block["blocks"] for name in own.shapes.keys() - unused if (block := IN_BLOCK.match(name))}
        settings = {
            **self._config,
            **(text if isinstance(text := self._config.get("text_config"), dict) else {}),
        }
        has_drafts = any(_DRAFT_LAYERS.search(key) and value for key, value in settings.items())

        def is_apart(name: str) -> bool:
            """Tell a part that the class does without, such as BERT's pooler or a draft layer, from one of its own."""
            if (block := IN_BLOCK.match(name)) and block["blocks"] in lists:
                return has_drafts and int(block["number"]) >= (depth_of(self._config) or 0)
            return not (TASK_HEAD.match(name) or skeleton.place(f"{name.rpartition('.')[0]}.weight"))

        left, odd = [], []
        for name in unused:
            if name in self._base.shapes and not TASK_HEAD.match(name):
                continue
            if name in declined or (BUFFER.fullmatch(name) and not self._published):
                left.append(name)
            elif not (own.is_idle(name) or (self._published and is_apart(name))):
                odd.append(name)
        if odd:
            advice = f" If the model is all under {printable(prefix)}, strip={printable(prefix)} leaves out the rest."
            if len(odd) == len(own.shapes):
                advice = " If the names carry a prefix, strip removes it."
            elif not (prefix and {*odd} <= {*checkpoint.origin.outside}):
                advice = ""
            raise DoesNotFit(f"by {skeleton.by}, {some(odd, 3)} would be ignored.{advice}")
        origin = replace(checkpoint.origin, left_out=(*checkpoint.origin.left_out, *left))
        gone = {tensor.name for name in left for tensor in own.groups[name]}
        return replace(
            checkpoint, tensors=[t for t in checkpoint.tensors if t.name not in gone], origin=origin
        )

    def _frozen(self, skeleton: Skeleton, misfit: Misfit) -> list[str]:
        """Name the base model's weights that stand for the missing ones."""
        missing = set(misfit.missing)
        return [name for name in (self._base.shapes if missing else ()) if skeleton.place(name) in missing]

    def _check_frozen(self, own: Shapes, frozen: list[str], skeleton: Skeleton) -> None:
        """Raise if the weights may be absent for another reason than that training left them as they were."""
        config, held, lacked = self._config, set(map(skeleton.place, own)), set(map(skeleton.place, frozen))
        numbers = [
            [int(block["number"]) for name in names if name and (block := IN_BLOCK.match(name))]
            for names in (held, lacked)
        ]
        if len(numbers[1]) == len(lacked) and max(numbers[0], default=math.inf) < min(numbers[1]) < (
            depth_of(config) or 0
        ):
            raise DoesNotFit(
                f"it is whole but for its last layers, from {some(frozen[:1])} on, so the model may have fewer. "
                "Name a base_model of the same depth."
            )
        for embedding, head in (group for group in skeleton.ties if len(group) == 2):
            if head in held and embedding not in held:
                raise DoesNotFit(
                    f"it has {head} without {embedding}, to which the config ties it. Save both."
                )
        if skeleton.by == _BASE and may_be_tied(config) and not embedding_and_head(config, skeleton.shapes):
            tokens = stated(config, "vocab_size") or 0
            tables = {
                name for name, shape in self._base.shapes.items() if has_row_per_token(name, shape, tokens)
            }
            if tables & held and tables & lacked:
                raise DoesNotFit(
                    f"it lacks {some(sorted(tables - held))}, which may be tied to a weight that it has."
                )

    def _with_frozen(self, checkpoint: Checkpoint, frozen: list[str]) -> Checkpoint:
        assert self._base_checkpoint
        tensors = [*checkpoint.tensors, *(tensor for name in frozen for tensor in self._base.groups[name])]
        files = checkpoint.files | {blob.shown: blob for blob in self._base_checkpoint.files.values()}
        note = f"took {len(frozen):,} frozen weights from base_model ({some(frozen, 2)})"
        return replace(checkpoint.with_tensors(tensors), files=files).noting(note)

    def _with_usual_names(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
        """Name each weight as the base model does, and a tied one after its embedding. Other loaders need that."""
        places = {t.name: skeleton.place(t.name) for t in checkpoint.tensors if not skeleton.converts(t.name)}
        names: dict[str | None, str] = {}
        if isinstance(skeleton, Loaded) or any(name != place for name, place in places.items()):
            theirs = (
                n for n in self._base.shapes if not (skeleton.converts(n) or n.endswith((".gamma", ".beta")))
            )
            names = {place: name for name in theirs if (place := skeleton.place(name))}
        for embedding, head in (group for group in skeleton.ties if len(group) == 2):
            if embedding not in places.values() and head in places.values():
                names[head] = names.get(embedding, embedding)
        if not names or _Weights.of(checkpoint.tensors).packed:
            return checkpoint
        renamed = [replace(t, name=names.get(places.get(t.name), t.name)) for t in checkpoint.tensors]
        return (
            checkpoint.with_tensors(renamed) if len({t.name for t in renamed}) == len(renamed) else checkpoint
        )


def _wrapper(names: Sequence[str], skeleton: Skeleton) -> str:
    """Find the prefix under which the model lies, as `net.` in a Lightning module. Raise if there are several."""
    placed, exact = Counter[str](), Counter[str]()
    for name in names[:: 1 + len(names) // _SAMPLED_NAMES]:
        for prefix in itertools.accumulate(
            (f"{part}." for part in name.split(".")[:-1][:_MOST_WRAPPERS]), initial=""
        ):
            placed[prefix] += skeleton.place(name.removeprefix(prefix)) is not None
            exact[prefix] += name.removeprefix(prefix) in skeleton.shapes
    best = max(placed, key=lambda each: (placed[each], exact[each] == placed[each], -len(each)), default="")
    apart = (each for each in placed if not (each.startswith(best) or best.startswith(each)))
    if rivals := [each for each in apart if 2 * placed[each] > placed[best]]:
        raise DoesNotFit(
            f"it holds several models ({some([best, *rivals])}). Choose one, as in strip={printable(best)}"
        )
    return best if placed[best] else ""


def _true_rows(misfit: Misfit, config: Config) -> int | None:
    """Return the size of the vocabulary, if the checkpoint has another than the config."""
    tokens = stated(config, "vocab_size") or 0
    rows = {
        held[0]
        for name, (held, wanted) in misfit.shapes.items()
        if has_row_per_token(name, wanted, tokens) and held and held[1:] == wanted[1:]
    }
    return rows.pop() if len(rows) == 1 else None


def with_fitting_class(
    config: Config, own: Shapes, spare: Shapes, wanted: str = ""
) -> tuple[dict[str, Any], Skeleton] | None:
    """Find the class, and the number of labels, for which a model uses all of `own` and needs only some of `spare`.

    If a class's name ends with `wanted`, no other will do. Of several, it takes the config's, or else raises.
    """
    config, found = dict(config), dict[str, tuple[dict[str, Any], Skeleton]]()
    outputs = [shape[0] for name, shape in own.items() if TASK_HEAD.match(name) and len(shape) == 2]
    labels = config.get("num_labels") or len(config.get("id2label") or range(2))
    if outputs and labels not in outputs:
        config = {key: value for key, value in config.items() if key not in ("num_labels", "problem_type")}
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(min(outputs))}
        config["label2id"] = {name: int(number) for number, name in config["id2label"].items()}
    names = list(dict.fromkeys(filter(None, [class_of(config), wanted, *classes_for(config)])))
    built = {name: built_by_transformers(config | {"architectures": [name]}) for name in names}
    known = {name: skeleton for name, skeleton in built.items() if skeleton}
    named = {name: skeleton for name, skeleton in known.items() if wanted and name.endswith(wanted)}
    problem = None
    for name, skeleton in (named or known).items():
        # Names under the trunk's prefix come from a model with a head, which must not pass for one without.
        if any(n.startswith(skeleton.trunk) for n in own) > any(
            n.startswith(skeleton.trunk) for n in skeleton.shapes
        ):
            continue
        places = {None, *map(skeleton.place, own)}
        frozen = {
            n: shape
            for n, shape in spare.items()
            if skeleton.place(n) not in places and not TASK_HEAD.match(n)
        }
        if not (problem := skeleton.compare({**frozen, **own}).problem):
            found[name] = config | {"architectures": [name]}, skeleton
    if named and problem and not found:
        raise DoesNotFit(f"as {some(named)}, {problem} Save what training added with modules_to_save.")
    chosen = [name for name in found if name == class_of(config)] or list(found)
    if len(chosen) > 1:
        raise DoesNotFit(f"its weights fit {some(chosen)}. Name the right one in the config's architectures.")
    return found[chosen[0]] if chosen else None


def class_note(config: Config) -> str:
    labels = config.get("id2label")
    return f"set the class to {class_of(config)}" + (f", with {len(labels):,} labels" if labels else "")


_STACK = re.compile(r".+\.experts\.(gate_up_proj|down_proj)")
_MATRICES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
"""The names that an expert's matrices may have, in the order in which they are stacked."""


def is_stack(tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and _STACK.fullmatch(tensor.name) is not None


def unstacked(tensors: Sequence[Tensor], base: Mapping[str, Tensor]) -> list[Tensor]:
    """Divide the stacks as `save_pretrained` does, if every matrix then has its name and shape in the base."""
    found, divided = [], False
    for tensor in tensors:
        names = (tensor.name, tensor.name.replace(".mlp.", ".block_sparse_moe."))
        if tensor.name not in base and is_stack(tensor):
            if not (matrices := next(filter(None, (_matrices(tensor, name, base) for name in names)), None)):
                return list(tensors)
            found += matrices
            divided = True
        else:
            found.append(replace(tensor, name=next((name for name in names if name in base), tensor.name)))
    if not divided or len({each.name for each in found}) < len(found):
        return list(tensors)
    return sorted(found, key=lambda each: natural_key(each.name))


def _matrices(stack: Tensor, name: str, base: Mapping[str, Tensor]) -> list[Tensor]:
    experts, _, parameter = name.rpartition(".")
    count, rows, columns = stack.shape
    for parts in _MATRICES[parameter] if stack.dtype in WIDE_FLOATS and count <= len(base) else ():
        names = [f"{experts}.{number}.{part}.weight" for number in range(count) for part in parts]
        shape = (rows // len(parts), columns)
        if rows % len(parts) == 0 and all(each in base and base[each].shape == shape for each in names):
            return [
                replace(stack, name=each, shape=shape, start=stack.start + number * stack.bytes // len(names))
                for number, each in enumerate(names)
            ]
    return []
