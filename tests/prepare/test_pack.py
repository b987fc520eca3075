"""`croco-jax pack`: a packed dataset gives the same examples as its source."""

import itertools
import json
import shutil

import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.formats.images import UnreadableImageError
from croco_jax.prepare import pack
from croco_jax.utils import files
from tests import damage
from tests.helpers import assert_trees_equal, write_seven_scenes
from tests.labelled import opened, samples, write_chairs, write_classes, write_map

OPTIONAL_KEYS = {"camera", "checksums"}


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


def contents(folder):
    paths = [folder / "packed.json", *(folder / "flow").iterdir()]
    return {path.name: path.read_bytes() for path in paths}


@pytest.fixture
def chairs(tmp_path, monkeypatch):
    """Returns a dataset that is packed into two shards."""
    monkeypatch.setattr(pack, "_EXAMPLES_PER_SHARD", 2)
    return write_chairs(tmp_path / "chairs", 4)


@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=pytest.mark.long)])
def test_each_damaged_or_missing_file_is_made_again_as_it_was(cli, chairs, tmp_path, gs, place):
    out = files.any_path(gs) if place == "bucket" else tmp_path / "out"
    cli("pack", chairs, f"--out={out}")
    before = contents(out)
    assert len(before) == 6
    for name, kind in itertools.product(before, (*damage.KINDS, "deleted")):
        path = out / name if name == "packed.json" else out / "flow" / name
        path.unlink() if kind == "deleted" else damage.apply(kind, path)
        cli("pack", chairs, f"--out={out}")
        assert contents(out) == before, (name, kind)


def test_only_the_damaged_shard_is_written_again_and_training_names_it(cli, chairs, tmp_path):
    cli("pack", chairs, f"--out={(out := tmp_path / 'out')}")
    good, bad = sorted(out.glob("flow/*array_record*"))
    written = good.stat().st_mtime_ns
    damage.apply("emptied", bad)
    dataset = opened(out, "flow")
    assert dataset.image_ids() and dataset[0].load()
    with pytest.raises(UnreadableImageError, match=f"{bad}: .* `croco-jax pack`"):
        dataset[3]
    cli("pack", chairs, f"--out={out}")
    assert f"{bad}: is damaged" in cli.stderr and good.stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["packed.json", "flow/index.json"])
def test_wrong_json_is_refused_with_the_remedy_and_made_again(cli, chairs, tmp_path, name):
    cli("pack", chairs, f"--out={(out := tmp_path / 'out')}")
    text = (out / name).read_text()
    old = {key: value for key, value in json.loads(text).items() if key != "checksum"}
    wrong = [{k: v for k, v in old.items() if k != key} for key in old.keys() - OPTIONAL_KEYS]
    wrong += [old | {key: [[None]]} for key in old]
    for content in (*map(json.dumps, wrong), "[]", text.replace("1", "3", 1), None):
        (out / name).write_text(content) if content else (out / name).unlink()
        with pytest.raises(InputError, match=f"{name}: is .*`croco-jax pack`"):
            opened(out, "flow")
    cli("pack", chairs, f"--out={out}")
    assert (out / name).read_text() == text


def test_a_pack_without_checksums_is_left_alone_unless_it_is_damaged(cli, chairs, tmp_path):
    cli("pack", chairs, f"--out={(out := tmp_path / 'out')}")
    for path in (out / "packed.json", out / "flow/index.json"):  # As release 0.4.0 wrote them.
        stored = files.read_json(path)
        files.write_json(path, {k: v for k, v in stored.items() if not k.startswith("checksum")})
    before = contents(out)
    cli("pack", chairs, f"--out={out}")
    assert contents(out) == before
    shard = min(out.glob("flow/*array_record*"))
    shard.write_bytes(before[shard.name].replace(b"PNG", b"PNF", 1))
    cli("pack", chairs, f"--out={out}")
    assert shard.read_bytes() == before[shard.name]


def test_a_packed_json_of_the_user_is_kept(cli, chairs, tmp_path):
    (tmp_path / "packed.json").write_text("mine")
    assert "did not write" in cli.refuses("pack", chairs, f"--out={tmp_path}")
    assert (tmp_path / "packed.json").read_text() == "mine"


def test_damaged_rooms_in_the_cache_are_rendered_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pack.find_examples("rooms:1", ["depth"], 16)
    [shard] = tmp_path.rglob("*array_record*")
    before = shard.read_bytes()
    damage.apply("flipped", shard)
    pack.find_examples("rooms:1", ["depth"], 16)
    assert shard.read_bytes() == before


def test_any_file_name_is_packed(cli, tmp_path):
    photos = write_classes(tmp_path / "photos")
    first = min(photos.rglob("*.*"))
    for n, name in enumerate(("a\rb", "a\nb", "a\udcffb")):
        shutil.copy(first, first.with_stem(f"{n}{name}"))
    assert cli("pack", photos, f"--out={tmp_path / 'out'}")["examples"] == 12
    assert_same(photos, tmp_path / "out", "classes")
