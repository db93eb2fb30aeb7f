"""Tab completion for bash and zsh, from the settings dataclasses and without importing Hydra."""

import contextlib
import glob
import os
from collections.abc import Sequence
from pathlib import Path

from prep.cli.presets import COMMON_GROUPS, Presets
from prep.cli.request import Common
from prep.core.errors import SettingsError
from prep.core.settings import Choice, flag, keys_of
from prep.tasks import find_task, task_names

_SCRIPT = """\
[ -n "${ZSH_VERSION-}" ] && autoload -U +X compinit bashcompinit && compinit && bashcompinit
_prep() {
    local IFS=$'\\n' line=${COMP_LINE:0:$COMP_POINT}
    COMPREPLY=($(prep "--complete=$line" 2>/dev/null))
    # bash takes "=" for the end of a word, and replaces only what follows it.
    if [[ -z ${ZSH_VERSION-} && ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]]; then
        COMPREPLY=("${COMPREPLY[@]#*=}")
    fi
}
complete -o nospace -F _prep prep
"""
_FLAGS = (
    "--help",
    "--multirun",
    "--config-dir",
    "--config-path",
    "--config-name",
    "--cfg",
    "--resolve",
    "--package",
    "--info",
    "--hydra-help",
    "--version",
)
_FLAG_VALUES = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}
_LAUNCHERS = ("basic", "joblib", "submitit_local", "submitit_slurm")


def script(words: Sequence[str]) -> str:
    """Return the shell code for `install=SHELL` or `uninstall=SHELL`, as Hydra's -sc flag takes them."""
    if (
        len(words) != 1
        or (action := words[0].partition("="))[2] not in ("bash", "zsh")
        or action[0] not in ("install", "uninstall")
    ):
        raise SettingsError(
            'Tab completion is for bash and zsh: eval "$(prep -sc install=bash)", or uninstall=bash.'
        )
    return _SCRIPT if action[0] == "install" else "complete -r prep; unset -f _prep"


def complete(line: str) -> list[str]:
    """List what the last word of a command line may become. A finished word ends in a space."""
    *before, word = line.split(" ")
    if before and before[-1] in ("--config-dir", "--config-path", "--config-name"):
        return _paths(word)
    if before and before[-1] in _FLAG_VALUES:
        return [f"{each} " for each in _FLAG_VALUES[before[-1]] if each.startswith(word)]
    folder = Path(before[before.index("--config-dir") + 1]) if "--config-dir" in before else None
    presets = Presets(folder if folder and folder.is_dir() else None)
    keys, groups = {}, ["task", "experiment"]
    if task := presets.task_of(before):
        with contextlib.suppress(SettingsError):  # a mistyped task or a broken plugin
            keys = dict([*keys_of(Common), *keys_of(find_task(task).settings)])
            groups = [*presets.task_groups(task), *COMMON_GROUPS, "hydra/launcher"]
    name, sign, value = word.partition("=")
    if not sign and word.startswith("-"):
        options = [f"{each} " for each in _FLAGS]
    elif not sign:
        options = [f"{each}=" for each in dict.fromkeys([*groups, *keys])]
    elif name in groups:
        names = (
            task_names()
            if name == "task"
            else _LAUNCHERS
            if name == "hydra/launcher"
            else presets.options(name)
        )
        options = [f"{name}={each} " for each in names]
    elif name in keys and keys[name].parse is flag:
        options = [f"{name}=true ", f"{name}=false "]
    elif name in keys and isinstance(choice := keys[name].parse, Choice):
        options = [f"{name}={each} " for each in choice.words]
    else:
        options = [f"{name}={each}" for each in _paths(value)]
    return sorted(each for each in options if each.startswith(word))


def _paths(start: str) -> list[str]:
    return [path + ("/" if os.path.isdir(path) else " ") for path in glob.glob(glob.escape(start) + "*")]
