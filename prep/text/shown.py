"""The account of a source's rows, as people see it."""

from typing import Any

from prep.core.errors import InputError
from prep.core.manifest import Manifest
from prep.core.sections import Table


def rows_figure(stats: dict[str, Any]) -> str:
    return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in stats["rows"].items() if count)


def bad_rows(stats: dict[str, Any]) -> list[Table]:
    if not (listed := stats.get("bad_rows")):
        return []
    columns = ["file", "row", "line", "cause"]
    note = f"The first {len(listed):,} of {stats['rows']['bad']:,}. Rows count from 0 in their file."
    return [Table("Bad rows", columns, [[row[name] for name in columns] for row in listed], note)]


def refuse_skipped_rows(manifest: Manifest) -> None:
    if bad := manifest.stats["rows"]["bad"]:
        raise InputError(
            f"The source has {bad:,} bad rows, listed in {manifest.path}.\nPass on_error=skip to accept that."
        )
