"""The validated settings that every training config has. `docs/config.md` describes each key."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from croco_jax import config as configs
from croco_jax import tasks
from croco_jax.config import Settings
from croco_jax.errors import InputError

AUTO = "auto"  # As `data.validation_path`: the validation splits of the training datasets.
_MAX_STEPS = 2**31 - 1  # The step is an int32.
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
Text = Annotated[str, pydantic.BeforeValidator(lambda text: text or "")]  # None is empty.


def _step_range(text: str) -> range:
    """Parses "20" or "20-24", which includes its end. Any other text gives an empty range."""
    match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


class DataSettings(Settings):
    """The `data` section, to which a task may add keys. `TrainSettings.of` checks those."""

    model_config = pydantic.ConfigDict(extra="allow")

    path: Text
    validation_path: Text
    batch_size: Annotated[int, pydantic.Field(gt=0, le=2**20)]
    validation_examples: PositiveInt | None
    workers: Annotated[int, pydantic.Field(ge=0, le=1024)] | None
    block_size: Annotated[int, pydantic.Field(gt=0, le=256)] = 1

    @property
    def task_paths(self) -> dict[str, Any]:
        """The keys that belong to a task (`Task.extra_data_keys`), with their values."""
        return self.model_extra or {}

    @property
    def named_validation(self) -> str:
        """The validation datasets that the user has named, or no text for `AUTO`."""
        return "" if self.validation_path == AUTO else self.validation_path

    def opener(self, task: tasks.Task, use: str = "train") -> Callable[[str], Any]:
        """Returns a function that opens a path as a dataset of `task`, for the given `use`."""
        paths = {key: path for key, path in self.task_paths.items() if path}
        return functools.partial(task.open, use=use, **paths)


class OptimizerSettings(Settings):
    """The `optimizer` section. `accumulate` is the number of micro-batches per step."""

    learning_rate: PositiveFloat
    reference_batch_size: PositiveInt | None
    final_learning_rate: NonNegativeFloat
    warmup_fraction: Fraction
    cosine_span: Annotated[float, pydantic.Field(ge=1)]
    weight_decay: NonNegativeFloat
    b1: Fraction
    b2: Fraction
    accumulate: PositiveInt
    kind: Literal["adamw", "lars"] = "adamw"
    initial_learning_rate: NonNegativeFloat = 0.0
    layer_decay: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    drop_every: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    clip_norm: PositiveFloat | None = None


class KeepSettings(Settings):
    """The `keep` section, which says which checkpoints are kept."""

    last: PositiveInt
    every: PositiveInt | None


class TrainSettings(Settings):
    """A whole training config. Make one with `of` or `resolve`."""

    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)]
    epochs: PositiveInt | None
    steps: Annotated[int, pydantic.Field(gt=0, le=_MAX_STEPS)] | None
    log_every: PositiveInt
    eval_every: PositiveInt
    checkpoint_every: PositiveInt
    keep: KeepSettings
    init_from: Text
    inherit_sizes: bool = False
    freeze: Text
    dtype: Literal["auto", "float32", "bfloat16"]
    deterministic: bool
    fsdp: PositiveInt = 1
    remat: bool = False
    hang_timeout: PositiveInt | None = None
    profile_steps: Text = ""
    data: DataSettings
    optimizer: OptimizerSettings
    task: dict[str, Any]  # The task validates this section and `model`.
    model: dict[str, Any]
    _explicit: frozenset[str] = frozenset()

    @pydantic.model_validator(mode="after")
    def _require_steps_or_epochs(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("either steps or epochs must be set")
        return self

    @pydantic.field_validator("profile_steps")
    @classmethod
    def _require_step_range(cls, text: str) -> str:
        if text and not _step_range(text):
            raise ValueError("must be a step or a range of steps from 1 on, such as 20-24")
        return text

    @classmethod
    def of(cls, config: Mapping[str, Any], explicit: Collection[str] = ()) -> Self:
        """Validates a config.

        Args:
            config: Its values. Sections that only describe how to prepare data are left out.
            explicit: The dotted keys that the user has set.
        """
        values = {k: v for k, v in config.items() if k not in configs.PREPARATION_SECTIONS}
        settings = cls.checked(values, "")
        settings._explicit = frozenset(explicit)
        # Release 0.4.0 stored the `data` keys of all tasks in every run, so those pass while empty.
        of_any_task = {key for task in tasks.TASKS.values() for key in task.extra_data_keys}
        for key, path in settings.data.task_paths.items():
            if key in of_any_task and path in ("", None):
                continue
            if key not in tasks.task_class(config).extra_data_keys:
                raise InputError(f"data.{key}: unknown key")
            if not isinstance(path, str):
                raise InputError(f"data.{key}={path!r}: must be a path, as text")
        return settings

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults for the config `values`, with the `data` keys that its task adds."""
        defaults = super().defaults(values)
        task = tasks.find(values)
        if task and "data" in defaults:
            defaults["data"] |= dict.fromkeys(task.extra_data_keys, "")
        return defaults

    @classmethod
    def resolve(cls, name: str, overrides: Sequence[str]) -> Self:
        """Loads and validates the config `name`, after `overrides` such as `--config.seed=1`."""
        return cls.of(configs.resolve(name, overrides), configs.explicit_keys(name, overrides))

    @property
    def explicit(self) -> frozenset[str]:
        """The dotted keys that the user has set. Each must have an effect or be refused."""
        return self._explicit

    def unused_settings(self) -> dict[str, str]:
        """Returns the keys that other settings leave without effect, each with the reason."""
        unused = {}
        if self.steps and "steps" not in self.explicit:
            unused["epochs"] = f"steps={self.steps} replaces it; add --config.steps=None"
        if self.optimizer.kind == "lars":
            unused["optimizer.b2"] = "optimizer.kind is lars"
        if self.optimizer.drop_every:
            reason = "optimizer.drop_every replaces the cosine"
            unused |= {f"optimizer.{key}": reason for key in ("cosine_span", "final_learning_rate")}
        return unused

    @property
    def frozen(self) -> list[str]:
        """The top-level parts of the model that `freeze` names."""
        return self.freeze.replace(",", " ").split()

    @property
    def profiled(self) -> range:
        """The steps that `profile_steps` names, counted from 1."""
        return _step_range(self.profile_steps)

    def check_batch(self, devices: int) -> None:
        """Refuses a batch size whose micro-batches do not split evenly over `devices` devices."""
        batch_size, accumulate = self.data.batch_size, self.optimizer.accumulate
        if batch_size % (devices * accumulate):
            raise InputError(
                f"data.batch_size={batch_size}: must be a multiple of the {devices} devices times "
                f"optimizer.accumulate={accumulate}"
            )

    def total_steps(self, examples: int) -> int:
        """Returns the run's length in steps, for a training set of `examples` examples.

        An epoch is the number of whole batches in the training set, and at least one step.
        """
        steps = self.steps or (self.epochs or 1) * max(1, examples // self.data.batch_size)
        if steps > _MAX_STEPS:
            raise InputError(
                f"epochs={self.epochs}: of {examples:,} examples are {steps:,} steps, and a run "
                f"can have {_MAX_STEPS:,}"
            )
        return steps
