"""The `model.head` section of a config, and the heads that it describes, ours and plug-ins'."""

import dataclasses
import inspect
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import flax.linen as nn
import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat

from croco_jax import plugins
from croco_jax.config import Settings
from croco_jax.errors import InputError
from croco_jax.models import dpt, heads
from croco_jax.models.compute import Compute

Width = Annotated[int, Field(gt=0, le=16_384)]  # A number of channels.
DENSE = ("dpt", "linear", "convnext")  # The kinds of head that predict a value per pixel.
# The keys that only one kind of head uses.
_KEYS = {
    "dpt": ("taps", "widths", "features", "last"),
    "convnext": ("width", "depth", "cells"),
    "pose": ("token_width", "hidden", "unit"),
}
_BUILT_IN: dict[str, type[nn.Module]] = {
    "dpt": dpt.Dpt,
    "linear": heads.LinearHead,
    "convnext": heads.ConvNextHead,
    "pose": heads.PoseHead,
    "probe": heads.ProbeHead,
}
HEADS = dict(_BUILT_IN)  # By `model.head.kind`. Plug-ins add to it.
_NOT_OPTIONS = ("channels", "dtype", "parent", "name")  # The last two are Flax's own fields.


class _Options(Settings):
    """The base class of `model.head.options`. A module's fields may have any type."""

    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)


def register_head(name: str, cls: type[nn.Module]) -> None:
    """Makes a head available to every fine-tuning task, as `model.head.kind=name`.

    Args:
        name: A name that no other head has.
        cls: A Flax module that is called as those of `models/heads.py` are. Its field `channels`
            gets the number of outputs and, if it has one, `dtype` the type of the activations.
            Its other fields are the config's `model.head.options`.
    """
    if not (inspect.isclass(cls) and issubclass(cls, nn.Module)):
        raise InputError(f"register_head: {cls!r} is no subclass of flax.linen.Module")
    if "channels" not in _fields(cls):
        raise InputError(f"register_head: {cls.__name__} needs the field `channels: int`")
    _options(cls)  # An annotation that cannot be checked fails here, at the user's line.
    plugins.register(HEADS, "head", name, cls)


def _fields(cls: type[nn.Module]) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(cls) if field.init}


def _options(cls: type[nn.Module]) -> type[Settings]:
    """Returns the class that validates `model.head.options` against the fields of `cls`."""
    types: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base not in nn.Module.__mro__:  # The names in Flax's annotations do not resolve here.
            own = {k: v for k, v in inspect.get_annotations(base).items() if k not in _NOT_OPTIONS}
            holder = type("", (), {"__annotations__": own, "__module__": base.__module__})
            types |= typing.get_type_hints(holder, include_extras=True)
    fields: dict[str, Any] = {
        name: (types[name], ... if field.default is dataclasses.MISSING else field.default)
        for name, field in _fields(cls).items()
        # A config cannot hold a function, such as an activation, so that keeps its default.
        if name in types and not callable(field.default) and not callable(field.default_factory)
    }
    return pydantic.create_model(cls.__name__, __base__=_Options, **fields)


def is_among(kind: str, accepted: Collection[str]) -> bool:
    """Tells whether a task that takes the `accepted` kinds of head takes `kind`.

    A task that names only our heads cannot know a plug-in's, and takes them all.
    """
    return kind in accepted or (kind not in _BUILT_IN and set(accepted) <= set(_BUILT_IN))


class HeadSettings(Settings):
    """The validated `model.head` section. `docs/config.md` describes each key."""

    kind: str
    # For the DPT head.
    taps: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    widths: tuple[Width, Width, Width, Width] = (96, 192, 384, 768)
    features: Annotated[Width, Field(ge=2)] = 256
    last: Width = 32
    # For the ConvNeXt head.
    width: Width = 384
    depth: Annotated[int, Field(ge=0, le=256)] = 4
    cells: Annotated[int, Field(gt=0, le=64)] = 4
    # For the pose head.
    token_width: Width = 64
    hidden: Annotated[int, Field(gt=0, le=65_536)] = 1024
    unit: PositiveFloat = 1.0
    # For a plug-in's head. They are apart, since a recipe gives a value to every key above.
    options: dict[str, Any] = Field(default_factory=dict)

    @pydantic.field_validator("kind")
    @classmethod
    def _require_known(cls, kind: str) -> str:
        plugins.load_installed()
        if kind not in HEADS:
            raise ValueError(f"{kind!r} is not one of {', '.join(HEADS)}; {plugins.HINT}")
        return kind

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the section's defaults, with the options of the plug-in head in `values`."""
        defaults = super().defaults(values)
        del defaults["options"]
        if (kind := values.get("kind", "")) in HEADS and kind not in _BUILT_IN:
            options = _options(HEADS[kind])
            # An option without a default is None, so that a flag can set it.
            defaults["options"] = dict.fromkeys(options.model_fields) | options.defaults({})
        return defaults

    @pydantic.model_serializer(mode="wrap")
    def _without_empty_options(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value != {}}

    def unused_settings(self) -> dict[str, str]:
        """Returns the changed keys that belong to another kind of head, each with the reason."""
        changed = self.model_dump(exclude_defaults=True)
        others = [
            k for kind, keys in _KEYS.items() if kind != self.kind for k in keys if k in changed
        ]
        reason = f"model.head.kind is {self.kind}"
        if self.kind not in _BUILT_IN:
            reason += ", whose settings are in model.head.options"
        elif self.options:
            others.append("options")
        return {f"model.head.{key}": reason for key in others}

    def make(self, channels: int, depths: tuple[int, int], compute: Compute) -> nn.Module:
        """Returns the head's module.

        Args:
            channels: The number of output channels.
            depths: The number of blocks of the encoder and of the decoder, which is 0 without one.
            compute: Gives the type of the activations.
        """
        if self.kind not in _BUILT_IN:
            cls: Any = HEADS[self.kind]
            options = dict(_options(cls).checked(self.options, "model.head.options."))
            dtype = {"dtype": compute.dtype} if "dtype" in _fields(cls) else {}
            return cls(channels=channels, **dtype, **options)
        if self.kind == "dpt":
            taps = self.taps or dpt.default_taps(*depths)
            if max(taps) >= sum(depths):
                raise InputError(f"model.head.taps={taps}: the blocks are 0 to {sum(depths) - 1}")
            return dpt.Dpt(channels, taps, self.widths, self.features, self.last, compute.dtype)
        if self.kind == "convnext":
            return heads.ConvNextHead(channels, self.width, self.depth, self.cells, compute.dtype)
        if self.kind == "pose":
            return heads.PoseHead(self.token_width, self.hidden, self.unit, compute.dtype)
        if self.kind == "linear":
            return heads.LinearHead(channels)
        return heads.ProbeHead(channels)
