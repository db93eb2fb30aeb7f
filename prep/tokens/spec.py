"""Everything that a tokenize job needs, and the rules for which unfinished work it can reuse."""

from dataclasses import dataclass

from prep.engine.journal import Record
from prep.text.corpus import Corpus
from prep.tokenizers.encoder import Encoder
from prep.tokens.cut import Budget, fits_budget
from prep.tokens.layout import FileLayout
from prep.tokens.stats import TokenizerRecord


@dataclass(frozen=True)
class TokenizeSpec:
    corpus: Corpus
    encoder: Encoder
    vocabulary: TokenizerRecord
    budget: Budget
    layout: FileLayout
    skip_bad: bool = False
    allow_short: bool = False
    val_corpus: Corpus | None = None
    """The `val_dataset`. With one, the budget has no val tokens."""

    @property
    def holds_out(self) -> bool:
        return bool(self.val_corpus or self.budget.val_tokens)

    def inputs_through(self, group: int) -> list[str]:
        """Return hashes of all inputs that the work up to a group of files depends on."""
        val = self.val_corpus.digests[-1:] if self.val_corpus else []
        return [*self.corpus.digests[group : group + 1], self.vocabulary.version, *val]

    def can_resume(self, cursor: Record) -> bool:
        return (
            cursor["inputs"] == self.inputs_through(cursor["position"][0])
            and fits_budget(cursor["tokens"], self.budget.tokens, cursor["output"]["train"]["tokens"])
            and (self.skip_bad or not (cursor["reading"]["bad"] or cursor["val_reading"]["bad"]))
            and self.encoder.accepts_engine(cursor["engine"])
        )
