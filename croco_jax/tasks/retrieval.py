"""For each test frame, the training frame of its scene that looks most alike."""

import numpy as np

from croco_jax import messages
from croco_jax.data.labelled import frame_pairs
from croco_jax.data.labelled.collection import decoded
from croco_jax.data.labelled.dataset import Labelled
from croco_jax.data.labelled.frame_pairs import FramePairs
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError
from croco_jax.tasks.describing import Describer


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

    describe = Describer(model)
    found: frame_pairs.Pairs = []
    with messages.progress_bar("retrieve", "image", total=sum(map(len, groups)), delay=3) as bar:
        for group in groups:
            vectors = describe(image, group.tolist(), bar.update)
            stored, wanted = np.split(vectors, [np.searchsorted(group, len(known))])
            best = [(stored @ vector).argmax() for vector in wanted]
            found += zip(group[best].tolist(), group[len(stored) :].tolist(), strict=True)
    rule = f"test frames with the training frame that {model} retrieves"
    return FramePairs(frames.at_size(queries.short_side), found, rule, queries)
