"""The phases of `evaluate`: the reference runs once, and then each input is scored against it.

The reference's part holds its last block's output, which is far smaller than its logits.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from prep.checkpoints.tokenizer_files import lists_every_token, token_ids
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.engine.job import Job
from prep.engine.parts import PartWriter, read_part
from prep.engine.phases import Map, Resources, Unit
from prep.engine.stage import Stage
from prep.inference.activations import RoundedInputs
from prep.inference.candidates import ComparedModels
from prep.inference.devices import resolve_devices, torch_threads
from prep.inference.evaluation import SampleScore
from prep.inference.runner import Runner, check_positions, checked_skeleton
from prep.inference.samples import equal_lengths

UNIT_TOKENS = 16_384
"""A model's weights are read once for this many."""
_BATCH_TOKENS = 512
_HEAD_TOKENS = 128
"""How many tokens' logits are in memory at once. A block of more would come fresh from the kernel each time."""
_CPU_SCORED_VALUES = 1 << 18
"""So that the passes over some logits stay in the cache."""


class Scorer:
    def __init__(
        self, comparison: ComparedModels, reference: str, samples: Sequence[Array], device: str, job: Job
    ) -> None:
        """Raise for a model that cannot be run on the samples, or be compared with the reference."""
        self._candidates, self._reference, self._samples = comparison.candidates, reference, samples
        self._asked, self._job, self._workers = device, job, job.workers
        self._resources = Resources(memory=4 << 30, gpus=int(device != "cpu"))
        self._stored = {location: each.stored() for location, each in self._candidates.items()}
        self._roundings = {location: each.roundings() for location, each in self._candidates.items()}
        self._check(comparison)
        self._runners: dict[str, Runner] = {}
        self._groups = list(_groups(samples))
        keep_freed_blocks()

    @functools.cached_property
    def _device(self) -> str:
        """Chosen where the model runs, since a cluster's driver may have no GPU."""
        return resolve_devices([self._asked], self._job)[0]

    def reference_phase(self) -> Map[int]:
        units = [Unit(_part(group), group, [_part(group)]) for group in range(len(self._groups))]
        return Map(
            units.copy,
            self._store_reference,
            total=len(units),
            threads=1,
            label="Running the reference",
            resources=self._resources,
        )

    def scoring_phase(self, locations: Sequence[str]) -> Map[tuple[str, int]]:
        units = [
            Unit(f"input {number} samples {group}", (location, group))
            for number, location in enumerate(locations)
            for group in range(len(self._groups))
        ]
        return Map(
            units.copy, self._score, total=len(units), threads=1, label="Scoring", resources=self._resources
        )

    def scores(self, stage: Stage, number: int) -> list[SampleScore]:
        """Collect the results for the location with this number."""
        keys = (f"input {number} samples {group}" for group in range(len(self._groups)))
        return [SampleScore(*each) for key in keys for each in stage.unit_results[key]]

    def rounds_inputs(self, location: str) -> bool:
        return bool(self._roundings[location])

    def _check(self, comparison: ComparedModels) -> None:
        tokenizer, first = comparison.companions, self._candidates[self._reference]
        sizes = {}
        for location, each in self._candidates.items():
            if token := each.other_token(tokenizer):
                raise InputError(f"{first.shown} and {each.shown} have different vocabularies: {token}.")
            model = checked_skeleton(self._stored[location]).model
            if (head := model.get_output_embeddings()) is None or not model.can_generate():
                raise InputError(f"{each.shown} is a {type(model).__name__}, which predicts no next token.")
            sizes[each.shown] = len(head.weight)
            check_positions(model, each.shown, self._samples, "max_length")
        needed = 1 + max(int(ids.max()) for ids in self._samples)
        # Rows past the tokenizer's last id are padding, in which variants may differ.
        if len(set(sizes.values())) > 1:
            known = lists_every_token(tokenizer)
            needed = 1 + max(token_ids(tokenizer).values()) if known else max(sizes.values())
        for shown, size in sizes.items():
            if size < needed:
                raise InputError(
                    f"{shown} has another vocabulary: {size:,} tokens, where {needed:,} are needed."
                )

    def _runner(self, location: str) -> Runner:
        """Keep the reference's runner and one more, since each holds its embedding and its head."""
        if location not in self._runners:
            self._runners = {key: each for key, each in self._runners.items() if key == self._reference}
            self._runners[location] = Runner(self._stored[location], self._device)
        return self._runners[location]

    def _ids(self, batch: Sequence[int]) -> list[Array]:
        return [self._samples[number] for number in batch]

    def _last_outputs(self, location: str, group: int) -> list[torch.Tensor]:
        """Run all blocks of a model on each batch of a group."""
        runner = self._runner(location)
        states = [runner.embed(self._ids(batch)) for batch in self._groups[group]]
        for number in range(len(runner.blocks)):
            with runner.loaded(number), self._rounding(location):
                for at, (hidden, arguments) in enumerate(states):
                    states[at] = runner.run(number, hidden, arguments), arguments
        return [hidden for hidden, _ in states]

    def _rounding(self, location: str) -> AbstractContextManager[Any]:
        """Return a context that rounds the inputs of the layers that are loaded now."""
        runner, weights = self._runner(location), {}
        for name, rounding in self._roundings[location].items():
            if not (weight := runner.model.get_parameter(runner.skeleton.place(name))).is_meta:
                weights[weight] = rounding
        return RoundedInputs(weights) if weights else nullcontext()

    def _store_reference(self, stage: Stage, group: int) -> None:
        with torch_threads(self._workers):
            outputs = self._last_outputs(self._reference, group)
        part = PartWriter(stage, _part(group))
        for hidden in outputs:
            part.add(list(hidden.shape), hidden=hidden.cpu().contiguous().numpy())
        part.close()

    def _score(self, stage: Stage, item: tuple[str, int]) -> list[SampleScore]:
        location, group = item
        parts, found = read_part(stage, stage.required(_part(group))), list[SampleScore]()
        with torch_threads(self._workers):
            outputs = None if location == self._reference else self._last_outputs(location, group)
            for at, (batch, part) in enumerate(zip(self._groups[group], parts, strict=True)):
                theirs = torch.tensor(part.array("hidden", np.float32).read(), device=self._device).view(
                    part.data
                )
                found += self._score_batch(
                    location, self._ids(batch), theirs, outputs[at] if outputs else theirs
                )
        if not np.isfinite(found).all():
            raise InputError(
                f"{self._candidates[location].shown} or the reference gives NaN or infinite logits."
            )
        return found

    def _score_batch(
        self, location: str, ids: Sequence[Array], reference: torch.Tensor, own: torch.Tensor
    ) -> list[SampleScore]:
        targets = torch.from_numpy(np.stack(ids)[:, 1:].astype(np.int64)).to(self._device)
        rows = (torch.split(each[:, :-1].flatten(0, 1), _HEAD_TOKENS) for each in (reference, own))
        found: list[torch.Tensor] = []
        for theirs, ours, wanted in zip(*rows, torch.split(targets.flatten(), _HEAD_TOKENS), strict=True):
            expected = self._logits(self._reference, theirs)
            given = expected if location == self._reference else self._logits(location, ours)
            step = max(1, _CPU_SCORED_VALUES // given.shape[1]) if self._device == "cpu" else _HEAD_TOKENS
            found += map(_token_scores, *(torch.split(each, step) for each in (expected, given, wanted)))
        sums = torch.cat(found).cpu().double().view(*targets.shape, -1).sum(1)
        return [SampleScore(targets.shape[1], *each) for each in sums.tolist()]

    def _logits(self, location: str, hidden: torch.Tensor) -> torch.Tensor:
        with self._rounding(location):
            return self._runner(location).logits(hidden[None])[0]


def _token_scores(expected: torch.Tensor, given: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return a row for each token, with the figures of `SampleScore` after its first."""
    size = min(expected.shape[1], given.shape[1])
    p, q = (each[:, :size].log_softmax(1) for each in (expected, given))
    losses = [-each.gather(1, targets[:, None])[:, 0] for each in (q, p)]
    same = _top(p) == _top(q)
    divergence = q.neg_().add_(p).mul_(p.exp_()).sum(1)
    return torch.stack([*losses, divergence, same], 1)


def _top(values: torch.Tensor) -> torch.Tensor:
    # On a CPU, numpy's argmax uses vector instructions and torch's does not.
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)


def _groups(samples: Sequence[Array]) -> Iterator[list[list[int]]]:
    """Divide the samples into batches, and those into the groups that a unit runs."""
    group, tokens = list[list[int]](), 0
    for batch in equal_lengths(samples, _BATCH_TOKENS):
        group.append(batch)
        if (tokens := tokens + len(batch) * len(samples[batch[0]])) >= UNIT_TOKENS:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _part(group: int) -> str:
    return f"reference {group}"
