"""For each test frame, the training frame of its scene that looks most alike."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from croco_jax import files, host
from croco_jax.data.labelled import frame_pairs
from croco_jax.data.labelled.collection import TRAIN, decoded
from croco_jax.data.labelled.dataset import Labelled
from croco_jax.data.labelled.frame_pairs import FramePairs
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.models import patches
from croco_jax.tasks.architecture import Architecture
from croco_jax.tasks.compute import Compute
from croco_jax.weights import official, reading

_log = logging.getLogger(__name__)

_GRID = (12, 16)  # Patches. The whole image is resized to them.
_AT_ONCE = 16


def _describer(model: str) -> Callable[[list[np.ndarray]], np.ndarray]:
    """Gives unit vectors: the class token or, of an encoder without one, the mean token."""
    _log.info(f"Retrieving with {model}")
    saved = reading.read_model(model)
    architecture = Architecture.checked(saved.config["model"], "model.")
    encoder = architecture.make_encoder(official.grid_of(saved.config), Compute())
    variables = {
        name: tree["encoder"] for name, tree in saved.variables.items() if "encoder" in tree
    }
    variables, size = (
        jax.device_put(variables),
        (_GRID[0] * encoder.patch_size, _GRID[1] * encoder.patch_size),
    )

    @jax.jit
    def encode(variables: dict, batch: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            tokens: Any = encoder.apply(variables, patches.normalize(batch), method="layers")[-1]
        return tokens[:, 0] if encoder.class_token else tokens.mean(axis=1)

    def describe(some: list[np.ndarray]) -> np.ndarray:
        batch = np.zeros((_AT_ONCE, *size, 3), np.uint8)
        batch[: len(some)] = [images.resize(image, size) for image in some]
        vectors = np.asarray(encode(variables, batch))[: len(some)]
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    return describe


def pairs(queries: Labelled, model: str) -> FramePairs:
    """(retrieved, query). No query is ever retrieved."""
    frame_pairs.require_poses(queries)
    asked, scenes = {e.name for e in queries.entries}, {e.group for e in queries.entries}
    known = [
        e
        for e in queries.collection.entries
        if TRAIN in e.splits and e.group in scenes and e.name not in asked
    ]
    frames = Labelled(
        queries.path, queries.collection, queries.split, known + queries.entries, None
    )
    groups = [
        np.array(list(g))
        for g in frame_pairs.posed(frames.entries, lambda e, f: e.group or f.sequence)
    ]
    groups = [group for group in groups if group[-1] >= len(known)]
    if any(group[0] >= len(known) for group in groups):
        raise InputError(
            f"{queries.path}: has no training frames outside the split '{queries.split}' to "
            "localise each scene against. To score pairs of its own frames, add "
            "--config.task.protocol=pairs"
        )

    def image(position: int) -> np.ndarray:
        entry = frames.entries[position]
        raw = entry.read(*entry.source)
        return decoded(entry.name, {"first": raw["first"]})["first"]

    describe = _describer(model)
    found: frame_pairs.Pairs = []
    with host.progress_bar("retrieve", "image", total=sum(map(len, groups)), delay=3) as bar:
        for group in groups:
            vectors = []
            for start in range(0, len(group), _AT_ONCE):
                vectors.append(
                    describe(files.for_each(image, group[start : start + _AT_ONCE].tolist()))
                )
                bar.update(len(vectors[-1]))
            stored, wanted = np.split(np.concatenate(vectors), [np.searchsorted(group, len(known))])
            best = [(stored @ vector).argmax() for vector in wanted]
            found += zip(group[best].tolist(), group[len(stored) :].tolist(), strict=True)
    rule = f"test frames with the training frame that {model} retrieves"
    return FramePairs(frames.at_size(queries.short_side), found, rule)
