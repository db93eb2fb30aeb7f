"""The corrections of `tokenize` and `mix`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from prep.core.errors import PrepError
from prep.engine.lineage import Correction, all_files, makers
from prep.engine.manifest import Manifest
from prep.tokenizers.lookup import find_tokenizer
from prep.tokens.artifact import TokenArtifact

QUICK_TOKENS = 1 << 25
"""So many are searched in a fraction of a second."""


def _left_out_val(manifest: Manifest) -> bool:
    """Tell whether an artifact is a mix that may have taken only a part of its inputs' vals."""
    keys = manifest.settings
    if manifest.task != "mix" or (keys["val_tokens"] is None and not keys["weights"]):
        return False
    return any(each["val_tokens"] != each.get("val_held") for each in manifest.stats["inputs"])


def _val_in_train(manifest: Manifest) -> Sequence[str] | None:
    stats, artifact = manifest.stats, TokenArtifact(manifest)
    if stats["lone_document"]:
        return []
    if _left_out_val(manifest):
        moved = [replace(each, path=manifest.moved(each.path)) for each in manifest.inputs]
        vals = list(map(TokenArtifact, makers(manifest.inputs) or makers(moved)))
        if len(vals) < len(manifest.inputs):
            return None
    else:
        vals = [] if manifest.settings.get("dedup") else [artifact]
    if not (held := sum(each.tokens("val") for each in vals)):
        return []
    if stats["stray_eots"] or artifact.tokens("train") + held > QUICK_TOKENS:
        return None
    from prep.tokens.mixing.reading import shares_documents

    return all_files(manifest, shares_documents(artifact, vals))


# It does not propagate, since a mix has its own test.
VAL_IN_TRAIN = Correction(5, "copies of val documents are in train", _val_in_train, propagates=False)


def with_special_tokens(manifest: Manifest) -> Manifest:
    """Add the special tokens that revision 1 did not record. An encoding of tiktoken has none that matter."""
    name = manifest.stats["tokenizer"]["name"]
    if "special_tokens" not in manifest.stats and "/" in name:
        with contextlib.suppress(PrepError):
            specials = find_tokenizer(name, bos="false").specials._asdict()
            return replace(manifest, stats=manifest.stats | {"special_tokens": specials})
    return manifest
