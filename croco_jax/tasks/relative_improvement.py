"""Completion that also learns where its reference helps: a map of co-visibility without labels.

From "Revisiting Cross-View Completion" (Loiseau, Bourmaud and Lepetit, 2026).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from croco_jax.data import photometric
from croco_jax.data.pipeline import Example
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.losses.completion import patch_statistics
from croco_jax.models import patches
from croco_jax.models.compute import Compute
from croco_jax.tasks.completion import Completion
from croco_jax.tasks.task import LOGGED, Batch, Predict, Variables

Pixels = Float[Array, "b n pixels"]


def objective(
    cross_view: Pixels, monocular: Pixels, improvement: Pixels, hidden: Bool[Array, "b n"]
) -> dict[str, Array]:
    """Returns the three terms of the loss for each example, as means over the masked patches.

    Args:
        cross_view: Each pixel's squared completion error with the reference view.
        monocular: That error without the reference.
        improvement: The predicted fraction of the monocular error that the reference removes.
        hidden: Which patches are masked.

    Returns:
        The cross-view error ("aided"), the monocular error ("alone") and the error of the predicted
        improvement ("map"). The run's log uses these names.
    """
    fixed_cross_view, fixed_monocular = jax.lax.stop_gradient((cross_view, monocular))
    terms = {
        "aided": cross_view,
        "alone": monocular,
        "map": jnp.square(fixed_monocular - fixed_cross_view - fixed_monocular * improvement),
    }
    return {name: term.mean(axis=-1).mean(axis=-1, where=hidden) for name, term in terms.items()}


class RelativeImprovement(Completion):
    """Completion with an extra output, the relative improvement that the reference brings.

    Its metrics are those of `Completion`, so the two can be compared.
    """

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        super().__init__(task, model, compute)
        if self.module.decoder.kind != "cross" or self.settings.target != "standardized":
            raise InputError(
                "this task needs model.decoder.kind=cross and task.target=standardized"
            )
        self.module = self.module.clone(maps=1)

    def _improvement(
        self, variables: Variables, first: Array, second: Array, rngs: Any = None
    ) -> Pixels:
        """Predicts each pixel's relative improvement, from both views without masking."""
        outputs: Any = self.module.apply(variables, first, second, rngs=rngs)
        return outputs[..., -(self._patch_size**2) :]

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """Returns the sum of the terms of `objective`, and logs each."""
        first, second = (
            patches.normalize(photometric.jittered_view(batch, n)) for n in ("first", "second")
        )
        target = patches.patchify(first, self._patch_size)
        mean, deviation = patch_statistics(target)
        rngs = {"dropout": key}  # The same branches are dropped with and without the reference.

        def error(reference: Array | None) -> Pixels:
            outputs: Any = self.module.apply(
                variables, first, reference, batch["visible"], rngs=rngs
            )
            squared = jnp.square(outputs[..., : target.shape[-1]] - (target - mean) / deviation)
            return squared.reshape(*target.shape[:2], -1, 3).mean(axis=-1)

        hidden = patches.hidden_mask(batch["visible"], target.shape[1])
        terms = objective(
            error(second), error(None), self._improvement(variables, first, second, rngs), hidden
        )
        means = {f"loss_{name}": term.mean() for name, term in terms.items()}
        return sum(means.values(), jnp.zeros(())), {LOGGED: means}

    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Returns the outputs of completion and the "covisibility" map."""
        first, second = patches.normalize(batch["first"]), patches.normalize(batch["second"])
        grid = patches.patch_grid(first.shape[1:3], self._patch_size)
        improvement = patches.unpatchify(
            self._improvement(variables, first, second), grid, self._patch_size
        )
        return super().forward(variables, batch) | {"covisibility": improvement[..., 0]}

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], hidden: Any = None, seed: int = 0
    ) -> Example:
        """Returns the results of `Completion.infer`, with "covisibility" at the images' size."""
        outputs, size = super().infer(predict, views, hidden, seed), views[0].shape[1:3]
        maps = [sampling.resize_map(one, size) for one in outputs["covisibility"]]
        return outputs | {"covisibility": np.stack(maps)}

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns the grid of completion, with a column for the co-visibility map."""
        maps = [visualization.colorize_fractions(one[..., None]) for one in outputs["covisibility"]]
        columns = batch["second"], outputs["masked"], outputs["image"], batch["first"], maps
        captions = ["reference", "masked view", "completion", "ground truth", "co-visibility"]
        return visualization.image_grid(list(zip(*columns, strict=True)), [captions])
