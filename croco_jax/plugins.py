"""Importing plug-ins: the user's modules that register tasks, heads and readers.

A plug-in is named by `--plugin`, is an entry point of an installed package, or is imported by the
user's own program. Nothing that is read from a model or a dataset is ever imported.

A plug-in is an ordinary module on `sys.path`, which a spawned process inherits. Loader and worker
processes therefore import it when they unpickle one of its classes or functions.
"""

import functools
import importlib
import importlib.util
import inspect
import logging
import pkgutil
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

GROUP = "croco_jax.plugins"
HINT = "a plug-in adds others, with --plugin=FILE_OR_MODULE (docs/extending.md)"

_NAME = re.compile(r"\w[\w./-]*")
_CONFIG_MODULE = "<run_path>"  # The `__name__` of a config file while it runs.
_NOT_THE_USERS = (
    "<",  # The frozen modules of the import system.
    f"{Path(__file__).parent}/",
    sysconfig.get_path("stdlib"),
)


class Plugin(NamedTuple):
    """A plug-in that has been imported.

    Attributes:
        label: What a user needs in order to find it: a file's, module's or package's name.
        target: The module, or `module:function` if a function does the registering.
        installed: Whether it was found through an entry point.
    """

    label: str
    target: str
    installed: bool = False

    @property
    def module(self) -> str:
        """The module's full name."""
        return self.target.partition(":")[0]

    @property
    def package(self) -> str:
        """The name of the top-level module or package."""
        return self.module.partition(".")[0]


_loaded: list[Plugin] = []
_importing: list[Plugin] = []
_providers: dict[type, Plugin] = {}


def is_built_in(cls: type) -> bool:
    """Tells whether the class `cls` is part of croco_jax."""
    return cls.__module__.startswith("croco_jax.")


def loaded() -> list[Plugin]:
    """Returns the plug-ins that `load` and `load_installed` have imported."""
    return list(_loaded)


def provider(cls: type) -> Plugin | None:
    """Returns the plug-in that has registered or defined `cls`, unless the user has imported it."""
    package = cls.__module__.partition(".")[0]
    return _providers.get(cls) or next((p for p in _loaded if p.package == package), None)


def label(cls: type) -> str:
    """Returns the name under which a model records the plug-in that provides `cls`."""
    return plugin.label if (plugin := provider(cls)) else cls.__module__


