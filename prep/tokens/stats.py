"""The `stats` in the manifest of a token artifact."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

from prep.engine.manifest import Manifest
from prep.text.report import ListedStats, SourceStats


class SplitStats(TypedDict):
    documents: int
    tokens: int
    text_bytes: int
    lengths: list[int]
    """Entry i counts the documents of 2**i to 2**(i+1) - 1 tokens."""


class TokenizerStats(TypedDict):
    name: str
    loadable: str
    version: str
    size: int
    eot: int
    bos: int | None


class SpecialTokenStats(TypedDict, total=False):
    eot_text: str | None
    unk: int | None
    named_eos: int | None
    named_bos: int | None
    added_bos: int | None


class TokenCount(TypedDict):
    id: int
    text: str
    count: int


class CommonTokens(TypedDict):
    counted: int
    """The size of the sample."""
    tokens: list[TokenCount]
    unknown: NotRequired[int]


class DocumentSample(TypedDict):
    text: str
    whole: bool


class OffsetIndexStats(TypedDict):
    """See `offset_index`."""

    fields: str
    entries: list[str]


class TokenStats(TypedDict):
    """What every token artifact records."""

    train: SplitStats
    val: SplitStats
    lone_document: bool
    """Whether the source is one document, which was cut by tokens."""
    format: str
    dtype: str
    tokenizer: TokenizerStats
    special_tokens: NotRequired[SpecialTokenStats]
    stray_eots: int
    """How often the texts themselves encoded to the EOT's id."""
    commonest: NotRequired[CommonTokens]
    first_documents: NotRequired[dict[str, list[DocumentSample]]]
    offset_index: NotRequired[OffsetIndexStats]


class RowStats(TypedDict):
    read: int
    empty: int
    filtered: int
    bad: int
    dropped: int


class CopyStats(TypedDict):
    """See `Assignment`. The copies are among the dropped rows."""

    of_val: int
    passed_over: int


class ValDatasetStats(ListedStats):
    rows: RowStats
    source: NotRequired[SourceStats]


class TokenizeStats(TokenStats, ListedStats):
    copies: NotRequired[CopyStats]
    val_dataset: NotRequired[ValDatasetStats]
    bytes_per_token: float
    rows: RowStats
    engine: str
    engine_reason: NotRequired[str]
    source: NotRequired[SourceStats]


class MixInputStats(TypedDict):
    path: str
    tokens: int
    documents: int
    val_tokens: int
    duplicates: int
    epochs: float
    skipped_epochs: NotRequired[float]
    end: NotRequired[int]
    """The `skip_tokens` that continues this input in a later mix."""
    val_held: int
    """The val tokens that the input has, taken or not."""
    held_out: NotRequired[int]
    """The train documents that were left out, since an input's val has them."""
    skipped_held_out: NotRequired[int]


class MixStats(TokenStats):
    inputs: list[MixInputStats]


def token_stats(manifest: Manifest) -> TokenStats:
    return cast(TokenStats, manifest.stats)


def tokenize_stats(manifest: Manifest) -> TokenizeStats:
    return cast(TokenizeStats, manifest.stats)


def mix_stats(manifest: Manifest) -> MixStats:
    return cast(MixStats, manifest.stats)


def left_out_val(stats: MixStats) -> bool:
    """Tell whether a mix met a train document that is in a val, be it among those that it skipped."""
    return any(each.get("held_out") or each.get("skipped_held_out") for each in stats["inputs"])


def split_stats(stats: TokenStats, split: str) -> SplitStats:
    return {"train": stats["train"], "val": stats["val"]}[split]


@dataclass(frozen=True)
class TokenizerRecord:
    """What a token artifact records of its tokenizer."""

    name: str
    loadable: str
    version: str
    size: int
    eot: int
    bos: int | None
    eot_text: str | None = None
    """This and the fields below, which `Specials` describes, are None where they are not known."""
    unk: int | None = None
    named_eos: int | None = None
    named_bos: int | None = None
    added_bos: int | None = None

    @classmethod
    def from_stats(cls, stats: TokenStats) -> "TokenizerRecord":
        specials: SpecialTokenStats = stats.get("special_tokens", {})
        return cls(**stats["tokenizer"], **specials)

    def tokenizer_stats(self) -> TokenizerStats:
        return cast(TokenizerStats, {name: getattr(self, name) for name in TokenizerStats.__annotations__})

    def special_token_stats(self) -> SpecialTokenStats:
        names = SpecialTokenStats.__annotations__
        return cast(SpecialTokenStats, {name: getattr(self, name) for name in names})
