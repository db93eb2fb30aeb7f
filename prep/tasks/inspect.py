"""`task=inspect`: describes a file, an artifact or a tree, or finds the document at a token offset."""

import contextlib
import functools
import logging
import os
from dataclasses import asdict, dataclass, replace

from prep.checkpoints.checkpoint import DCP, SAFETENSORS, TORCH
from prep.checkpoints.inputs import STATE_HELP, STRIP_HELP
from prep.core.quantities import parse_count, show_size
from prep.core.sections import Figures
from prep.core.settings import flag, group, key, location, one_of, text
from prep.engine.job import Job
from prep.engine.manifest import Manifest
from prep.inspection.format import Inspection, ReadKeys
from prep.tasks import revisions_of, task_named
from prep.tasks.task import Answer, Query, Task
from prep.tokenizers.lookup import TokenizerSettings
from prep.tracking.settings import Tracking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifySettings:
    """The keys that `inspect` and `verify` share."""

    input: str | None = key(None, location, "A file or a folder, as a path or a URL.")
    json: bool = key(False, flag, "Print JSON alone on stdout.")
    tokenizer: TokenizerSettings = group(TokenizerSettings)
    dtype: str | None = key(
        None,
        one_of("uint16", "uint32", "int32", "int64"),
        "The type of ids that have no header or manifest. By default the narrowest that holds the vocabulary.",
    )

    def read_keys(self) -> ReadKeys:
        given = self.tokenizer
        name = f"{given.name}@{given.revision}" if given.revision else given.name
        return ReadKeys(None if given == TokenizerSettings() else name, self.dtype, given.eos)


@dataclass(frozen=True)
class InspectSettings(VerifySettings):
    at: int | None = key(
        None,
        parse_count,
        "A token offset in train, from 0. Shows the document there, and its source file and row.",
    )
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)


def inspection_of(name: str) -> Inspection:
    return task.inspection if isinstance(task := task_named(name), Task) else Inspection()


def answer(settings: InspectSettings, job: Job, tracking: Tracking) -> Answer:
    return _describe(settings) if settings.at is None else _document_at(settings, settings.at, job.workers)


def _document_at(settings: InspectSettings, offset: int, workers: int) -> Answer:
    from prep.inspection.document_at import document_at

    if settings.dtype or settings.tokenizer.eos or settings.tokenizer.bos:
        log.warning(
            "dtype, tokenizer.eos and tokenizer.bos have no effect with at=: the manifest gives them."
        )
    report = document_at(settings.input, offset, settings.read_keys().tokenizer, workers)
    return Answer(asdict(report), list(report.lines()), {"at": f"{offset:,}", "source": report.source()})


def _describe(settings: InspectSettings) -> Answer:
    from prep.inspection.artifact import known_faults
    from prep.inspection.describe import describe, format_description

    keys = replace(settings.read_keys(), state=settings.state, strip=settings.strip)
    found, manifest = describe(settings.input, keys, functools.cache(inspection_of))
    if (settings.state or settings.strip) and found["kind"] not in (SAFETENSORS, TORCH, DCP):
        log.warning("state and strip have no effect, since this is not one checkpoint.")
    if manifest:
        artifact = found.get("artifact", found)
        artifact["figures"] = _figures(manifest)
        if faults := known_faults(manifest, revisions_of):
            artifact["state"] = "outdated" if artifact["state"] == "finished" else artifact["state"]
            artifact["notes"] += [f"{fault[0].upper()}{fault[1:]}." for fault in faults]
    figures: Figures = {name: found[name] for name in ("kind", "state") if name in found}
    figures |= {"size": show_size(found["bytes"])} if "bytes" in found else {}
    return Answer(found, list(format_description(found)), figures)


def _figures(manifest: Manifest) -> Figures:
    """Return the figures of the summary that the artifact's job printed."""
    if isinstance(task := task_named(manifest.task), Task):
        with contextlib.suppress(KeyError):  # a manifest of another version may lack one
            return task.figures(manifest)
    return {}


TASK = Query(
    name="inspect",
    about="Describe an artifact, a checkpoint, a GGUF or token file, or a tree of artifacts.",
    example="input=outputs",
    settings=InspectSettings,
    label=lambda settings: os.path.basename(settings.input or ""),
    answer=answer,
)
