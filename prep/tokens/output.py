"""Writes both splits of a token artifact in one format, and collects their stats."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np

from prep.engine.journal import Record
from prep.engine.manifest import FileEntry
from prep.engine.phases import Outcome
from prep.engine.stage import Stage
from prep.engine.stream import Stream
from prep.tokenizers.documents import Documents, blocks
from prep.tokens.artifact import SplitFiles, first_documents, most_common_tokens
from prep.tokens.cut import SplitCounts
from prep.tokens.layout import SPLITS, FileLayout, split_of
from prep.tokens.offset_index import OffsetIndexWriter
from prep.tokens.stats import SplitStats, TokenizerRecord, TokenStats
from prep.tokens.writers import PackedWriter, WholeDocumentWriter, Writer


class TokenOutput:
    def __init__(
        self, stream: Stream, layout: FileLayout, vocabulary: TokenizerRecord, state: Record | None
    ) -> None:
        """Start writing, or resume from the `state()` that was saved in the stream's checkpoint."""
        self._stream, self._layout, self._vocabulary = stream, layout, vocabulary
        self.counts = {part: SplitCounts(**state[part]) if state else SplitCounts() for part in layout.parts}
        self._stray_eots: int = state["stray_eots"] if state else 0
        self.index = OffsetIndexWriter(stream, self.counts["train"].tokens)
        kind: Callable[..., Writer] = PackedWriter if layout.spec.packed else WholeDocumentWriter
        self._writers = {
            part: kind(stream, layout, vocabulary, part, *(state["writers"][part] if state else ()))
            for part in layout.parts
        }

    def write(self, part: str, runs: Sequence[Documents], text_bytes: int = 0) -> None:
        for documents in runs:
            self._writers[part].write(documents)
            self._stray_eots += (
                0 if documents.no_stray_eots else count_stray_eots(documents, self._vocabulary)
            )
        if runs:
            self.counts[part].add(np.concatenate([documents.lengths for documents in runs]), text_bytes)

    def state(self) -> Record:
        writers = {part: [writer.shard, writer.held] for part, writer in self._writers.items()}
        counts = {part: asdict(count) for part, count in self.counts.items()}
        return {**counts, "stray_eots": self._stray_eots, "writers": writers}

    def close(self, single_document: bool) -> tuple[list[FileEntry], TokenStats]:
        """Finish the files, and return them in the order of publication with the stats less the examples."""
        for writer in self._writers.values():
            writer.close()
        kept = [(entry, entry.info) for entry in self._stream.closed if entry.info]
        places = {name: place for place, name in enumerate(self._layout.val_sets)}

        def order(pair: tuple[FileEntry, Record]) -> tuple[int, int]:
            entry, split = pair[0], pair[1]["split"]
            return SPLITS.index(split), places[entry.path.split("/")[1]] if places and split == "val" else 0

        files = [entry for entry, _ in sorted(kept, key=order)]
        dtype, vocabulary = self._writers["train"].dtype, self._vocabulary
        stats: TokenStats = {
            "train": self._split_stats("train"),
            "val": self._split_stats("val"),
            "lone_document": single_document,
            "format": self._layout.format,
            "dtype": dtype.name,
            "tokenizer": vocabulary.tokenizer_stats(),
            "special_tokens": vocabulary.special_token_stats(),
            "stray_eots": self._stray_eots,
        }
        if index := self.index.close():
            stats["offset_index"] = index
        return files, stats

    def _split_stats(self, split: str) -> SplitStats:
        total = SplitCounts.total([each for part, each in self.counts.items() if split_of(part) == split])
        return SplitStats(
            documents=total.documents, tokens=total.tokens, text_bytes=total.text_bytes, lengths=total.lengths
        )


def count_stray_eots(documents: Documents, vocabulary: TokenizerRecord) -> int:
    """Count the EOT ids that came from the texts. `mix` finds documents by EOT, so it must know."""
    found = sum(int(np.count_nonzero(block == vocabulary.eot)) for block in blocks(documents.ids))
    return max(0, found - int(np.count_nonzero(documents.lengths)) * (1 + (vocabulary.bos == vocabulary.eot)))


def with_examples(
    stage: Stage, written: Outcome, vocabulary: TokenizerRecord, decode: Callable[[Sequence[int]], str]
) -> Outcome:
    """Add to the stats what the report shows of the finished files."""
    dtype = np.dtype(written.stats["dtype"])
    read = {split: SplitFiles(written.files, split, dtype, stage.path_of, stage.read) for split in SPLITS}
    examples = {
        "commonest": most_common_tokens(read["train"], decode, vocabulary.unk),
        "first_documents": {split: first_documents(read[split], decode, vocabulary.eot) for split in SPLITS},
    }
    return Outcome(written.files, written.stats | examples)
