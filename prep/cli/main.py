"""The command line: parses the flags, then shows something or runs the jobs. Help does not import Hydra."""

import argparse
import atexit
import difflib
import gc
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from prep.cli import INFO_TOPICS
from prep.core import console
from prep.core.errors import PrepError, SettingsError
from prep.core.memory import loading, rare_collections
from prep.core.secrets import redact
from prep.core.signals import Terminated


@rare_collections()
def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # skips a slow garbage collection at exit
    try:
        with loading():
            arguments = _parse(sys.argv[1:] if argv is None else argv)
            run = _dispatch(arguments)
            if argv is None:
                gc.freeze()  # or the first collection would search all that was just imported
        run()
    except PrepError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            console.complain(traceback.format_exc())
        console.complain(f"error: {error}")
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt as stop:
        console.complain("Stopped. Run the same command to resume.")
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    return 0


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}.\nKeys are written key=value, without dashes. See prep --help.")


def _parser() -> argparse.ArgumentParser:
    """Declare Hydra's flags and prep's own. `--hydra-help` prints these texts."""

    def folder(path: str) -> Path:
        return Path(path).expanduser().absolute()

    parser = _FlagParser(add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="key=value, group=preset, or ~key to delete a key.")
    add("--help", "-h", action="store_true", help="List the tasks, or the keys of task=NAME.")
    add("--hydra-help", action="store_true", help="Print this page.")
    add("--version", action="store_true", help="Print prep's version.")
    add("--run", "-r", action="store_true", help="Run one job here, whatever hydra.mode says.")
    add("--multirun", "-m", action="store_true", help="Sweep over the values between commas.")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Print the config: job, hydra or all.")
    add("--resolve", action="store_true", help="With --cfg, resolve the interpolations.")
    add("--package", "-p", help="With --cfg, print only this part of the config.")
    add("--info", "-i", nargs="?", const="all", help=f"Print Hydra's report: {', '.join(INFO_TOPICS)}.")
    add("--config-dir", "-cd", type=folder, help="Add a folder of presets.")
    add("--config-path", "-cp", type=folder, help="The folder of the config file, from the current folder.")
    add("--config-name", "-cn", help="The config file to run; by default config.yaml.")
    add("--completion", action="store_true", help='Tab completion: eval "$(prep --completion)".')
    add("--shell-completion", "-sc", action="store_true", help="The same, with install=bash or install=zsh.")
    add("--complete", help="List the completions of a command line.")
    add("--experimental-rerun", help="Not supported: replay a run with --config-name.")
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    from prep.tasks import NAMES  # imports wait for `main`, which turns the garbage collector off for them

    arguments, unknown = _parser().parse_known_intermixed_args(argv)
    if unknown:
        _refuse_flag(next((word for word in unknown if word.startswith("-")), unknown[0]), argv)
    if arguments.overrides[:1] == ["help"]:
        arguments.help, arguments.overrides = True, arguments.overrides[1:]
    if arguments.help and arguments.overrides and arguments.overrides[0] in NAMES:  # `prep clean --help`
        arguments.overrides[0] = f"task={arguments.overrides[0]}"
    if arguments.info and "=" in arguments.info:  # `--info task=mix`
        arguments.info, arguments.overrides = "all", [arguments.info, *arguments.overrides]
    _refuse_stray_words(arguments.overrides, NAMES)
    _refuse_conflicting_flags(arguments)
    return arguments


def _refuse_flag(flag: str, argv: Sequence[str]) -> NoReturn:
    """Raise an error that shows an unknown flag as key=value, without its value, which may be a secret."""
    name, sign, _ = flag.partition("=")
    following = argv[list(argv).index(flag) + 1 :][:1]
    has_value = sign or any("=" not in word and not word.startswith("-") for word in following)
    as_key = f"{name.lstrip('-').replace('-', '_')}={'VALUE' if has_value else 'true'}"
    example = f", as in {as_key}" if name.startswith("--") else ""
    raise SettingsError(
        f"There is no flag {name}.\nKeys are written key=value, without dashes{example}. See prep --help."
    )


def _refuse_stray_words(words: Sequence[str], tasks: Sequence[str]) -> None:
    """Explain the two usual causes of a word that is not key=value: a subcommand, or a space in a value."""
    is_bare = words and words[0].isidentifier() and not any(word.startswith("=") for word in words)
    if is_bare and (close := difflib.get_close_matches(words[0], tasks, n=1, cutoff=0.8)):
        raise SettingsError(f"Expected key=value. The task is a key too: prep task={close[0]} ...")
    for before, word in itertools.pairwise(words):
        if "=" in before.rstrip("=") and "=" not in word and not word.startswith("~") and "=" not in words:
            raise SettingsError(
                f"Expected key=value, but got {redact(word)}.\nIf it belongs to {before.partition('=')[0]}, "
                "quote the whole key=value for the shell, or put commas between a list's items."
            )


def _refuse_conflicting_flags(arguments: argparse.Namespace) -> None:
    if arguments.experimental_rerun:
        raise SettingsError(
            "--experimental-rerun is not supported, since a pickle can run code.\n"
            "Replay the config.yaml that the run recorded: prep --config-name path/to/config.yaml"
        )
    if (arguments.resolve or arguments.package) and not (arguments.cfg or arguments.help):
        raise SettingsError("--resolve and --package go with --cfg, as in --cfg job --resolve.")
    if arguments.info and (arguments.cfg or arguments.info not in INFO_TOPICS):
        raise SettingsError(f"--info takes one of {', '.join(INFO_TOPICS)}, and does not go with --cfg.")
    if arguments.run and (
        arguments.multirun or any("hydra/launcher=" in word for word in arguments.overrides)
    ):
        raise SettingsError("--run runs one job in this process, so it does not go with -m or a launcher.")


def _dispatch(arguments: argparse.Namespace) -> Callable[[], object]:
    """Import and check what the command needs, and return the function that does it."""
    from prep.cli.presets import Presets

    typed = [*arguments.overrides, *["hydra.mode=RUN"] * arguments.run]
    if arguments.version:
        from importlib.metadata import version

        return partial(print, f"prep {version('prep')}")
    if arguments.completion or arguments.shell_completion or arguments.complete is not None:
        from prep.cli.help import complete, script

        asked = typed if arguments.shell_completion else ["install=bash"]
        return partial(
            print, script(asked) if arguments.complete is None else "\n".join(complete(arguments.complete))
        )
    presets = Presets(arguments.config_dir, arguments.config_path, arguments.config_name)
    presets = presets.with_search_path(typed)
    shows = arguments.cfg or arguments.info or arguments.hydra_help
    if arguments.help or not (arguments.overrides or shows or presets.config_file):
        from prep.cli.help import help_for

        return partial(console.write, help_for(typed, presets))
    from prep.cli.command import run_words, show

    if shows:
        return partial(console.write, show(typed, presets, arguments, _parser()).rstrip("\n"))
    return partial(run_words, typed, presets, arguments.multirun)
