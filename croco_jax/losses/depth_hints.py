"""The loss of Depth Hints (arXiv:1909.09051), and of the baselines that it is compared with."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from croco_jax.geometry import reprojection
from croco_jax.losses import dense, photometric
from croco_jax.losses.photometric import Images

Pixels = Float[Array, "b h w"]
Rule = Literal["selective", "none", "proxy", "sum", "proxy_first", "uncertain"]
Distance = Literal["log_l1", "l1", "l2", "berhu"]


class Views(NamedTuple):
    """Attributes:
    sources: The other views, each with its motion from the target. The stereo view is first.
    hint: Depths, and 0 where there is none.
    """

    target: Images
    camera: Float[Array, "b 4"]
    sources: Sequence[tuple[Images, reprojection.Motion]]
    hint: Pixels

    def error(self, depth: Pixels, sources: slice = slice(None)) -> Pixels:
        """The least over the sources, so that one in which a pixel is hidden does not count."""
        errors = [
            photometric.error(
                reprojection.sample(image, *reprojection.project(depth, self.camera, motion)),
                self.target,
            )
            for image, motion in self.sources[sources]
        ]
        return jnp.stack(errors).min(axis=0) if len(errors) > 1 else errors[0]


class Term(NamedTuple):
    values: Pixels
    mask: Bool[Array, "b h w"]

    def mean(self) -> Array:
        """Over the pixels of the whole batch to which it applies."""
        return jnp.where(self.mask, self.values, 0).sum() / (self.mask.sum() + 1e-7)


def _distance(error: Pixels, kind: Distance) -> Pixels:
    if kind == "berhu":
        return dense.berhu(error[..., None])
    return {"log_l1": jnp.log1p, "l1": jnp.positive, "l2": jnp.square}[kind](jnp.abs(error))


def terms(
    views: Views,
    depths: Sequence[Pixels],
    rule: Rule,
    distance: Distance = "log_l1",
    automask: bool = True,
    key: Array | None = None,
) -> list[tuple[Term, Term]]:
    """For each of `depths`, the photometric term and the hint's.

    With `automask`, a pixel that an unmoved source explains best has no photometric term. `key`
    breaks those ties.
    """
    hinted = views.hint > 0
    unmoved = of_hint = jnp.full_like(views.hint, jnp.inf)
    if automask:
        unmoved = jnp.stack(
            [photometric.error(image, views.target) for image, _ in views.sources]
        ).min(axis=0)
        unmoved += 0 if key is None else 1e-5 * jax.random.normal(key, views.hint.shape)
    if rule == "selective":
        of_hint = jnp.where(hinted, views.error(views.hint, slice(1)), jnp.inf)
    found = []
    for depth in depths:
        error = jnp.zeros_like(depth) if rule == "proxy" else views.error(depth)
        taken = hinted & (rule != "none")
        if rule == "selective":
            taken = of_hint < jnp.minimum(error, unmoved)
        counted = (error <= unmoved) | (of_hint < unmoved)
        away = _distance(jnp.where(taken, depth - views.hint, 0), distance)
        found.append((Term(error, counted), Term(away, taken)))
    return found


def with_uncertainty(term: Term, raw: Pixels) -> Term:
    """Divided by a predicted sigma, plus its logarithm (after Klodt and Vedaldi, 2018).

    Sigma is kept between e^-3 and e^3, or an exact match would be worth minus infinity.
    """
    return term._replace(values=dense.laplacian(term.values[..., None], raw, "log_bounded"))
