"""`croco-jax VERB`: messages go to stderr, and the result to stdout as one line of JSON."""

import argparse
import json
import sys
from collections.abc import Sequence

import croco_jax
from croco_jax import host
from croco_jax.cli import evaluate, export, pairs, predict, train
from croco_jax.errors import DivergedError, InputError

# A verb's module imports its work inside `run`, so that --help answers at once.
_VERBS = {
    "pairs": pairs,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
}


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("croco-jax", description=croco_jax.__doc__, allow_abbrev=False)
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
    flags, rest = parser.parse_known_args(arguments)
    if unknown := [
        word for word in rest if not (word.startswith("--config.") and "config" in flags)
    ]:
        parser.error(f"unrecognised arguments: {' '.join(unknown)} (flags are --name=value)")
    flags.overrides = rest
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    flags = _parse(arguments)
    host.show_messages()
    try:
        result = _VERBS[flags.verb].run(flags)
    except (InputError, OSError, DivergedError) as error:
        print(f"croco-jax {flags.verb}: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, DivergedError) else 2)
    except KeyboardInterrupt:
        print(f"croco-jax {flags.verb}: stopped; run it again to continue", file=sys.stderr)
        sys.exit(130)
    print(json.dumps(result))