def register(table: dict[str, Any], kind: str, name: str, cls: type) -> None:
    """Adds `cls` to the `table` of all tasks, heads or readers, as `kind` says, under `name`.

    A class may replace an earlier definition of itself, as when a notebook's cell is run again.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(f"register_{kind}: the name must be a word such as 'mine', not {name!r}")
    taken = table.get(name)
    in_config = cls.__module__ == _CONFIG_MODULE
    if in_config and taken and taken.__qualname__ == cls.__qualname__ and provider(taken):
        return  # One file is both plug-in and config. Only the imported class can be pickled.
    if taken and _full_name(taken) != _full_name(cls):
        owner = "is built in" if is_built_in(taken) else f"comes from {label(taken)}"
        raise InputError(f"register_{kind}: the {kind} {name!r} {owner}; choose another name")
    table[name] = cls
    if _importing:
        _providers[cls] = _importing[-1]


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _describe(error: BaseException) -> str:
    """Describes `error`, with the last line of the user's code that led to it."""
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename:
        line = (error.text or "").strip()
        return f"SyntaxError: {error.msg}\n  {error.filename}, line {error.lineno}: {line}"
    package = _importing[-1].package
    frames = [
        (module == package or module.startswith(f"{package}."), frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        for module in [frame.f_globals.get("__name__", "")]
    ]
    own = [
        traceback.FrameSummary(file, number, "")
        for in_plugin, file, number in frames
        if in_plugin or not (file.startswith(_NOT_THE_USERS) or is_installed(file))
    ]
    return cause + "".join(f"\n  {f.filename}, line {f.lineno}: {f.line}" for f in own[-1:])


def is_installed(path: str | Path) -> bool:
    """Tells whether the source file or folder `path` belongs to an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _jax_has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")  # JAX has no public way to ask.
    return bool(bridge and bridge.backends_are_initialized())


def _import(plugin: Plugin, called: str) -> None:
    """Imports `plugin`, and calls its function if it names one. Errors begin with `called`."""
    if any(plugin.target == other.target for other in _loaded):
        return
    had_started = _jax_has_started()
    _importing.append(plugin)
    try:
        importlib.import_module(plugin.module)
        if ":" in plugin.target and inspect.isroutine(hook := pkgutil.resolve_name(plugin.target)):
            hook()
    except (Exception, SystemExit) as error:  # It is the user's program, and may raise anything.
        raise InputError(f"{called}: {_describe(error)}") from error
    finally:
        _importing.pop()
    if _jax_has_started() and not had_started:
        raise InputError(
            f"{called}: computes with JAX while it is imported, which starts the devices before "
            "they are set up. Use NumPy for constants outside functions"
        )
    _loaded.append(plugin)


def _search(folder: Path) -> None:
    """Lets Python import from `folder`. It comes last, so that no file there hides a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _of_path(path: Path, called: str) -> Plugin:
    """Makes a `.py` file or a package's folder importable, under the name that it has by itself."""
    file = (path / "__init__.py" if path.is_dir() else path).absolute()
    if file.suffix != ".py" or not file.is_file():
        cause = "is no .py file or folder with __init__.py" if path.exists() else "no such file"
        raise InputError(f"{called}: {cause}")
    file = file.parent.resolve() / file.name
    top = file.parent if file.name == "__init__.py" else file.with_suffix("")
    parts = [top.name]
    while (top.parent / "__init__.py").is_file() and top.parent.name.isidentifier():
        top = top.parent
        parts.insert(0, top.name)
    if "." in parts[-1] or ":" in parts[-1]:
        raise InputError(f"{called}: Python cannot import a module named {parts[-1]!r}; rename it")
    _search(top.parent)
    found = importlib.util.find_spec(parts[0])
    expected = (
        top.with_name(f"{top.name}.py") if top == file.with_suffix("") else top / "__init__.py"
    )
    if not (found and found.origin and Path(found.origin).resolve() == expected.resolve()):
        raise InputError(
            f"{called}: Python already has a module named {parts[0]} "
            f"({found and found.origin}); rename yours"
        )
    module = ".".join(parts)
    return Plugin(module if path.is_dir() or len(parts) > 1 else file.name, module)


def _named(argument: str, called: str) -> Plugin:
    """Finds the plug-in that the value of a `--plugin` flag names."""
    if argument.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*(:[\w.]+)?", argument):
        return _of_path(Path(argument).expanduser(), called)
    plugin = Plugin(argument, argument)
    if not importlib.util.find_spec(plugin.package):
        _search(Path.cwd())
    if not (found := importlib.util.find_spec(plugin.package)):
        raise InputError(f"{called}: no such module is installed or in the current folder")
    if not found.origin and plugin.module == plugin.package:
        raise InputError(f"{called}: is a folder without __init__.py; name the file in it")
    return plugin


def load(arguments: Iterable[str]) -> None:
    """Imports the plug-ins that the `--plugin` flags name, and then the installed ones."""
    for argument in arguments:
        called = f"--plugin={argument}"
        _import(_named(argument, called), called)
    load_installed()


@functools.cache
def _entry_points() -> list[Plugin]:
    """Returns the installed plug-ins that are still to be imported."""
    import importlib.metadata

    found = (
        Plugin(entry.dist.name if entry.dist else entry.name, "".join(entry.value.split()), True)
        for entry in importlib.metadata.entry_points(group=GROUP)
    )
    return sorted(found)


def load_installed() -> None:
    """Imports the plug-ins of installed packages, once. One that fails is named and left out."""
    while _entry_points():
        plugin = _entry_points().pop(0)
        try:
            _import(plugin, f"Left out the installed plug-in {plugin.label}")
        except InputError as error:
            _log.warning(str(error))
