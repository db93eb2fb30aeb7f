"""The public API: everything that a task of your own needs. docs/api.md lists it."""

from prep import run
from prep.core.errors import InputError, PrepError, SettingsError
from prep.core.headlines import Headline
from prep.core.processes import Pool
from prep.core.quantities import parse_count, parse_size
from prep.core.sections import Bars, Table
from prep.core.settings import Role, flag, group, key, list_of, location, number, one_of, positive, text
from prep.engine.job import Job, Target
from prep.engine.lineage import Correction
from prep.engine.manifest import Manifest
from prep.engine.parts import PartWriter, read_part
from prep.engine.phases import Fold, Map, OrderedUnit, Outcome, Plan, Position, Resources, Unit
from prep.engine.stage import Stage
from prep.inspection.format import Format, FoundFile, Inspection, Span
from prep.stores.files import Input
from prep.tasks.plugins import files_in
from prep.tasks.task import Task

Units = Map

__all__ = [
    "Bars",
    "Correction",
    "Fold",
    "Format",
    "FoundFile",
    "Headline",
    "Input",
    "InputError",
    "Inspection",
    "Job",
    "Manifest",
    "Map",
    "OrderedUnit",
    "Outcome",
    "PartWriter",
    "Plan",
    "Pool",
    "Position",
    "PrepError",
    "Resources",
    "Role",
    "SettingsError",
    "Span",
    "Stage",
    "Table",
    "Target",
    "Task",
    "Unit",
    "Units",
    "files_in",
    "flag",
    "group",
    "key",
    "list_of",
    "location",
    "number",
    "one_of",
    "parse_count",
    "parse_size",
    "positive",
    "read_part",
    "run",
    "text",
]
