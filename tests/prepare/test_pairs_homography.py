"""`croco-jax pairs --method=transformed`: one image under two homographies."""

import collections
import csv

import cv2
import numpy as np
import pytest

from croco_jax.formats import images
from tests import walks
from tests.prepare.helpers import records


def test_transformed_views_differ_by_a_homography_of_the_stated_overlap(cli, tmp_path, views):
    walks.save(tmp_path / "in", [views[0], views[10], walks.image(walks.pose(0, 1), 1)])
    flags = "--method=transformed", "--max_pairs=6", "--size=200"
    assert cli("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}", *flags)["no_parallax"] == 6
    pairs, detector = records(tmp_path / "out"), cv2.SIFT.create()
    assert collections.Counter((r.first_name, r.second_name) for r in pairs) == {
        (f"{n}.png",) * 2: 2 for n in range(3)
    }
    for record in pairs[:2]:
        (a, of_a), (b, of_b) = (
            detector.detectAndCompute(images.read_image(i), None) for i in record[:2]
        )
        matches = cv2.BFMatcher(crossCheck=True).match(of_a, of_b)
        ends = np.float32([(a[m.queryIdx].pt, b[m.trainIdx].pt) for m in matches]).swapaxes(0, 1)
        homography, _ = cv2.findHomography(*ends, cv2.RANSAC, 2)
        ones = np.ones((200, 200), np.float32)
        seen = [
            cv2.warpPerspective(ones, h, (200, 200)).mean()
            for h in (homography, np.linalg.inv(homography))
        ]
        assert min(seen) == pytest.approx(record.overlap, abs=0.08)
        assert 0.5 <= record.overlap < 0.95
    with (tmp_path / "out" / "pairs.csv").open() as file:
        assert len(list(csv.reader(file))) == 7
