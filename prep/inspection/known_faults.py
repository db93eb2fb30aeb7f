"""Reports artifacts that an earlier revision of their task wrote incorrectly."""

from collections.abc import Callable
from pathlib import Path

from prep.core.names import some
from prep.engine.lineage import Revisions, inherited_faults
from prep.engine.manifest import Manifest

RevisionsOf = Callable[[str], Revisions]
"""Returns the corrections of the task with that name."""


def known_faults(manifest: Manifest, revisions_of: RevisionsOf) -> list[tuple[Path, str]]:
    """List the since-fixed faults that affect an artifact, including those inherited from its inputs."""
    own = [
        f"{defect} ({some(defect.files, 3)}). The same command rebuilds it, or says why it cannot"
        for defect in revisions_of(manifest.task).defects(manifest)
    ]
    return [(manifest.path, fault) for fault in own + inherited_faults(manifest, revisions_of)]
