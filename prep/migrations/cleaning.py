"""The corrections of `clean`."""

from collections.abc import Sequence

from prep.engine.lineage import Correction, may_be
from prep.engine.manifest import Manifest
from prep.migrations.chats import CLEAN_CORRECTION
from prep.migrations.datasets import SOURCE_CORRECTIONS


def _near_duplicates_removed(manifest: Manifest) -> Sequence[str] | None:
    steps = manifest.stats["funnel"]
    return may_be(any(step["documents"] for step in steps if step["reason"] == "near_duplicate"))


def _c4_was_skipped(manifest: Manifest) -> Sequence[str] | None:
    has_rules = any(step["rule"] for step in manifest.stats["funnel"])
    return may_be("c4" in manifest.settings["filters"] and not has_rules)


CORRECTIONS = (
    *SOURCE_CORRECTIONS,
    CLEAN_CORRECTION,
    Correction(5, "a text with other operators was removed as a near duplicate", _near_duplicates_removed),
    Correction(
        5,
        "boilerplate that a benchmark's items share counted as contamination, and short items were not found",
        lambda manifest: may_be(manifest.settings["against"]),
    ),
    Correction(6, "c4 edited nothing if no filter had a rule that removes documents", _c4_was_skipped),
)
