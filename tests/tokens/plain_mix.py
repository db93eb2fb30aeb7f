"""A mix as its manual states it, one document at a time and all in memory. The real one is tested against this."""

import itertools
from collections import Counter
from math import inf

import numpy as np


class TooSmall(Exception):
    pass


def _shuffled(items, seed):
    return [items[at] for at in np.argsort(np.random.PCG64(seed).random_raw(len(items)), kind="stable")]


def _blend(inputs, weights, total, when_empty, seen, skip=(), in_val=(), epochs=()):
    """Return the places taken, as (input, number, document), and each input's counts."""
    counts, given, reading = [Counter() for _ in inputs], [0] * len(inputs), [bool(each) for each in weights]
    tag = object()

    def read(number):
        whole, part = divmod(epochs[number] if epochs else 1, 1)
        rest = round(part * sum(len(document) for _, document in inputs[number]))
        for left in itertools.repeat(inf) if when_empty == "repeat" else [inf] * int(whole) + [rest]:
            fresh = False
            for place, document in inputs[number]:
                if left <= 0:
                    return
                left -= len(document)
                owner = (tag, number, place)
                held_out = document in in_val
                first = not held_out and (seen is None or seen.setdefault(document, owner) == owner)
                duplicate = not (first or held_out)
                counts[number].update(
                    consumed=len(document), duplicates=int(duplicate), held_out=int(held_out)
                )
                fresh |= first
                yield (number, place, document) if first else ()
            if not fresh:
                return

    def take(total):
        taken, tokens = [], 0
        while any(reading) and (total is None or tokens < total):
            number = min(itertools.compress(range(len(inputs)), reading), key=lambda n: given[n] / weights[n])
            if found := next(filter(None, streams[number]), None):
                taken.append(found)
                tokens, given[number] = tokens + len(found[2]), given[number] + len(found[2])
                counts[number].update(tokens=len(found[2]), documents=1)
            elif when_empty == "go on":
                reading[number] = False
            elif when_empty == "stop":
                break
            else:
                raise TooSmall
        return taken

    streams = [read(number) for number in range(len(inputs))]
    if len(skip) == 1:
        take(skip[0])
    for stream, own, tokens in zip(streams, counts, skip if len(skip) > 1 else (), strict=False):
        while own["consumed"] < tokens and next(stream, None) is not None:
            pass
    counts[:] = [Counter(skipped=own["consumed"]) for own in counts]
    return take(total), counts


def plain_mix(inputs, keys):
    """Return the places in each val, those in train, and counts by input. An input maps a split to its documents."""
    weights, tokens, skip = keys.get("weights"), keys.get("tokens"), keys.get("skip_tokens", ())
    seen, seed = {} if keys.get("dedup") else None, keys.get("seed", 0)
    val, train = ([list(enumerate(map(tuple, each[split]))) for each in inputs] for split in ("val", "train"))
    val_sizes, sizes = ([sum(map(len, each[split])) for each in inputs] for split in ("val", "train"))
    epochs = keys.get("epochs", ())
    shares = [size * count for size, count in zip(sizes, epochs, strict=True)] if epochs else weights
    groups = [([each], [1]) for each in val] if keys.get("val") == "each" else [(val, shares or val_sizes)]
    blends = [_blend(*group, keys.get("val_tokens"), "stop" if shares else "go on", seen) for group in groups]
    vals, val_counts = [taken for taken, _ in blends], [own for _, counts in blends for own in counts]
    if keys.get("sample") == "random":
        train = [_shuffled(each, [seed, size, len(each)]) for each, size in zip(train, sizes, strict=True)]
    sizes = shares if epochs else sizes
    if len(skip) > 1 and any(left := [max(0, size - each) for size, each in zip(sizes, skip, strict=True)]):
        sizes = left
    when_empty = "go on" if not weights else "fail" if tokens else "stop"
    when_empty = "repeat" if tokens and keys.get("repeat") and not epochs else when_empty
    in_val = {document for each in val for _, document in each}
    taken, counts = _blend(train, weights or sizes, tokens, when_empty, seen, skip, in_val, epochs)
    if sum(len(document) for *_, document in taken) < (tokens or 1):
        raise TooSmall
    for own, of_val in zip(counts, val_counts, strict=True):
        own.update(duplicates=of_val["duplicates"], val_tokens=of_val["tokens"])
    return vals, _shuffled(taken, seed) if keys.get("shuffle") else taken, counts
