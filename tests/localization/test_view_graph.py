"""Loop closure pairs, from the user's file and from image retrieval."""

import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.formats.timestamps import FrameNames
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.localization import view_graph
from croco_jax.localization.settings import LoopClosureSettings
from croco_jax.matching.matcher import MatchImage
from croco_jax.tasks import descriptors
from croco_jax.utils.stage import Stage

FRAMES = FrameNames(["a 2.jpg", "a 4.jpg", "a 7.jpg"], [2, 4, 7], [2, 4, 7])


def blank(size=(100, 200), **options):
    lens = Lens(Camera(150, 150, size[1] / 2, size[0] / 2), size)
    return MatchImage.of("", lambda: np.zeros((*size, 3), np.uint8), lens, **options)


def test_the_boxes_of_listed_loop_closures_follow_the_image_s_rotation(tmp_path):
    frames, path = [blank(quarter_turns=1)] * 3, tmp_path / "pairs.csv"
    path.write_text("a 7.jpg,a 2.jpg,0,0,50,100,100,0,200,25\n2,4\n")
    pairs = view_graph.read_extra_pairs(path, FRAMES, frames)
    assert pairs == {(0, 2): [((0.75, 0.5, 1, 1), (0, 0, 1, 0.25))], (0, 1): []}
    for row, message in [
        ("a 2.jpg,a 9.jpg", "'a 9.jpg' is not one of the frames"),
        ("b.jpg,c.jpg", "'b.jpg' is not one of the frames"),
        ("2,4,0,0,1,1,0,0,1,1", "in 200x100 pixels"),
        ("2,4,0,0,50,50", "has 6 values"),
    ]:
        path.write_text(row)
        with pytest.raises(InputError, match=message):
            view_graph.read_extra_pairs(path, FRAMES, frames)


def test_loop_closure_by_retrieval_describes_each_frame_only_once(tmp_path, monkeypatch):
    # The camera leaves its first two places and returns to them. Brightness names the place.
    places, described = [0, 1, 2, 3, 4, 1, 0], []

    def describe(read, batch):
        described.extend(batch)
        return np.eye(5)[[read(image)[0, 0, 0] for image in batch]]

    def frame(number, place):
        pixels = np.full((8, 8, 3), place, np.uint8)
        return MatchImage.of(str(number), lambda: pixels, Lens.centred((8, 8), None))

    monkeypatch.setattr(descriptors, "GlobalDescriptor", lambda model: describe)
    frames = [frame(number, place) for number, place in enumerate(places)]
    settings = LoopClosureSettings(
        model="stand-in", min_gap=2, max_distance=0.5, most=1, min_certainty=0, min_inliers=1
    )
    for _ in range(2):
        pairs = view_graph.loop_closure_pairs(
            frames, settings, lambda name, *_: Stage(tmp_path / name, "signature")
        )
        assert pairs == [(1, 5), (0, 6)]
        assert described == frames
