"""Finds from a tokenizer's steps where a long text can be cut in two without changing its ids."""

import re

from prep.tokenizers.compiled import steps
from prep.tokenizers.compiled.characters import NUMERIC, PUNCTUATION
from prep.tokenizers.patterns import WORD_PATTERNS

_SAFE_PATTERNS = {NUMERIC, f"{NUMERIC}+", PUNCTUATION, r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", " {2,}"}
"""These match no letter of `steps.LETTERS`, single space or newline, and do not look at what follows."""


def split_point(recipe: steps.Recipe) -> re.Pattern[str] | None:
    """Return a pattern for the places where a step is known to cut, or None if there are none.

    If its group `dropped` matches, the second part begins after it: the tokenizer puts that space back.
    If its group `line` matches, the second part is encoded after a newline, whose ids are then left out.
    """
    pattern = "|".join(filter(None, (_between_words(recipe), _between_lines(recipe))))
    return re.compile(pattern) if pattern else None


def _between_lines(recipe: steps.Recipe) -> str | None:
    """Return a pattern for the starts of lines. Unlike spaces, they also occur in Chinese text and in tables."""
    start, newline, next_kept = r"(?<=\n)(?P<line>)", "\n", True
    for step in recipe.steps:
        match step:
            case steps.Added(tokens):
                if any((token.lstrip or token.rstrip) and not token.as_text for token in tokens):
                    return None
                if holding := [token for token in tokens if newline in token.text]:
                    return start + r"(?=[^\n])" if next_kept and _take_all_newlines(holding) else None
            case steps.AT_SPACES:
                return start
            case _ if newline != "\n":
                return None
            case steps.Split(cuts_lines=True) | steps.Split("[\r\n]" | r"[\r\n]", "Isolated"):
                return start
            case steps.Split(pattern, "Isolated") if pattern in WORD_PATTERNS and next_kept:
                return start + r"(?=[^\W_])"
            case steps.Normalize(config):
                normalize = step.function()
                newline, next_kept = normalize("\n"), next_kept and config["type"] == "NFC"
                if newline not in ("\n", " ") or not normalize("\r\n").endswith(newline):
                    return None
            case steps.Split(pattern, "Isolated") if pattern in _SAFE_PATTERNS:
                pass
            case steps.Prefix() | steps.SPACE_TO_META:
                pass
            case _:
                return None
    return None


def _take_all_newlines(tokens: list[steps.AddedToken]) -> bool:
    """Tell whether every run of newlines is matched by these tokens, and nothing with it, as in Gemma."""
    plain = all(set(token.text) == {"\n"} and not (token.as_text or token.single_word) for token in tokens)
    return plain and any(token.text == "\n" for token in tokens)


def _between_words(recipe: steps.Recipe) -> str | None:
    """Return a pattern for spaces between two letters."""
    letters, dropped = steps.LETTERS, False
    has_added = any(isinstance(step, steps.Added) for step in recipe.steps)
    for done, step in enumerate(recipe.steps):
        match step:
            case steps.Split(cuts_after=cuts_after) if cuts_after:
                prefixes = [later for later in recipe.steps[done:] if isinstance(later, steps.Prefix)]
                if step != steps.AT_SPACES and any(prefix.first_only for prefix in prefixes):
                    return None  # the word at the cut would count as the first
                letters = "".join(letter for letter in letters if letter in cuts_after)
                space = "(?P<dropped> )" if dropped else " "
                return f"(?<=[{letters}]){space}(?=[{letters}])" if letters else None
            case steps.Normalize():
                normalize = step.function()
                letters = "".join(c for c in letters if normalize(f"{c} {c}") == f"{c} {c}")
            case steps.Added(tokens) if not any(map(_reaches_a_space, tokens)):
                pass
            case steps.Split(pattern, "Isolated") | steps.Replace(pattern) if pattern in _SAFE_PATTERNS:
                pass
            case steps.Strip(left=False):
                pass
            case steps.Prefix(unless=unless) if " " in unless and not dropped:
                pass
            case steps.Prefix(steps.META_SPACE) if recipe.steps[:1] == (step,) and not has_added:
                if recipe.steps[-1] != steps.SPACE_TO_META or len(recipe.steps) != 3:
                    return None
                dropped = True
            case _:
                return None
    return None


def _reaches_a_space(token: steps.AddedToken) -> bool:
    """Tell whether a token can take in a space that stands between two letters."""
    text = token.text.replace(steps.META_SPACE, " ")
    strips = (token.lstrip or token.rstrip) and not token.as_text
    return strips or text == " " or bool(re.search(r"\w | \w", text))
