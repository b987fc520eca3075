"""Config files: finding, overriding and checking them."""

import ast
import contextvars
import difflib
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import ml_collections
import pydantic

from croco_jax.errors import InputError

_PACKAGE = Path(__file__).parent
# Inside the package once it is installed, beside it in a checkout.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


# While `explicit_keys` runs a user's file: the values of the installed configs that it loads.
_BASES = contextvars.ContextVar[list[dict[str, Any]] | None]("bases", default=None)


class Settings(pydantic.BaseModel):
    """Base of checked sections of a config. An unknown key is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str) -> Self:
        """Names the keys at fault, each behind `prefix`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError("\n".join(_describe(e, prefix) for e in error.errors())) from error


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    key = (prefix + ".".join(map(str, problem["loc"]))).rstrip(".")
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] in ("missing", "extra_forbidden"):
        return f"{key}: {'is missing' if problem['type'] == 'missing' else 'unknown key'}"
    return f"{key}={problem['input']!r}: {problem['msg']}"


def names() -> list[str]:
    paths = (path for path in _FOLDER.rglob("*.py") if not path.name.startswith("_"))
    return sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in paths)


def summary(name: str) -> str:
    """The first line of an installed config's docstring."""
    module = ast.parse((_FOLDER / f"{name}.py").read_bytes())
    return (ast.get_docstring(module) or "").partition("\n")[0]


def load(name: str) -> ml_collections.ConfigDict:
    """The config in the file `name` or the installed one of that name, such as `pretrain/tiny`."""
    given = Path(name).expanduser()
    path = given if given.suffix == ".py" and given.is_file() else None
    if path is None and (installed := name.removesuffix(".py").removeprefix("configs/")) in names():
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
    """Returns the keys that the user has set: by a flag, or in a file, against its recipes."""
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
    """Nested sections as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def override(config: ml_collections.ConfigDict, key: str, text: str) -> None:
    """Applies `--config.key=text`. Unlike ml_collections' own flags, it can set None."""
    known = flatten(config.to_dict())
    if key not in known:
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.4)
        raise InputError(f"--config.{key}: unknown key" + (f"; is it {near[0]}?" if near else ""))
    *sections, leaf = key.split(".")
    section = config[".".join(sections)] if sections else config
    kind = section.get_type(leaf)
    constants = {"true": True, "false": False, "none": None}
    try:
        if kind is str:
            section[leaf] = None if text == "None" else text
        else:
            value = constants[text.lower()] if text.lower() in constants else ast.literal_eval(text)
            if kind is int and isinstance(value, float) and value.is_integer():  # 1e5
                value = int(value)
            section[leaf] = value
    except (ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"--config.{key}={text}: must be of type {kind.__name__}") from error


def resolve(name: str, overrides: Iterable[str]) -> dict[str, Any]:
    return overridden(load(name), overrides)


def overridden(values: Any, overrides: Iterable[str]) -> dict[str, Any]:
    """The values of a config, after the command line's `--config.key=text` words."""
    config = ml_collections.ConfigDict(values)
    for word in overrides:
        key, equals, text = word.removeprefix("--config.").partition("=")
        if not equals:
            raise InputError(f"{word}: has no value; write {word}=VALUE")
        override(config, key, text)
    return config.to_dict()
