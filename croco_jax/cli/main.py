"""`croco-jax VERB`: messages go to stderr, and the result to stdout as one line of JSON."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import croco_jax
from croco_jax import plugins
from croco_jax.cli import (
    benchmark,
    configs,
    evaluate,
    export,
    hints,
    localize,
    pack,
    pairs,
    plan,
    predict,
    train,
)
from croco_jax.errors import DivergedError, RunError, StoppedError, is_bad_input, system_failure
from croco_jax.utils import host, messages

# A verb's module imports its work inside `run`, so that --help answers at once.
_VERBS = {
    "pairs": pairs,
    "hints": hints,
    "pack": pack,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "localize": localize,
    "benchmark": benchmark,
    "plan": plan,
    "configs": configs,
}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parses command-line `arguments`, or those of this process if they are None.

    Returns:
        The verb's flags, with `verb` itself and `overrides`, the list of `--config.KEY=VALUE`.
    """
    parser = argparse.ArgumentParser(
        "croco-jax",
        description=croco_jax.__doc__,
        epilog="Start with `croco-jax train --config=demo`. Each verb has its own --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=croco_jax.__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, module in _VERBS.items():
        verb = verbs.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(verb)
        verb.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="FILE_OR_MODULE",
            help="import this first, for its tasks, heads and readers; may be repeated",
        )
        verb.add_argument(
            "--verbose",
            action="store_true",
            help="also show the logs of Orbax and COLMAP, and the traceback of an error",
        )
    flags, rest = parser.parse_known_args(arguments)
    overridable = "config" in flags or flags.verb in ("evaluate", "predict")
    if unknown := [word for word in rest if not (word.startswith("--config.") and overridable)]:
        parser.error(f"unrecognised arguments: {' '.join(unknown)} (flags are --name=value)")
    flags.overrides = rest
    return flags


def _explain(error: Exception) -> tuple[str, int] | None:
    """Returns the message and the exit code for `error`, or None if it is a fault in this program.

    The code is 2 only if the input must change. A scheduler may retry after any other.
    """
    if isinstance(error, RunError):
        return str(error), error.exit_code
    if cause := system_failure(error):
        return f"{cause}; when the cause is gone, run the same command again", 1
    if is_bad_input(error):
        return str(error), 2
    return (str(error), 1) if isinstance(error, OSError) else None


def report(name: str, command: Callable[[], dict[str, Any]]) -> None:
    """Runs a command, and turns its result or failure into output and an exit code.

    Args:
        name: The command's name, with which an error message begins.
        command: Does the work, and returns the result to print as JSON.
    """
    messages.show_messages()
    # An orderly exit waits for the other hosts, which may be waiting for this one's next step.
    exit_this_host: Callable[[int], NoReturn] = host.exit_at_once if host.in_cluster() else sys.exit
    try:
        print(json.dumps(command()))
    except KeyboardInterrupt:
        print(f"{name}: stopped; run it again to continue", file=sys.stderr)
        exit_this_host(130)
    except Exception as error:
        if (failure := _explain(error)) is None:
            if not host.in_cluster():
                raise
            traceback.print_exc()
            exit_this_host(1)
        message, exit_code = failure
        if messages.is_verbose():
            traceback.print_exc()
        print(f"{name}: {message}", file=sys.stderr)
        if isinstance(error, DivergedError | StoppedError):  # All hosts raise these together.
            sys.exit(exit_code)
        exit_this_host(exit_code)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs `croco-jax` with these command-line `arguments`, by default those of this process."""
    flags = parse(arguments)
    messages.set_verbose(flags.verbose)

    def command() -> dict[str, Any]:
        plugins.load(flags.plugin)
        return _VERBS[flags.verb].run(flags)

    report(f"croco-jax {flags.verb}", command)
