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
    """A batch of target images, with the views and the hints that supervise their depth.

    Attributes:
        target: The images whose depth is predicted.
        camera: fx, fy, cx, cy in pixels, which all views share.
        sources: The other views, each with its source-from-target motion. The stereo view is first.
        hint: The depth hints, in the unit of the motions, with 0 where there is none.
    """

    target: Images
    camera: Float[Array, "b 4"]
    sources: Sequence[tuple[Images, reprojection.Motion]]
    hint: Pixels

    def error(self, depth: Pixels, sources: slice = slice(None)) -> Pixels:
        """Returns the minimum reprojection error of `depth` over the selected `sources`.

        The minimum ignores a source in which the pixel is occluded.
        """
        errors = [
            photometric.error(
                reprojection.sample(image, *reprojection.project(depth, self.camera, motion)),
                self.target,
            )
            for image, motion in self.sources[sources]
        ]
        return jnp.stack(errors).min(axis=0) if len(errors) > 1 else errors[0]


class Term(NamedTuple):
    """One term of the loss: its value at each pixel, and the mask of the pixels that count."""

    values: Pixels
    mask: Bool[Array, "b h w"]

    def mean(self) -> Array:
        """Returns the mean over the pixels of the whole batch at which `mask` is True."""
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
    """Returns the photometric term and the hint term of the loss, for each of `depths`.

    Args:
        views: The images, motions and hints.
        depths: The predicted depth of each scale, at the target's size.
        rule: Where the hint term applies. "selective" is the paper's: only where the hint has a
            lower reprojection error than the prediction and, with `automask`, the unwarped sources.
            "none" is nowhere, and the others are wherever there is a hint. "proxy" also sets the
            photometric term to 0.
        distance: The loss on the difference between the prediction and the hint.
        automask: Whether to apply Monodepth2's auto-masking, which drops the photometric term at
            the pixels that an unwarped source explains best.
        key: A random key for the noise that breaks ties in auto-masking, or None for no noise.
    """
    has_hint = views.hint > 0
    identity_error = hint_error = jnp.full_like(views.hint, jnp.inf)
    if automask:
        identity_error = jnp.stack(
            [photometric.error(image, views.target) for image, _ in views.sources]
        ).min(axis=0)
        identity_error += 0 if key is None else 1e-5 * jax.random.normal(key, views.hint.shape)
    if rule == "selective":
        hint_error = jnp.where(has_hint, views.error(views.hint, slice(1)), jnp.inf)
    results = []
    for depth in depths:
        error = jnp.zeros_like(depth) if rule == "proxy" else views.error(depth)
        hint_mask = has_hint & (rule != "none")
        if rule == "selective":
            hint_mask = hint_error < jnp.minimum(error, identity_error)
        photometric_mask = (error <= identity_error) | (hint_error < identity_error)
        hint_loss = _distance(jnp.where(hint_mask, depth - views.hint, 0), distance)
        results.append((Term(error, photometric_mask), Term(hint_loss, hint_mask)))
    return results


def with_uncertainty(term: Term, raw: Pixels) -> Term:
    """Divides `term` by a predicted uncertainty and adds its log (Klodt and Vedaldi, 2018).

    `raw` is the model's uncertainty channel. The uncertainty is kept between e^-3 and e^3, because
    an exact match would otherwise have a loss of minus infinity.
    """
    return term._replace(values=dense.laplacian(term.values[..., None], raw, "log_bounded"))
