"""`croco-jax pairs` on COLMAP models."""

import shutil

import cv2
import numpy as np
import pycolmap
import pytest

from croco_jax.cli.main import main
from croco_jax.formats import images
from tests import walks
from tests.prepare.helpers import ground_truth_overlap, records


@pytest.fixture(scope="module")
def localized(tmp_path_factory, views):
    folder = tmp_path_factory.mktemp("localized")
    walks.save(folder / "photos", views[::2])
    main(
        [
            "localize",
            str(folder / "photos"),
            f"--out={folder / 'poses'}",
            walks.INTRINSICS,
            "--config.sfm.window=8",
        ]
    )
    return folder


def test_the_colmap_models_of_localize_give_each_pair_once(cli, tmp_path, localized, poses):
    result = cli("pairs", localized / "poses", f"--out={tmp_path}", "--min_overlap=0.6")
    pairs = records(tmp_path)
    assert result["scenes"] == 1
    assert len({frozenset((r.first_name, r.second_name)) for r in pairs}) == len(pairs) > 12
    whole = [r for r in pairs if images.read_image(r.first).shape[0] == 256]
    assert result["cropped"] >= len(pairs) - len(whole) > 0
    overlaps = [
        ground_truth_overlap(poses[2 * r.first_index], poses[2 * r.second_index]) for r in whole
    ]
    assert min(overlaps) > 0.4
    for record in (r for r in pairs if r not in whole):  # Crops show the same things.
        both = (images.read_image(image) for image in record[:2])
        first, second = (cv2.calcHist([i], [0, 1, 2], None, [4] * 3, [0, 256] * 3) for i in both)
        assert np.minimum(first / first.sum(), second / second.sum()).sum() > 0.6


def test_each_colmap_model_is_parsed_once_and_not_again_when_up_to_date(
    cli, tmp_path, localized, monkeypatch
):
    parsed, parse = [], pycolmap.Reconstruction
    monkeypatch.setattr(pycolmap, "Reconstruction", lambda f: parsed.append(f.name) or parse(f))
    for _ in range(2):
        cli("pairs", localized / "poses", f"--out={tmp_path}", "--max_pairs=2")
    assert sorted(parsed) == sorted(path.name for path in (localized / "poses/colmap").iterdir())


def test_a_colmap_project_in_text(cli, tmp_path, localized):
    (tmp_path / "site" / "sparse" / "0").mkdir(parents=True)
    pycolmap.Reconstruction(localized / "poses/colmap/0").write_text(tmp_path / "site/sparse/0")
    arguments = "pairs", tmp_path / "site", f"--out={tmp_path / 'out'}"
    assert "is not in" in cli.refuses(*arguments)
    shutil.copytree(localized / "photos", tmp_path / "site" / "images")
    result = cli(*arguments)
    assert result["scenes"] == 1
    assert result["pairs"] > 5
    (tmp_path / "site/sparse/0/cameras.txt").write_text("1 NO_SUCH_MODEL 3")
    assert "damaged COLMAP model" in cli.refuses(*arguments)


@pytest.mark.parametrize("lacking", ["full-size images", "points"])
def test_a_colmap_project_without_all_its_parts(cli, tmp_path, localized, poses, lacking):
    model, site = pycolmap.Reconstruction(localized / "poses/colmap/0"), tmp_path / "site"
    if lacking == "points":
        model.delete_all_points2D_and_points3D()
        shutil.copytree(localized / "photos", site / "images")
    else:
        photos = (images.read_image(localized / f"photos/{n}.png") for n in range(len(poses) // 2))
        walks.save(site / "images_2", [photo[::2, ::2] for photo in photos])
    (site / "sparse/0").mkdir(parents=True)
    model.write(site / "sparse/0")
    assert cli("pairs", site, f"--out={tmp_path / 'out'}", "--max_pairs=5")["pairs"] == 5
    for record in records(tmp_path / "out"):
        assert (
            ground_truth_overlap(poses[2 * record.first_index], poses[2 * record.second_index])
            > 0.2
        )
