"""`croco-jax pack`: a packed dataset gives the same examples as its source."""

import json

import numpy as np
import pytest

from croco_jax.prepare import pack
from tests.helpers import assert_trees_equal, write_seven_scenes
from tests.labelled import opened, samples, write_chairs, write_classes, write_map


def described(entry):
    view = entry.view
    view_fields = view and (view.sequence, view.index, view.camera, view.cam_from_world)
    return entry.name, entry.splits, entry.group, view_fields


def assert_same(source, packed, kind):
    original, unpacked = opened(source, kind), opened(packed, kind)
    assert len(original.entries) > 0
    assert unpacked.fingerprint == original.fingerprint
    assert list(unpacked.collection.classes) == list(original.collection.classes)
    for a, b in zip(unpacked.entries, original.entries, strict=True):
        assert_trees_equal(described(a), described(b))
    assert_trees_equal(samples(packed, kind), samples(source, kind))


@pytest.mark.parametrize(
    ("folder", "kinds"),
    [
        ("kitti_flow", ["flow"]),
        ("MiddEval3", ["stereo"]),
        ("nyuv2", ["depth"]),
        ("ADEChallengeData2016", ["segmentation"]),
        ("taskonomy", ["normal", "reshading", "edge_occlusion"]),
    ],
)
def test_packing_real_datasets_loses_nothing(real_data, cli, tmp_path, folder, kinds):
    result = cli("pack", real_data / folder, f"--out={tmp_path}")
    assert len(result["kinds"]) == (8 if folder == "taskonomy" else 1)
    for kind in kinds:
        assert_same(real_data / folder, tmp_path, kind)


def test_a_capture_and_classes_share_one_folder_in_a_bucket(cli, tmp_path, gs):
    capture, photos = (
        write_seven_scenes(tmp_path / "wall", [0, 0.1, 0.2]),
        write_classes(tmp_path / "photos"),
    )
    assert cli("pack", capture, f"--out={gs}") == {"examples": 3, "kinds": {"depth": 3}}
    assert cli("pack", photos, f"--out={gs}")["kinds"] == {"classes": 9}
    assert_same(capture, gs, "depth")
    assert_same(photos, gs, "classes")


def test_tfds_reads_what_was_packed(cli, tmp_path):
    import tensorflow_datasets as tfds

    cli("pack", write_chairs(tmp_path / "chairs"), f"--out={tmp_path / 'out'}")
    skip = {name: tfds.decode.SkipDecoding() for name in ("first", "second")}
    source = tfds.builder_from_directory(tmp_path / "out/flow").as_data_source(
        "train", decoders=skip
    )
    np.testing.assert_array_equal(source[1]["flow"], np.full((36, 64, 2), (2, 0)))


def test_packing_resumes_after_a_bad_file_and_replaces_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "_EXAMPLES_PER_SHARD", 4)
    monkeypatch.setattr(pack.host, "cores", lambda: 1)
    chairs, out = write_chairs(tmp_path / "chairs", 12), tmp_path / "out"
    last = chairs / "data/00012_img2.ppm"
    content = last.read_bytes()
    last.write_bytes(b"x" * len(content))
    assert "00012_img2.ppm" in cli.refuses("pack", chairs, f"--out={out}")
    assert "has not finished" in cli.refuses(
        "train", "--config=flow/tiny", f"--config.data.path={out}", f"--workdir={tmp_path / 'run'}"
    )
    done = {shard.name: shard.stat().st_mtime_ns for shard in out.rglob("*-of-00003")}
    last.write_bytes(content)
    assert cli("pack", chairs, f"--out={out}")["examples"] == 12
    assert len(done) == 2
    assert {name: (out / "flow" / name).stat().st_mtime_ns for name in done} == done
    assert_same(chairs, out, "flow")

    assert "holds other data" in cli.refuses(
        "pack", write_chairs(tmp_path / "other"), f"--out={out}"
    )
    assert "no examples of stereo" in cli.refuses("pack", chairs, f"--out={out}", "--kinds=stereo")
    (tmp_path / "mine/flow").mkdir(parents=True)
    assert "did not write" in cli.refuses("pack", chairs, f"--out={tmp_path / 'mine'}")
    (out / "packed.json").write_text(json.dumps({"format": 2}))
    assert "upgrade" in cli.refuses("pack", chairs, f"--out={out}")


def test_a_changed_label_is_never_served_stale(cli, tmp_path):
    chairs, out = write_chairs(tmp_path / "chairs", 12), tmp_path / "out"
    cli("pack", chairs, f"--out={out}")
    write_map(chairs / "data/00012_flow.flo", np.zeros((36, 64, 2), np.float32))
    cli("pack", chairs, f"--out={out}")
    assert_same(chairs, out, "flow")
    assert "is the source" in cli.refuses("pack", chairs, f"--out={chairs}")
