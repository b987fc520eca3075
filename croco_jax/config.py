"""Finds, loads, overrides and checks configs. `docs/config.md` describes their keys."""

import ast
import contextvars
import difflib
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, get_args

import ml_collections
import pydantic

from croco_jax.errors import InputError

_PACKAGE = Path(__file__).parent
# Inside the package once it is installed, beside it in a checkout.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SHARED_BASE = "_base"  # The training recipes load it, but it is not one of `names()`.
# Sections that describe data to generate. `croco-jax train` consumes them before training starts.
PREPARATION_SECTIONS = ("rooms",)
_OPTIONS = "model.head.options."
_TOO_LARGE = {int: 2**63, float: 2.0**128}  # For an int64 and a float32.

# While `explicit_keys` runs a user's file: the values of the installed configs that it loads.
_BASES = contextvars.ContextVar[list[dict[str, Any]] | None]("bases", default=None)


class Settings(pydantic.BaseModel):
    """The base class of a validated section of a config, in which an unknown key is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*")
    @classmethod
    def _require_representable(cls, value: Any) -> Any:
        for number in value if isinstance(value, tuple) else (value,):
            if type(number) in _TOO_LARGE and abs(number) >= _TOO_LARGE[type(number)]:
                raise ValueError(f"{number} is too large")
        return value

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str) -> Self:
        """Validates `values`. An error names each key at fault, with `prefix` in front of it."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError("\n".join(_describe(e, prefix) for e in error.errors())) from error

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults of this section's settings, as nested dictionaries.

        Args:
            values: The section as a config has it. A subsection that is off by default, such as
                `model.head`, has defaults only if it is present here.
        """
        defaults: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            kinds = get_args(field.annotation) or (field.annotation,)
            sections = [k for k in kinds if isinstance(k, type) and issubclass(k, Settings)]
            if isinstance(field.default, Settings):
                defaults[name] = field.default.model_dump()
            elif len(sections) == 1 and isinstance(values.get(name), Mapping):
                defaults[name] = sections[0].defaults(values[name])
            elif not sections and not field.is_required():
                defaults[name] = field.get_default(call_default_factory=True)
        return defaults


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    key = (prefix + ".".join(map(str, problem["loc"]))).rstrip(".")
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] in ("missing", "extra_forbidden"):
        return f"{key}: {'is missing' if problem['type'] == 'missing' else 'unknown key'}"
    return f"{key}={problem['input']!r}: {problem['msg']}"


def names() -> list[str]:
    """Returns the names of the installed configs."""
    paths = (path for path in _FOLDER.rglob("*.py") if not path.name.startswith("_"))
    return sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in paths)


def summary(name: str) -> str:
    """Returns the first line of an installed config's docstring."""
    module = ast.parse((_FOLDER / f"{name}.py").read_bytes())
    return (ast.get_docstring(module) or "").partition("\n")[0]


def load(name: str) -> ml_collections.ConfigDict:
    """Loads the config file `name`, or the installed config of that name (`pretrain/tiny`)."""
    given = Path(name).expanduser()
    path = given if given.suffix == ".py" and given.is_file() else None
    installed = name.removesuffix(".py").removeprefix("configs/")
    if path is None and installed in (*names(), _SHARED_BASE):
        path = _FOLDER / f"{installed}.py"
    if path is None:
        raise InputError(f"--config={name}: no such file or config; there are {', '.join(names())}")
    bases, is_ours = _BASES.get(), _FOLDER.resolve() in path.resolve().parents
    token = _BASES.set(None if is_ours else bases)
    try:
        config = ml_collections.ConfigDict(runpy.run_path(str(path))["get_config"]())
    except Exception as error:  # It is the user's program, and may raise anything.
        raise InputError(f"{path}: get_config() failed with {error!r}") from error
    finally:
        _BASES.reset(token)
    if is_ours and bases is not None:
        bases.append(flatten(config.to_dict()))
    return config


def explicit_keys(name: str, overrides: Iterable[str]) -> set[str]:
    """Returns the keys that the user has set.

    Those are the keys of the `overrides`, and those to which the user's file `name` gives another
    value than the recipes that it loads.
    """
    bases: list[dict[str, Any]] = []
    token = _BASES.set(bases)
    try:
        values = flatten(load(name).to_dict())
    finally:
        _BASES.reset(token)
    changed = (k for k, v in values.items() if all(base.get(k, ...) != v for base in bases))
    flagged = (word.removeprefix("--config.").partition("=")[0] for word in overrides)
    return {*(changed if bases else ()), *flagged}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested sections as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _merged(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **values}
    for key, value in values.items():
        if isinstance(value, Mapping) and isinstance(defaults.get(key), Mapping):
            merged[key] = _merged(defaults[key], value)
    return merged


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config's values with the default of every setting that they leave out.

    Only a training config can leave settings out. Like the recipes, the file that finds their
    defaults imports the tasks, so it is run only on demand.
    """
    if not all(isinstance(values.get(section), Mapping) for section in ("task", "model")):
        return dict(values)
    defaults = runpy.run_path(str(_FOLDER / "_defaults.py"))["get_defaults"](values)
    return ml_collections.ConfigDict(_merged(defaults, values)).to_dict()


def _parse(text: str, kind: type) -> Any:
    """Reads the value of a flag for a key of type `kind`."""
    if kind is str:
        return None if text == "None" else text
    constants = {"true": True, "false": False, "none": None}
    if text.lower() in constants:
        return constants[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if kind is type(None):  # The key is unset and may take text. Validation will tell.
            return text
        raise
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def _assign(config: ml_collections.ConfigDict, key: str, text: str) -> None:
    *sections, leaf = key.split(".")
    section = config[".".join(sections)] if sections else config
    kind = section.get_type(leaf)
    try:
        section[leaf] = _parse(text, kind)
    except (ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"--config.{key}={text}: must be of type {kind.__name__}") from error


def override(config: ml_collections.ConfigDict, key: str, text: str) -> None:
    """Applies `--config.key=text` in place. Unlike ml_collections' own flags, it can set None.

    A setting that the config leaves out is added only if it differs from its default, so that a
    flag that changes nothing does not stop a run from resuming.
    """
    if key in flatten(config.to_dict()):
        _assign(config, key, text)
        return
    whole = ml_collections.ConfigDict(with_defaults(config.to_dict()))
    known = flatten(whole.to_dict())
    if key not in known:
        if key.startswith(_OPTIONS) and not any(other.startswith(_OPTIONS) for other in known):
            raise InputError(
                f"--config.{key}: only a plug-in's head has options; give its --plugin, and set "
                "model.head.kind before them"
            )
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.4)
        raise InputError(f"--config.{key}: unknown key" + (f"; is it {near[0]}?" if near else ""))
    _assign(whole, key, text)
    if whole[key] == known[key]:
        return
    for part in key.split("."):  # Add the key, or the whole section if that is missing too.
        if part not in config:
            config[part] = whole[part]
            return
        config, whole = config[part], whole[part]


def resolve(name: str, overrides: Iterable[str]) -> dict[str, Any]:
    """Returns the values of the config `name`, after the flags `--config.key=text`."""
    return overridden(load(name), overrides)


def overridden(values: Any, overrides: Iterable[str]) -> dict[str, Any]:
    """Returns the `values` of a config, after the flags `--config.key=text`."""
    config = ml_collections.ConfigDict(values)
    for word in overrides:
        key, equals, text = word.removeprefix("--config.").partition("=")
        if not equals:
            raise InputError(f"{word}: has no value; write {word}=VALUE")
        override(config, key, text)
    return config.to_dict()
