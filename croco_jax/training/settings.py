"""The keys that every training config has. `docs/config.md` gives their meanings."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from croco_jax.config import Settings
from croco_jax.errors import InputError

Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
Text = Annotated[str, pydantic.BeforeValidator(lambda text: text or "")]  # None is empty.


def _step_range(text: str) -> range:
    """Reads "20" or "20-24", which includes its end. Anything else is empty."""
    match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


class DataSettings(Settings):
    path: Text
    validation_path: Text
    batch_size: PositiveInt
    validation_examples: PositiveInt | None
    workers: NonNegativeInt | None
    block_size: Annotated[int, pydantic.Field(gt=0, le=256)] = 1
    hints: Text = ""

    def opener(self, task: Any, use: str = "train") -> Callable[[str], Any]:
        """Opens a dataset for `task`. Only the configs of a task that takes hints have that key."""
        return functools.partial(
            task.open, use=use, **({"hints": self.hints} if self.hints else {})
        )


class OptimizerSettings(Settings):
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
    last: PositiveInt
    every: PositiveInt | None


class TrainSettings(Settings):
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)]
    epochs: PositiveInt | None
    steps: Annotated[int, pydantic.Field(gt=0, lt=2**31)] | None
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
    task: dict[str, Any]  # These two are the task's to check.
    model: dict[str, Any]

    @pydantic.model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("either steps or epochs must be set")
        return self

    @pydantic.field_validator("profile_steps")
    @classmethod
    def _is_a_range(cls, text: str) -> str:
        if text and not _step_range(text):
            raise ValueError("must be a step or a range of steps from 1 on, such as 20-24")
        return text

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """The section "rooms" is not the trainer's: it says how to make data."""
        return cls.checked({key: value for key, value in config.items() if key != "rooms"}, "")

    @property
    def frozen(self) -> list[str]:
        return self.freeze.replace(",", " ").split()

    @property
    def profiled(self) -> range:
        return _step_range(self.profile_steps)

    def check_batch(self, devices: int) -> None:
        batch_size, accumulate = self.data.batch_size, self.optimizer.accumulate
        if batch_size % (devices * accumulate):
            raise InputError(
                f"data.batch_size={batch_size}: must be a multiple of the {devices} devices times "
                f"optimizer.accumulate={accumulate}"
            )

    def total_steps(self, examples: int) -> int:
        """An epoch is the whole batches that `examples` fill, and at least one."""
        return self.steps or (self.epochs or 1) * max(1, examples // self.data.batch_size)
