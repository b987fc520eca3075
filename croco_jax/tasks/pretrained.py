"""How a task's model takes pre-trained weights in a warm start, and the rules for ViTs.

`training/warm_start.py` applies the rules that a task returns from `Task.warm_start_rules`.
"""

import contextlib
import functools
import logging
import operator
from collections.abc import Collection
from typing import Any, Protocol

from croco_jax.config import flatten
from croco_jax.errors import InputError
from croco_jax.tasks.architecture import Architecture
from croco_jax.weights import croco, model_files, monodepth
from croco_jax.weights.checkpoints import SavedModel

_log = logging.getLogger(__name__)


class WarmStartRules(Protocol):
    """The steps of a warm start that depend on the kind of model."""

    def read(self, config: dict[str, Any]) -> SavedModel:
        """Reads the model that `config["init_from"]` names, and refuses one of another kind."""

    def adapt_config(
        self, config: dict[str, Any], pretrained: dict[str, Any], explicit: Collection[str]
    ) -> None:
        """Copies the settings that follow the pre-trained model into `config`, in place.

        Args:
            config: The new run's config.
            pretrained: The pre-trained model's config or, when a run resumes, its stored one.
            explicit: The dotted keys that the user has set, which must keep their values.
        """

    def check_transfer(
        self, config: dict[str, Any], pretrained: dict[str, Any], loaded: Collection[str]
    ) -> None:
        """Raises `InputError` if the transferred weights would be of no use in the new model.

        Args:
            config: The new run's config.
            pretrained: The pre-trained model's config.
            loaded: The arrays that were copied unchanged, with names like "params/head/bias".
        """


class VitWarmStart:
    """The `WarmStartRules` of a model that `Architecture` describes."""

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Returns pre-trained `variables` as this model needs them: for ImageNet's statistics."""
        return model_files.renormalized(variables, for_pointmaps=False)

    def read(self, config: dict[str, Any]) -> SavedModel:
        """Reads the ViT that `init_from` names."""
        Architecture.checked(config["model"], "model.")
        # The config stands in for the head counts and positions that a file does not state.
        assumed = croco.model_kwargs(config["model"])
        # A sine-cosine model would have stored its tables, so a file without them has RoPE.
        assumed["pos_embed"] = f"RoPE{config['model']['rope_base']}"
        pretrained = model_files.read_model(config["init_from"], fallback=assumed)
        if monodepth.is_resnet(pretrained.config):
            raise InputError(f"init_from={config['init_from']}: is a ResNet, and this model a ViT")
        if pretrained.plugins and not Architecture.describes(pretrained.config["model"]):
            raise InputError(
                f"init_from={config['init_from']}: is a plug-in's own network, and this model a ViT"
            )
        return pretrained._replace(variables=self.adapt_variables(pretrained.variables))

    def adapt_config(
        self, config: dict[str, Any], pretrained: dict[str, Any], explicit: Collection[str]
    ) -> None:
        """Takes the encoder's family if `config` names none, and the sizes with `inherit_sizes`."""
        Architecture.checked(config["model"], "model.")
        if config.get("inherit_sizes"):
            _inherit_sizes(config, pretrained["model"], explicit)
        encoder = config["model"]["encoder"]
        encoder["family"] = encoder.get("family") or pretrained["model"]["encoder"].get("family")

    def check_transfer(
        self, config: dict[str, Any], pretrained: dict[str, Any], loaded: Collection[str]
    ) -> None:
        """Refuses a model of which no block fits, or whose heads or position encoding differ."""
        name, source, target = config["init_from"], pretrained["model"], config["model"]
        stacks = [
            stack
            for stack in ("encoder", "decoder")
            if f"params/{stack}/block_0/attention/qkv/kernel" in loaded
        ]
        if not stacks:
            sizes = " ".join(
                f"--config.model.encoder.{key}={source['encoder'][key]}"
                for key in ("width", "depth", "heads")
            )
            raise InputError(
                f"init_from={name}: none of its weights fit this model; its encoder needs {sizes}"
            )
        flags = {
            f"--config.model.{key}={value}"
            for stack in stacks
            for key, value in _stack_signature(source, stack).items()
            if _stack_signature(target, stack).get(key, value) != value
        }
        if flags:
            raise InputError(
                f"init_from={name}: its weights have the right shapes, but would compute something "
                f"else in this model; they need {' '.join(sorted(flags))}"
            )


class PointmapWarmStart(VitWarmStart):
    """The `WarmStartRules` of a pointmap network, with its two decoders."""

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Adapts `variables` to images from -1 to 1, and lets a single decoder start both."""
        variables = model_files.renormalized(variables, for_pointmaps=True)
        if not (decoder := variables.get("params", {}).get("decoder")):
            return variables
        blocks = {name: block for name, block in decoder.items() if name.startswith("block_")}
        copies = {f"second_{name}": block for name, block in blocks.items()}
        return variables | {"params": variables["params"] | {"decoder": copies | decoder}}


def _inherit_sizes(
    config: dict[str, Any], source: dict[str, Any], explicit: Collection[str]
) -> None:
    """Copies sizes from the model section `source`, except those that the user has set.

    It copies those of the stacks that both models have, and the patch size if it divides the image.
    """
    model, before = config["model"], flatten(config["model"])
    defaults = flatten(Architecture.defaults(model))
    model["encoder"], model["mlp_ratio"] = dict(source["encoder"]), source["mlp_ratio"]
    if model["decoder"] and source["decoder"] and source["decoder"]["kind"] != "single":
        model["decoder"] = dict(source["decoder"])
    if source["encoder"].get("family") in (None, "croco"):
        model |= {key: source[key] for key in ("positions", "rope_base")}
    with contextlib.suppress(KeyError, TypeError):  # The task will say what is wrong with its size.
        if not any(side % source["patch_size"] for side in config["task"]["image_size"]):
            model["patch_size"] = source["patch_size"]
    # A flag may have set a key that the config leaves out to its default.
    for key, value in (defaults | before).items():
        if f"model.{key}" in explicit:
            *sections, leaf = key.split(".")
            functools.reduce(operator.getitem, sections, model)[leaf] = value
    changed = [
        f"model.{k}={v}" for k, v in flatten(model).items() if before.get(k) not in (v, None)
    ]
    if changed:
        _log.info(f"From init_from, since inherit_sizes is True: {', '.join(changed)}")


def _stack_signature(model: dict[str, Any], stack: str) -> dict[str, Any]:
    """Returns the settings that change what a stack's weights compute, but not their shapes."""
    signature = {f"{stack}.heads": model[stack]["heads"]}
    if stack == "encoder":
        signature["encoder.family"] = model["encoder"].get("family") or "croco"
    if signature.get("encoder.family", "croco") == "croco":
        signature["positions"] = model["positions"]
        if model["positions"] == "rope":
            signature["rope_base"] = model["rope_base"]
    return signature
