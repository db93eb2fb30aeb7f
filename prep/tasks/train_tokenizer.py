"""`task=train_tokenizer`: trains byte-level BPE on a seeded sample of a corpus."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.core.errors import InputError, InputUnavailable, SettingsError, one_line
from prep.core.headlines import Headline
from prep.core.quantities import count_of, parse_count, show_size
from prep.core.sections import Cell, Figures, Section, Table
from prep.core.settings import key, list_of, positive, text
from prep.core.untrusted import printable, some
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.engine.phases import Outcome, Phase, Plan
from prep.engine.stage import Stage
from prep.inspection.format import Format, FoundFile, Inspection, reading_manifest
from prep.tasks.task import Task
from prep.text.dataset import on_error_key
from prep.text.named_sources import DatasetOrSources
from prep.text.report import bad_rows, refuse_skipped_rows, rows_figure, source_figures, source_warnings
from prep.tokenizers import bpe
from prep.tokenizers.lookup import find_tokenizer

if TYPE_CHECKING:
    from prep.engine.parts import StoredBatch
    from prep.tokenizers.training import TextSample

log = logging.getLogger(__name__)

CONFIG, TOKENIZER = "tokenizer_config.json", "tokenizer.json"
MAX_VOCABULARY = 1 << 22
_SHOWN_TOKENS = 40


def _special_token(value: Any) -> str:
    # YAML reads an unquoted [PAD] as a list.
    return f"[{value[0]}]" if isinstance(value, list) and len(value) == 1 else text(value)


@dataclass(frozen=True)
class TrainTokenizerSettings(DatasetOrSources):
    vocab_size: int = key(32_768, positive, "All tokens, with the 256 bytes and the special ones.")
    special_tokens: tuple[str, ...] = key(
        (bpe.EOT,),
        lambda value: bpe.with_end_of_text(list(dict.fromkeys(list_of(_special_token)(value)))),
        f"They take the last ids. `{bpe.EOT}` is added unless one is named like an end of text.",
    )
    pattern: str = key(
        "gpt2",
        bpe.parse_word_pattern,
        f"Cuts text into the words that merges stay within: {', '.join(bpe.PATTERNS)} or a regular expression.",
    )
    sample_bytes: int = key(10**9, positive, "How much text to train on.")
    seed: int = key(0, parse_count, "Chooses the documents of the sample.")
    on_error: str = on_error_key()


def plan(settings: TrainTokenizerSettings, job: Job) -> Plan:
    if not (least := 256 + len(settings.special_tokens)) < settings.vocab_size <= MAX_VOCABULARY:
        raise SettingsError(
            f"vocab_size must be above {least}, the bytes and the special tokens, and at most {MAX_VOCABULARY:,}."
        )
    source = settings.find_files(job, pinned_commits(job.out))

    def draw_and_train(stages: Sequence[Stage]) -> Phase:
        from prep.text.corpus import Corpus
        from prep.text.scanning import ScanCounts, scan
        from prep.tokenizers.training import Sampler

        corpus = Corpus(source.files, settings.read_options())
        sampler = Sampler(corpus, settings.sample_bytes, settings.seed)

        def finish(reading: ScanCounts, candidates: Sequence["StoredBatch"]) -> Outcome:
            if not candidates:
                raise InputError(
                    f"The source has no text. Its rows: {rows_figure(reading.stats()) or 'none'}."
                )
            outcome = _train(stages[0], settings, sampler.sample(candidates))
            choice = corpus.choice_through(len(source.files))
            return replace(outcome, stats=outcome.stats | reading.stats() | source.stats(choice))

        return scan(
            stages[0], corpus, settings.on_error == "skip", sampler.candidates, lambda _: None, finish
        )

    target = Target("train_tokenizer", settings, source.inputs, [CONFIG, TOKENIZER])
    return Plan([target], phases=[draw_and_train], libraries=("numba", "tokenizers", *source.libraries))


def _train(stage: Stage, settings: TrainTokenizerSettings, sample: "TextSample") -> Outcome:
    from prep.checkpoints.writing import write_small
    from prep.tokenizers.encoder import Encoder
    from prep.tokenizers.references import load_json
    from prep.tokenizers.training import measure, train

    specials, regex = settings.special_tokens, bpe.PATTERNS.get(settings.pattern, settings.pattern)
    wanted, workers = settings.vocab_size - len(specials), stage.job.workers
    merges = train(sample, wanted - 256, regex, workers, stage.folder)
    if 256 + len(merges) < wanted:
        raise InputError(
            f"The sample of {show_size(sum(len(texts.values) for _, texts in sample))} gives only "
            f"{256 + len(merges) + len(specials):,} tokens. Lower vocab_size, or train on more text."
        )
    spec = bpe.tokenizer_json(merges, regex, specials)
    if len(spec["model"]["vocab"]) < 256 + len(merges) + len(specials):
        learnt = bpe.tokenizer_json(merges, regex, [])["model"]["vocab"]
        raise SettingsError(
            f"special_tokens has {some(token for token in specials if token in learnt)}, which is also an "
            "ordinary token of this corpus. Mark it, as in <|name|>."
        )
    encoder = Encoder(replace(load_json(spec, TOKENIZER), eos=wanted), workers)
    sources = measure(sample, encoder)
    try:
        for name, own in measure(sample, Encoder(find_tokenizer("gpt2").load(), workers)).items():
            sources[name]["gpt2_tokens"] = own["tokens"]
    except InputUnavailable as error:
        log.warning("The report has no comparison with GPT-2: %s", one_line(error))
    files = [
        write_small(stage, name, json.dumps(each, ensure_ascii=False, indent=1).encode() + b"\n")
        for name, each in ((CONFIG, bpe.tokenizer_config(specials)), (TOKENIZER, spec))
    ]
    longest = sorted(range(256, wanted), key=lambda number: -len("".join(merges[number - 256])))
    shown = {"longest": longest[:_SHOWN_TOKENS], "last": range(256, wanted)[-_SHOWN_TOKENS:]}
    stats = {
        "sample": {name or "all": dict(own) for name, own in sources.items()},
        "engine": encoder.engine,
        "examples": {kind: [encoder.tokenizer.decode([each]) for each in ids] for kind, ids in shown.items()},
    }
    return Outcome(files, stats)


def _figures(manifest: Manifest) -> Figures:
    stats, settings = manifest.stats, manifest.settings
    documents, size = (sum(own[name] for own in stats["sample"].values()) for name in ("documents", "bytes"))
    specials = enumerate(settings["special_tokens"], settings["vocab_size"] - len(settings["special_tokens"]))
    return {
        "vocabulary": f"{settings['vocab_size']:,} tokens",
        "special tokens": some((f"{token} (id {number})" for number, token in specials), 8),
        "sample": f"{count_of(documents, 'document')}, {show_size(size)}",
        "engine": stats["engine"],
        "rows": rows_figure(stats),
    } | source_figures(stats)


def _compression(manifest: Manifest) -> Table:
    rows: list[list[Cell]] = []
    for name, own in manifest.stats["sample"].items():
        ratios = (
            f"{own['bytes'] / own[count]:.2f}" if count in own else "" for count in ("tokens", "gpt2_tokens")
        )
        rows.append([name, own["documents"], show_size(own["bytes"]), *ratios])
    note = "On the sample that it was trained on, which flatters it if that is small. More is better."
    return Table(
        "Bytes per token", ["source", "documents", "text", "bytes per token", "with GPT-2"], rows, note
    )


def _sections(manifest: Manifest) -> Iterator[Section]:
    yield _compression(manifest)
    examples = zip(*(manifest.stats["examples"][kind] for kind in ("longest", "last")), strict=True)
    rows = [[printable(repr(token))[:200] for token in pair] for pair in examples]
    yield Table("Tokens", ["longest", "learnt last"], rows, "Boilerplate in the corpus shows here.")
    yield from bad_rows(manifest.stats)


def _check(file: FoundFile) -> list[str]:
    """Load the tokenizer as transformers does, and encode and decode a text."""
    import tokenizers

    assert file.manifest
    try:
        made = tokenizers.Tokenizer.from_buffer(file.path.read_bytes())
    except Exception as error:  # it raises no class of its own
        return [f"tokenizers cannot load it: {one_line(error)}"]
    with reading_manifest(file.manifest):
        size, wanted = made.get_vocab_size(), file.manifest.settings["vocab_size"]
    probe = " ".join(map(chr, range(0x800))) + "東京 😀"
    faults = [f"it has {size:,} tokens, not {wanted:,}"] * (size != wanted)
    decoded = made.decode(made.encode(probe).ids, skip_special_tokens=False)
    return faults + ["a text does not decode to itself"] * (decoded != probe)


def _headlines(manifest: Manifest) -> Iterator[Headline]:
    sample = manifest.stats["sample"]
    size, tokens = (sum(own.get(name, 0) for own in sample.values()) for name in ("bytes", "tokens"))
    yield Headline("bytes per token", size / max(1, tokens))
    yield Headline("sample", size, "bytes")
    for name, own in sample.items() if len(sample) > 1 else ():
        yield Headline(name, own["bytes"] / max(1, own.get("tokens", 0)), group="bytes per token")


TASK = Task(
    name="train_tokenizer",
    about="Train a byte-level BPE tokenizer on a corpus.",
    example="dataset.path=my/corpus vocab_size=32768 out=data/tokenizer",
    settings=TrainTokenizerSettings,
    label=lambda settings: f"{settings.source_label()}-{settings.vocab_size}",
    plan=plan,
    figures=_figures,
    headlines=_headlines,
    sections=lambda manifest: list(_sections(manifest)),
    table=_compression,
    accept=refuse_skipped_rows,
    warnings=source_warnings,
    inspection=Inspection(formats=[Format("tokenizer", lambda file: file.path.name == TOKENIZER, _check)]),
)
