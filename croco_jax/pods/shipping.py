"""Sending a job's plug-ins to a slice, and checking that a worker could start with them.

A worker has our checkout and the packages of `launch/requirements.txt`. It also gets each plug-in's
module or package, and the user's other modules that those import, in a folder on its `PYTHONPATH`.
"""

import argparse
import ast
import importlib.metadata
import importlib.util
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax import plugins, tasks
from croco_jax.errors import InputError, is_bad_input

CHECKOUT = Path(__file__).parents[2]
PLUGINS = "plugins"  # launch/worker.sh names it too.

_REQUIREMENTS = "launch/requirements.txt"
_MAX_BYTES = 100e6
_COMPILED = (".so", ".pyd", ".dylib")
_NEVER_RUN = re.compile(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'")


class Shipment(NamedTuple):
    """The plug-ins of a job.

    Attributes:
        targets: The value of each `--plugin` flag on a worker.
        files: The local file for each path within the workers' folder of plug-ins.
    """

    targets: Sequence[str] = ()
    files: Mapping[str, Path] = {}

    def worker_flags(self, train_flags: Sequence[str]) -> list[str]:
        """Returns `train_flags` with each plug-in named as a worker finds it."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--plugin")
        others = parser.parse_known_args(train_flags)[1]
        return [*others, *(f"--plugin={target}" for target in self.targets)]


def _canonical(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def _imports(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Yields the top-level name and the line of each absolute import that may run.

    A name that is imported in a `try` block has the line 0, since the code can do without it.
    """
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0], node.lineno
    elif isinstance(node, ast.If) and _NEVER_RUN.fullmatch(ast.unparse(node.test)):
        children = list(node.orelse)
    for child in children:
        optional = isinstance(node, ast.Try) and bool(node.handlers) and child in node.body
        yield from ((name, 0 if optional else line) for name, line in _imports(child))


def _locations(name: str) -> list[Path]:
    """Returns the file of the top-level module `name`, or the folders of that package."""
    if name == "__main__" or not (spec := importlib.util.find_spec(name)):
        return []
    return [Path(path) for path in spec.submodule_search_locations or filter(None, [spec.origin])]


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    """Yields the files of a top-level module or package, with their paths on a worker.

    A folder without `__init__.py` may be anything, so only its Python files are taken.
    """
    for location in _locations(name):
        if location.is_file():
            yield name + location.suffix, location
            continue
        for path in sorted(location.rglob("*" if (location / "__init__.py").exists() else "*.py")):
            inner = path.relative_to(location)
            if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in inner.parts):
                yield f"{name}/{inner.as_posix()}", path


def _sources_in_use(name: str) -> set[Path]:
    """Returns the source files of the top-level module `name`, and of its imported submodules."""
    modules = [module for key, module in list(sys.modules.items()) if key.startswith(f"{name}.")]
    spec = importlib.util.find_spec(name)
    paths = [spec and spec.origin, *(getattr(module, "__file__", None) for module in modules)]
    return {Path(path) for path in paths if path and path.endswith(".py")}


def _modules(needed: Sequence[plugins.Plugin], check_imports: bool) -> set[str]:
    """Returns the top-level modules to send, and refuses the import of any other that is absent."""
    distributions = importlib.metadata.packages_distributions()
    pins = re.findall(r"^\w[\w.-]*", (CHECKOUT / _REQUIREMENTS).read_text(), re.MULTILINE)
    pinned = set(map(_canonical, pins))
    on_workers = {"croco_jax", *sys.stdlib_module_names} | {
        name for name, owners in distributions.items() if pinned & set(map(_canonical, owners))
    }
    sent = {plugin.package for plugin in needed} - on_workers
    own = {owner for plugin in plugins.loaded() for owner in distributions.get(plugin.package, ())}
    queue = sorted(sent)
    while queue:
        for source in sorted(_sources_in_use(queue.pop())):
            for name, line in _imports(ast.parse(source.read_bytes())):
                if name in sent or name in on_workers or not (locations := _locations(name)):
                    continue
                owners = distributions.get(name, [name])
                if own & set(owners) or not any(map(plugins.is_installed, locations)):
                    sent.add(name)
                    queue.append(name)
                elif line and check_imports:
                    raise InputError(
                        f"{source}, line {line}: imports {name}, which the workers lack. Pin "
                        f"{owners[0]} and what it needs in {_REQUIREMENTS} or, if training never "
                        "reaches this line, pass --ignore=imports"
                    )
    return sent


def _check_files(shipped: Mapping[str, Path]) -> None:
    if compiled := next((path for path in shipped.values() if path.suffix in _COMPILED), None):
        raise InputError(
            f"{compiled}: is compiled for this machine, and cannot be sent to the workers; pin its "
            f"package in {_REQUIREMENTS}"
        )
    sizes = {path: path.stat().st_size for path in shipped.values()}
    if sum(sizes.values()) > _MAX_BYTES:
        raise InputError(
            f"{max(sizes, key=sizes.__getitem__)}: is part of a plug-in's package, which would be "
            f"sent whole and has more than {_MAX_BYTES / 1e6:.0f} MB; move data and runs out of it"
        )


def _class_names(config: dict[str, Any]) -> set[str]:
    return {cls.__qualname__ for cls in tasks.plugin_classes(config).values()}


def _check_start(shipment: Shipment, config: dict[str, Any]) -> None:
    """Builds the task as a worker would: in a new process, from copies of the shipped files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, path in shipment.files.items():
            (copy := Path(folder, PLUGINS, name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        search = os.pathsep.join([str(CHECKOUT), str(Path(folder, PLUGINS))])
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, *shipment.targets],
            input=pickle.dumps((config, _class_names(config))),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": search, "JAX_PLATFORMS": "cpu"},
        )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").replace(f"{folder}/{PLUGINS}/", "").strip()
        raise InputError(
            f"no worker could start: {cause[-2000:]}\nA worker gets the config's values but not "
            "its code, so name the file that registers a task or a head with --plugin. It gets "
            "other files than modules only if they lie inside a plug-in's package"
        )


def checked(config: dict[str, Any], check_imports: bool) -> Shipment:
    """Returns what the workers need of the imported plug-ins, and refuses a job that cannot start.

    Those of `--plugin` are all sent, and an installed one only if it provides the task or the head.

    Args:
        config: The run's config.
        check_imports: Whether to refuse a plug-in that imports a package which the workers lack.
    """
    classes = tasks.plugin_classes(config)
    providers = set(map(plugins.provider, classes.values()))
    needed = [plugin for plugin in plugins.loaded() if not plugin.installed or plugin in providers]
    if not needed and not classes:
        return Shipment()
    modules = sorted(_modules(needed, check_imports))
    shipment = Shipment(
        [plugin.target for plugin in needed],
        {name: path for module in modules for name, path in _files_of(module)},
    )
    _check_files(shipment.files)
    _check_start(shipment, config)
    return shipment


def _start_as_a_worker(targets: Sequence[str]) -> None:
    """Imports the plug-ins `targets` and builds the task of the config on the standard input."""
    try:
        plugins.load(targets)
        config, expected = pickle.load(sys.stdin.buffer)
        if lacking := expected - _class_names(config):
            raise InputError(f"no plug-in registers {min(lacking)}")
        pickle.dumps(tasks.build(config, tasks.Compute()))  # As for a loader process.
    except Exception as error:
        if not is_bad_input(error):
            raise
        sys.exit(str(error))


if __name__ == "__main__":
    _start_as_a_worker(sys.argv[1:])
