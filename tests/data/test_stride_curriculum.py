"""The frame-stride curriculum, on consecutive frames of a video."""

import collections

import numpy as np
import pytest

from croco_jax import config, tasks
from croco_jax.data import pipeline
from croco_jax.errors import InputError
from tests import walks


def test_the_stride_curriculum_grows_the_frame_gap_and_crosses_no_cut(cli, tmp_path, pairs):
    frames = [walks.image(walks.pose(step / 4, room), room) for room in (0, 1) for step in range(9)]
    path = walks.save_video(tmp_path / "raw.avi", frames)
    result = cli("pairs", path, f"--out={tmp_path / 'out'}", "--method=consecutive", "--size=32")
    assert result["pairs"] == 16
    keys = "stride_every=10", "stride_growth=2", "stride_most=4"
    task = tasks.build(
        config.resolve("pretrain/tiny", [f"--config.task.{key}" for key in keys]), tasks.Compute()
    )
    mixture = pipeline.Mixture.open(str(tmp_path / "out"), task.open, "data.path")

    def ends(steps):
        stream = pipeline.Stream(
            mixture, [lambda r, _: (r.first_index, r.second_index)], 32, 0, steps
        )
        return np.array(list(stream.examples(np.arange(32))))

    indices = ends(range(40))
    assert ((indices[:, 0] < 9) == (indices[:, 1] < 9)).all()
    for gaps, longest in zip(np.diff(indices).reshape(4, -1), (1, 3, 4, 4), strict=True):
        counts = collections.Counter(gaps.tolist())
        assert sorted(counts) == list(range(1, longest + 1))
        assert min(counts.values()) > 0.7 * len(gaps) / longest
    np.testing.assert_array_equal(ends(range(25, 40)), indices[25 * 32 :])
    with pytest.raises(InputError, match="--method=consecutive"):
        task.open(str(pairs))
