"""Writes `--help`, the key reference and tab completions from the settings dataclasses, without importing Hydra."""

import contextlib
import glob
import itertools
import os
import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prep.cli import INFO_TOPICS
from prep.cli.presets import BUILT_IN, COMMON_GROUPS, CONF, HELP_IS_FIXED, Presets, preset_text, typed_values
from prep.core.console import aligned, safe
from prep.core.errors import SettingsError
from prep.core.settings import Choice, Key, flag, keys_of
from prep.core.untrusted import natural_key
from prep.tasks import NAMES, find_task, installed, task_names

_USAGE = """\
prep prepares what an ML experiment reads.

Usage: prep task=NAME key=value ...

Tasks:
{tasks}

Experiments, which are presets of whole jobs and pipelines:
{experiments}

Flags:
{flags}

Try it: prep experiment=quickstart"""
_FLAGS = {
    "task=NAME --help": "The keys of a task, with an example.",
    "experiment=NAME --help": "What an experiment does, and its steps.",
    "-m": "Sweep over the values between commas: -m tokens=10M,100M.",
    "--config-dir DIR": "Add your own presets.",
    "--config-name FILE": "Run a config file, such as the config.yaml that a run recorded.",
    "--completion": 'Tab completion for bash and zsh: eval "$(prep --completion)".',
    "--cfg job": "Print the composed config, and run nothing.",
    "--hydra-help": "List every flag, and Hydra's config groups.",
    "--version": "Print prep's version.",
}
_REFERENCE = """\
# Keys

`make docs` writes this page from the settings themselves, and `--help` prints the same for one task.
[The reference](reference.md#the-command-line) says how values are typed."""


def help_for(typed: Sequence[str], presets: Presets) -> str:
    """Return the help for a command line: its task's, or the list of tasks if it names none."""
    if any(word.lstrip("+").startswith(("hydra.help", "hydra/help")) for word in typed):
        raise SettingsError(HELP_IS_FIXED)
    if not (task := presets.task_of(typed)):
        return general_help(presets)
    experiment = typed_values(typed).get("experiment")
    if not (path := presets.find(f"experiment/{experiment}")):
        return task_help(task, presets)
    return safe(f"{experiment_help(str(experiment), path)}\n\n") + task_help(task, presets)


def experiment_help(name: str, path: Path) -> str:
    """Describe an experiment by its opening comments, and list its steps with the keys that it sets."""
    from prep.cli.overrides import from_python
    from prep.core.yaml_files import read_yaml

    opening = itertools.takewhile(lambda line: line.startswith("#"), preset_text(path).splitlines())
    about = "\n".join(line.lstrip("# ") for line in opening if "@package" not in line)
    lines = [f"experiment={name}: {about}".rstrip(": ")]
    if isinstance(body := read_yaml(path), dict) and isinstance(steps := body.get("steps"), dict):
        rows = {str(n): " ".join(from_python(keys)) for n, keys in steps.items() if isinstance(keys, dict)}
        lines += ["", "Steps, whose keys you set with steps.NAME.KEY=VALUE:", aligned(rows)]
    return "\n".join(lines)


def general_help(presets: Presets) -> str:
    tasks = {name: _about(name) for name in NAMES}
    for each in installed():  # described without importing them
        if each.name in NAMES:
            tasks[each.reference] = f"The plugin {each.name} of {each.package}, hidden by the built-in task."
        else:
            tasks[each.name] = f"{each.summary} (plugin: {each.package})".strip()
    experiments = textwrap.indent(textwrap.fill(", ".join(_choices("experiment", presets)), 100), "  ")
    return safe(_USAGE.format(tasks=aligned(tasks), experiments=experiments, flags=aligned(_FLAGS)))


def _common() -> Any:
    from prep.cli.request import Common  # it imports the engine, which the list of tasks does without

    return Common


def _about(task: str) -> str:
    """Read a task's description from its YAML file, since importing every task would double the time."""
    found = re.search(r"(?m)^# ([A-Z].*\.)$", preset_text(CONF / "task" / f"{task}.yaml"))
    return found[1] if found else find_task(task).about


