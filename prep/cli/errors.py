"""Turns the errors of Hydra and OmegaConf into short messages that say what to do."""

import contextlib
import re
from collections.abc import Iterator

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from prep.core.errors import SettingsError

ONLY_BASIC_SWEEPER = (
    "Only Hydra's basic sweeper is supported, since a job returns no value to optimise.\n"
    "List the values to try, as in -m tokens=10M,100M."
)
_REWORDED = {
    r"Could not override '([\w/]+)'. No match": (
        "{0} is not a group of this task, or no task is named. See prep task=NAME --help.\n"
        "In a pipeline, it belongs to a step: steps.NAME.{0}=..."
    ),
    r"Could not override '(hydra\.launcher\.[\w.]+)'": (
        "The launcher has no key {}. Choose one first, as in hydra/launcher=joblib; --cfg hydra lists its keys."
    ),
    r"Could not override '(hydra\.[\w.]+)'": "Hydra has no key {}. --cfg hydra lists its keys.",
    r"Could not delete from config. '([\w.-]+)' does not exist": (
        "~{0} has nothing to delete: {0} is not set. {0}=null gives a key its default."
    ),
    r"(?s).*(?:Key 'params' not in|Could not find 'hydra/sweeper/)": ONLY_BASIC_SWEEPER,
    r"Sweep parameters '\+*(.*)' requires --multirun": "{} is a sweep, so it needs -m.",
    r"Error parsing override '\+*(.*)'\s+\w+Error while evaluating '.*?': (.*)": "Cannot evaluate {}: {}",
}


@contextlib.contextmanager
def hydra_errors(key: str = "") -> Iterator[None]:
    """Raise SettingsError in place of the errors of Hydra, OmegaConf and YAML. `key` is the one being read."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise SettingsError(_message(error, key)) from error


def _message(error: BaseException, key: str = "") -> str:
    key = getattr(error, "full_key", None) or key
    message = re.split(r"\n\s*(?:Config search path|full_key|See https)", str(error))[0].strip()
    message = re.sub(r"\w+ raised while resolving interpolation: ", "", message)
    message = (
        message.replace("In 'prep_primary'", "In the config file").replace("\n\t", " ").replace("\n\n", "\n")
    )
    for pattern, wording in _REWORDED.items():
        if found := re.match(pattern, message):
            return wording.format(*found.groups())
    if message.startswith("Missing mandatory value") and key:
        return f"{key} is marked ??? in a config, so it must be given: {key}=..."
    if variable := re.search(r"Environment variable '(\w+)' not found", message):
        return f"{key or 'A key'} is read from ${variable[1]}, which is not set."
    if isinstance(error, OmegaConfBaseException) and key:
        return f"{key}: {message}"
    return f"{message}: {_message(error.__cause__)}".removeprefix(": ") if error.__cause__ else message
