"""`croco-jax pairs` on CroCo's official Habitat and crop pairs, and the format that it stores."""

import json
import math
import sys

import pytest

from croco_jax.data.pair_dataset import PairDataset
from croco_jax.prepare.pairs import from_official, plan
from tests.helpers import save, wall_image


def write_pairs(folder, stems, suffix):
    for n, stem in enumerate(stems):
        for view in (1, 2):
            save(folder / f"{stem}_{view}.{suffix}", wall_image(n + view / 10))
    return folder


def names(out):
    return [record.first_name for record in PairDataset.open(out)]


def test_tfds_reads_the_parts_without_tensorflow(tmp_path, cli):
    import tensorflow_datasets as tfds

    write_pairs(tmp_path / "in", ["a/0", "a/1", "b/0"], "jpeg")
    cli("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}")
    builder = tfds.builder_from_directories(sorted((tmp_path / "out" / "parts").iterdir()))
    skip = {name: tfds.decode.SkipDecoding() for name in ("first", "second")}
    source = builder.as_data_source("train", decoders=skip)
    assert len(source) == 3
    for example in source:
        assert example["second"] == (tmp_path / "in" / example["second_name"].decode()).read_bytes()
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("indexed", [False, True])
def test_habitat_scenes_with_their_overlaps_and_without_validation(tmp_path, cli, indexed):
    root, out = tmp_path / "eval" / "habitat_release", tmp_path / "out"
    stems = ["hm3d/train/oval room/00000000", "hm3d/train/oval room/00000001", "replica/00000000"]
    write_pairs(root, [*stems, "hm3d/val/x/00000000", "hm3d/minival/y/00000000"], "jpeg")
    ratios = {f"0000000{n}": {"covisibility_ratios": [1, r]} for n, r in enumerate([0.8, 0.55])}
    (root / "hm3d/train/oval room/metadata.json").write_text(json.dumps({"multiviews": ratios}))
    if indexed:
        (root / "pairs.txt").write_text("\r\n".join(f"{s}_1.jpeg {s}_2.jpeg" for s in stems))
    assert cli("pairs", root, f"--out={out}")["scenes"] == 2
    assert names(out) == [f"{stem}_1.jpeg" for stem in stems]
    overlaps = [record.overlap for record in PairDataset.open(out)]
    assert overlaps == pytest.approx([0.8, 0.55, math.nan], nan_ok=True)
    assert PairDataset.open(out)[0].first == (root / f"{stems[0]}_1.jpeg").read_bytes()

    assert cli("pairs", root, f"--out={out}", "--min_overlap=0.6")["pairs"] == 2
    assert cli("pairs", root, f"--out={out}", "--max_pairs=1")["pairs"] == 2
    assert cli("pairs", root / "hm3d" / "val", f"--out={tmp_path / 'val'}")["pairs"] == 1


@pytest.mark.parametrize("indexed", [False, True])
def test_a_set_of_crops_is_not_capped_and_skips_broken_files(tmp_path, cli, monkeypatch, indexed):
    monkeypatch.setattr(plan, "PAIRS_PER_SCENE", 2)
    monkeypatch.setattr(from_official, "_PAIRS_PER_SHARD", 2)
    stems = ["0/0", "0/1", "0/2", "0/3", "1/0", "1/1", "1/a"]
    crops = write_pairs(tmp_path / "data" / "MegaDepth_crops", stems, "jpg")
    (crops / "0/2_2.jpg").unlink()
    (crops / "0/3_1.jpg").write_text("no image")
    if indexed:
        (crops / "listing.txt").write_text("# pair_path\n" + "\n".join(stems) + "\n\n")
    cli("pairs", tmp_path / "data", f"--out={tmp_path / 'out'}")
    assert "2_2.jpg" in cli.stderr
    assert "3_1.jpg" in cli.stderr
    kept = stems[:2] + stems[4:]
    assert names(tmp_path / "out") == [f"MegaDepth_crops/{stem}_1.jpg" for stem in kept]


def test_names_stay_text_in_a_spreadsheet(tmp_path, cli):
    write_pairs(tmp_path / "in", ["=SUM(1,2)"], "jpg")
    cli("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}")
    row = (tmp_path / "out" / "pairs.csv").read_text().splitlines()[1]
    assert row == '"./=SUM(1,2)_1.jpg","./=SUM(1,2)_2.jpg",'