def task_help(typed: str, presets: Presets) -> str:
    task, groups = find_task(typed), [*presets.task_groups(typed), *COMMON_GROUPS]
    choices = [(group, ", ".join(_choices(group, presets))) for group in groups]
    tables = {
        "Keys": _described(task.settings),
        "Keys of every task": _described(_common()),
        "Groups, whose presets set several keys": choices,
    }
    width = max(len(name) for rows in tables.values() for name, _ in rows) + 4
    columns = max(shutil.get_terminal_size((110, 0)).columns, width + 40)
    lines = [f"{task.name}: {task.about}", "", f"Example: prep task={typed} {task.example}"]
    for title, rows in tables.items():
        lines += ["", f"{title}:"]
        for name, text in rows:
            lines += textwrap.wrap(
                text or "-", columns, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width
            )
    return "\n".join(lines)


def key_reference() -> str:
    """Return the page docs/keys.md."""
    parts = [_REFERENCE, "## Every task", *_tables(_common(), COMMON_GROUPS)]
    for task in map(find_task, NAMES):
        parts += [f"## {task.name}", task.about, *_tables(task.settings, BUILT_IN.task_groups(task.name))]
    return "\n\n".join(parts)


def _tables(settings_type: Any, groups: Sequence[str]) -> Iterator[str]:
    rows = ["| key | default | meaning |", "| --- | --- | --- |"]
    for name, key in keys_of(settings_type):
        default = "" if key.typed is None else f"`{_default(key)}`"
        meaning = key.help.replace("|", r"\|").replace("<", r"\<")
        rows.append(f"| `{name}` | {default} | {meaning} |")
    yield "\n".join(rows)
    if groups:
        rows = [f"| `{group}` | `{'`, `'.join(_choices(group, BUILT_IN))}` |" for group in groups]
        yield "\n".join(["| group | presets |", "| --- | --- |", *rows])


def _described(settings_type: Any) -> list[tuple[str, str]]:
    """Return each key as `name=default`, with its help."""
    return [
        (n if key.typed is None else f"{n}={_default(key)}", key.help) for n, key in keys_of(settings_type)
    ]


def _default(key: Key) -> str:
    if isinstance(key.typed, list):
        return ",".join(map(str, key.typed))
    return str(key.typed).lower() if isinstance(key.typed, bool) else str(key.typed)


def _choices(group: str, presets: Presets) -> list[str]:
    return sorted(presets.options(group), key=natural_key)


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
_COMPLETED_FLAGS = (
    *("--help", "--multirun", "--config-dir", "--config-path", "--config-name", "--cfg", "--resolve"),
    *("--package", "--info", "--hydra-help", "--version"),
)
_FLAG_VALUES = {"--cfg": ("job", "hydra", "all"), "--info": INFO_TOPICS}
_LAUNCHERS = {"hydra/launcher": ["basic", "joblib", "submitit_local", "submitit_slurm"]}


def script(words: Sequence[str]) -> str:
    """Return the shell code for `install=SHELL` or `uninstall=SHELL`, as Hydra's -sc flag takes them."""
    if not (asked := re.fullmatch("(un)?install=(bash|zsh)", " ".join(words))):
        raise SettingsError(
            'Tab completion is for bash and zsh: eval "$(prep -sc install=bash)", or uninstall=bash.'
        )
    return "complete -r prep; unset -f _prep" if asked[1] else _SCRIPT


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
            keys = dict([*keys_of(_common()), *keys_of(find_task(task).settings)])
            groups = [*presets.task_groups(task), *COMMON_GROUPS, "hydra/launcher"]
    name, sign, value = word.partition("=")
    if not sign and word.startswith("-"):
        options = [f"{each} " for each in _COMPLETED_FLAGS]
    elif not sign:
        options = [f"{each}=" for each in dict.fromkeys([*groups, *keys])]
    elif name in groups:
        names = task_names() if name == "task" else _LAUNCHERS.get(name) or presets.options(name)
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
