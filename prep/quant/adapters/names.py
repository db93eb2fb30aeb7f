"""Finds the weight of the base model that a name in an adapter means."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prep.checkpoints.skeletons import Skeleton
from prep.core.errors import InputError
from prep.core.names import printable, some
from prep.quant.weights import Weight

_LEADING = (
    r"base_model|model|module|_orig_mod|transformer|language_model|text_model|backbone"
    r"|diffusion_model|unet|text_encoder(_\d)?|cond_stage_model|conditioner\.embedders\.0"
)
"""Leading modules that a checkpoint has or lacks, depending on the class and the version that saved it."""
_KOHYA = re.compile(r"(?:lora|lycoris)_(?:(unet|transformer|te\d?)_)?")
_RENAMED = {".vision_model.": ".", ".block_sparse_moe.": ".mlp."}
_RENAMED_IN_EXPERTS = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
"""What files have, and what transformers 5 calls it in a loaded model."""
_DENOISER = ("unet", "transformer")


class Finder:
    def __init__(
        self, weights: Iterable[Weight], model_types: Iterable[str], loaded: Skeleton | None
    ) -> None:
        """A model's type is a wrapper too, as `bert` is in BERT's task models. `loaded` knows transformers' names."""
        self._loaded, self._by_place = loaded, dict[str | None, Weight]()
        self._wrapper = re.compile(rf"({'|'.join([_LEADING, *map(re.escape, model_types)])})\.")
        self._known = defaultdict[str, list[tuple[bool, Weight]]](list)
        """By each spelling, the weights that have it, and whether it is their whole name."""
        self._components = set[str]()
        for weight in weights:
            self.add(weight)

    def add(self, weight: Weight) -> None:
        self._components.add(weight.component)
        if self._loaded and (place := self._loaded.place(weight.name)) and self._is_whole(weight):
            self._by_place[place] = weight
        for form in self._forms(weight.name):
            for spelling in {form, form.replace(".", "_")}:
                self._known[spelling].append((form == weight.name, weight))

    def _is_whole(self, weight: Weight) -> bool:
        """Tell whether transformers loads a weight as it is stored. A stack of experts may be transposed."""
        return not (self._loaded and self._loaded.converts(weight.name)) or (
            len(weight.shape) == 3 and weight.name.endswith("_proj")
        )

    def find(self, name: str) -> Weight | None:
        """Return the weight that transformers gives this name, or else the one that has it in the files."""
        if not self._loaded or (weight := self._by_place.get(name)) is None:
            weight = self._by_name(name)
        if weight is None and self._loaded and not self._loaded.converts(name):
            return self._by_place.get(self._loaded.place(name))
        if weight and self._loaded and name in self._loaded.shapes and not self._is_whole(weight):
            raise InputError(
                f"transformers rearranges {printable(weight.name)} as it loads it, so the adapter's update does not "
                "fit the stored values.\nMerge this adapter with PEFT."
            )
        return weight

    def _by_name(self, name: str) -> Weight | None:
        """Return the weight with this name, or else the only one that has it but for wrappers."""
        components, forms = self._search_for(name)
        for form in forms:
            hits = [hit for hit in self._known.get(form, ()) if hit[1].component in components]
            found = [weight for whole, weight in hits if whole] or [weight for _, weight in hits]
            if len(found) > 1:
                raise InputError(
                    f"The adapter's {printable(name)} may mean any of {some(each.key for each in found)}.\n"
                    "Give as input only the model that it was trained on."
                )
            if found:
                return found[0]
        return None

    def _search_for(self, name: str) -> tuple[Iterable[str], Iterable[str]]:
        """Return the components to look in, and the spellings to try in turn."""
        if not (kohya := _KOHYA.match(name)):
            first, _, rest = name.partition(".")
            if first in self._components:
                return [first], self._forms(rest)
            return self._components, self._forms(name)
        rest, part = name[kohya.end() :].replace(".", "_"), kohya[1] or "unet"
        encoder = "text_encoder" if part in ("te", "te1") else f"text_encoder_{part[2:]}"
        return ["", *(_DENOISER if part in _DENOISER else [encoder])], [
            rest,
            rest.removeprefix("text_model_"),
        ]

    def _forms(self, name: str) -> Iterator[str]:
        """Yield a name, and what is left of it as one wrapper after another is removed."""
        yield name
        while found := self._wrapper.match(name):
            yield (name := name[found.end() :])
        renamed = name
        for old, new in (_RENAMED | _RENAMED_IN_EXPERTS if ".experts." in name else _RENAMED).items():
            renamed = renamed.replace(old, new)
        if renamed != name:
            yield renamed
