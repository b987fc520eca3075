"""Each publisher's layout of labelled data: on real files where there are some, else on fakes."""

import shutil

import cv2
import h5py
import numpy as np
import pytest
import scipy.io

from croco_jax.errors import InputError
from croco_jax.formats import images
from tests.helpers import save, write_seven_scenes, write_tum
from tests.labelled import (
    opened,
    samples,
    texture,
    warp_errors,
    write_chairs,
    write_classes,
    write_map,
)

IMAGE = texture(0)
FLOW = np.random.default_rng(0).integers(-99, 99, (40, 48, 2)).astype(np.float32) / 4
DISPARITY = np.abs(FLOW[..., 0]) + 1
KITTI_FLOW = np.dstack([FLOW * 64 + 32768, np.ones(FLOW.shape[:2])]).astype(np.uint16)
THINGS = "TRAIN/A/0000"
FAKE_EXAMPLES = {
    "AutoFlow": (
        "a/table_0_batch_1/im0.png",
        "a/table_0_batch_1/im1.png",
        "a/table_0_batch_1/forward.flo",
        FLOW,
    ),
    "Things": (
        f"frames_finalpass/{THINGS}/left/0007.png",
        f"frames_finalpass/{THINGS}/left/0006.png",
        f"optical_flow/{THINGS}/into_past/left/OpticalFlowIntoPast_0007_L.pfm",
        np.dstack([FLOW, 0 * DISPARITY]),
    ),
    "KITTI 2012 flow": (
        "training/colored_0/000003_10.png",
        "training/colored_0/000003_11.png",
        "training/flow_occ/000003_10.png",
        KITTI_FLOW,
    ),
    "TartanAir": (
        "P0/image_left/000000_left.png",
        "P0/image_left/000001_left.png",
        "P0/flow/000000_000001_flow.npy",
        FLOW,
    ),
    "ETH3D": (
        "two_view_training/a/im0.png",
        "two_view_training/a/im1.png",
        "two_view_training_gt/a/disp0GT.pfm",
        DISPARITY,
    ),
    "Middlebury 2014": ("Été 1/IM0.PNG", "Été 1/im1.png", "Été 1/disp0.pfm", DISPARITY),
    "Monkaa": (
        "frames_cleanpass/a/left/0000.png",
        "frames_cleanpass/a/right/0000.png",
        "disparity/a/left/0000.pfm",
        DISPARITY,
    ),
    "KITTI 2015 stereo": (
        "image_2/000000_10.png",
        "image_3/000000_10.png",
        "disp_occ_0/000000_10.png",
        (DISPARITY * 256).astype(np.uint16),
    ),
    "CREStereo": (
        "tree/0/a_left.png",
        "tree/0/a_right.png",
        "tree/0/a_left.disp.png",
        (DISPARITY * 32).astype(np.uint16),
    ),
}


@pytest.mark.parametrize(
    ("folder", "kind", "errors"),  # As the samples' own notes give them.
    [
        ("FlyingChairs", "flow", [9.4, 5.9, 3.8]),
        ("MPI-Sintel", "flow", [2.6, 1.5]),
        ("kitti_flow", "flow", [16]),
        ("MiddEval3", "stereo", [18.5, 5.6, 4.3]),
        ("FlyingThings3D", "stereo", [5.8]),
    ],
)
def test_real_ground_truth_aligns_its_images(real_data, folder, kind, errors):
    measured = []
    for record in opened(real_data / folder, kind)[:]:
        sample, mask = record.load(), (real_data / folder / record.name).with_name("mask0nocc.png")
        if mask.exists():
            visible = cv2.imread(str(mask))[..., :1] == 255
            sample = sample | {"disparity": np.where(visible, sample["disparity"], np.nan)}
        measured.append(warp_errors(sample))
    np.testing.assert_allclose([warped for warped, _ in measured], errors, rtol=0.1)
    assert all(warped < 0.55 * plain for warped, plain in measured)


def test_real_depth_labels_and_targets(real_data):
    nyu = samples(real_data / "nyuv2", "depth")[0]["depth"][..., 0]
    stored = cv2.imread(str(real_data / "nyuv2/basement/sync_depth_00000.png"), -1)
    np.testing.assert_allclose(np.nan_to_num(nyu), stored / 1000, rtol=1e-6)
    assert (np.isnan(nyu) == (stored == 0)).all()

    scannet = samples(real_data / "scannet", "depth")[0]
    stored = cv2.imread(str(next(real_data.glob("scannet/*/*/depth/0.png"))), -1)
    assert scannet["depth"].shape == (968, 1296, 1)
    assert np.nanmedian(scannet["depth"]) == pytest.approx(
        np.median(stored[stored > 0]) / 1000, 0.02
    )

    ade = opened(real_data / "ADEChallengeData2016", "segmentation", "validation")
    assert (len(ade), len(ade.collection.classes)) == (2, 150)
    assert ade.collection.classes[:3] == ["wall", "building", "sky"]
    stored = cv2.imread(str(real_data / "ADEChallengeData2016" / ade[0].name), -1)
    np.testing.assert_array_equal(ade[0].load()["labels"], stored)

    [normal] = samples(real_data / "taskonomy", "normal")
    assert normal["valid"].mean() == pytest.approx(0.92, abs=0.01)


@pytest.mark.parametrize("layout", FAKE_EXAMPLES)
def test_layouts_without_real_samples(tmp_path, layout):
    first, second, label, values = FAKE_EXAMPLES[layout]
    save(tmp_path / first, IMAGE)
    save(tmp_path / second, 255 - IMAGE)
    write_map(tmp_path / label, values)
    for junk in (".DS_Store", f"._{(tmp_path / label).name}"):
        (tmp_path / label).with_name(junk).write_bytes(b"\0")
    kind, field, expected = (
        ("flow", "flow", FLOW) if values.ndim == 3 else ("stereo", "disparity", DISPARITY)
    )
    [sample] = samples(tmp_path, kind, "train")
    np.testing.assert_array_equal(sample[field], np.atleast_3d(expected))
    np.testing.assert_array_equal([sample["first"], 255 - sample["second"]], [IMAGE, IMAGE])

    (tmp_path / first).unlink()
    with pytest.raises(InputError, match="but not their images"):
        samples(tmp_path, kind)


def test_middlebury_2006_at_a_third_of_its_size(tmp_path):
    for name in (
        "Illum1/Exp0/view1",
        "Illum1/Exp0/view5",
        "Illum2/Exp1/view1",
        "Illum2/Exp1/view5",
    ):
        save(tmp_path / "Aloe" / f"{name}.png", texture(0, (8, 428)))
    save(tmp_path / "Aloe/disp1.png", np.full((8, 428), 90, np.uint8))
    assert [np.unique(s["disparity"]).tolist() for s in samples(tmp_path, "stereo")] == [[30], [30]]


def test_published_splits(tmp_path):
    chairs = write_chairs(tmp_path / "chairs")
    (chairs / "FlyingChairs_train_val.txt").write_bytes(b"\xef\xbb\xbfsplit\r\n1\r\n\r\n2\r\n1\r\n")
    assert [r.name for r in opened(chairs, "flow", None)[:]] == ["data/00002_flow.flo"]

    for scene in ("alley_1", "temple_2"):
        write_map(tmp_path / f"sintel/training/flow/{scene}/frame_0001.flo", FLOW)
        for name in (
            "clean/{}/frame_0001",
            "clean/{}/frame_0002",
            "final/{}/frame_0001",
            "final/{}/frame_0002",
        ):
            save(tmp_path / f"sintel/training/{name.format(scene)}.png", IMAGE)
    chosen = opened(f"{tmp_path}/sintel@val+final", "flow")
    assert [r.name for r in chosen[:]] == ["training/flow/temple_2/frame_0001.flo#final"]
    with pytest.raises(
        InputError, match="has no split 'test'; it has clean, final, train, validation"
    ):
        opened(tmp_path / "sintel", "flow", "test")

    scene = write_seven_scenes(tmp_path / "chess", [0, 0.1])
    shutil.copytree(scene / "seq-01", scene / "seq-02")
    (scene / "TrainSplit.txt").write_text("sequence2\r\n")
    (scene / "testsplit.txt").write_text("Sequence1\n")
    assert {e.name[:6] for e in opened(scene, "depth", None).entries} == {"seq-01"}


def test_nyu_as_mat_and_as_prepared_folders(tmp_path):
    depths = np.random.default_rng(0).uniform(1, 9, (3, 40, 48)).astype(np.float32)
    with h5py.File(tmp_path / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["images"] = np.stack([texture(n).T for n in range(3)])
        file["depths"], file["rawDepths"] = depths.mT, (depths * (depths > 2)).mT
    with pytest.raises(InputError, match=r"splits\.mat"):
        samples(tmp_path, "depth")
    scipy.io.savemat(tmp_path / "splits.mat", {"trainNdxs": [[1], [3]], "testNdxs": [[2]]})
    save(tmp_path / "sync/rgb_00000.jpg", IMAGE)
    save(tmp_path / "sync/sync_depth_00000.png", np.full((40, 48), 2000, np.uint16))
    [sample] = samples(tmp_path / "nyu_depth_v2_labeled.mat", "depth", "test")
    np.testing.assert_array_equal(sample["first"], texture(1))
    np.testing.assert_array_equal(
        sample["depth"][..., 0], np.where(depths[1] > 2, depths[1], np.nan)
    )

    prepared = tmp_path / "NYUv2"
    save(prepared / "test/rgb/data/0001.png", texture(1))
    save(prepared / "test/depth/data/0001.png", (depths[1] * 6553.6).astype(np.uint16))
    assert np.isfinite(samples(prepared, "depth", "test")[0]["depth"]).all()
    save(prepared / "test/mask_valid/data/0001.png", (depths[1] > 2).astype(np.uint8) * 255)
    np.testing.assert_allclose(
        samples(prepared, "depth", "test")[0]["depth"], sample["depth"], atol=2e-4
    )

    save(prepared / "test/depth/data/0001.png", (depths[1] * 1000).astype(np.uint16))
    with pytest.raises(InputError, match=r"median depth would be.*millimetres"):
        samples(prepared, "depth")
    (prepared / "depth-units.txt").write_text("1000\n")
    np.testing.assert_allclose(samples(prepared, "depth")[0]["depth"], sample["depth"], atol=1e-3)


def test_taskonomy_by_its_lists_or_else_by_building(tmp_path):
    for building in ("a", "b", "c"):
        for kind in ("rgb", "normal"):
            save(tmp_path / f"{kind}/{building}/point_1_view_2_domain_{kind}.png", IMAGE)
    save(
        tmp_path / "mask_valid/a/point_1_view_2_domain_depth_zbuffer.png",
        (DISPARITY > 9).astype(np.uint8) * 255,
    )

    def buildings():
        return [
            opened(tmp_path, "normal", s)[0].name.split("/")[1] for s in ("train", "val", "test")
        ]

    assert buildings() == ["a", "b", "c"]
    np.testing.assert_array_equal(samples(tmp_path, "normal", "train")[0]["valid"], DISPARITY > 9)
    for split, text in (
        ("train", '"building","point","view"\n"c",1,2\n'),
        ("val", "A;1;2\r\n"),
        ("test", "Title\n\nb\t1\t2"),
    ):
        (tmp_path / f"tiny_{split}.csv").write_text(text)
    assert buildings() == ["c", "a", "b"]


def test_classes_as_folders_and_by_a_tfds_name(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    from croco_jax.data.records import shard_path, write_shard, write_tfds_metadata

    write_classes(tmp_path / "photos/train")
    write_classes(tmp_path / "photos/Val", ["dog"], 1)
    [record] = opened(tmp_path / "photos", "classes", None)[:]
    assert record.classes[record.load()["class"]] == "dog"

    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["cat", "dog"])}
    )
    (folder := tmp_path / "tfds/pets/1.0.0").mkdir(parents=True)
    records = [
        features.serialize_example({"image": images.encode_png(IMAGE), "label": n}) for n in (1, 0)
    ]
    write_shard(shard_path(folder, "pets", 0, 1), records)
    write_tfds_metadata(folder, "pets", 1, features, "", [2])
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", tmp_path / "tfds")  # TFDS_DATA_DIR
    loaded = samples("pets", "classes", "train")
    assert [sample["class"] for sample in loaded] == [1, 0]
    np.testing.assert_array_equal(loaded[0]["first"], IMAGE)
    with pytest.raises(InputError, match="no such folder"):
        samples("imagenet2012", "classes")


def test_lists_and_units_are_found_from_any_level(tmp_path):
    chairs = write_chairs(tmp_path / "chairs")
    (chairs / "FlyingChairs_train_val.txt").write_text("1\n2\n1\n")
    for folder in (tmp_path, chairs / "data"):
        assert len(opened(folder, "flow", "train")) == 2

    for split in ("train2017", "nyu_test", "extra"):
        save(tmp_path / f"own/rgb/{split}/a.tif", IMAGE)
        save(tmp_path / f"own/depth/{split}/a.png", np.full((40, 48), 12500, np.uint16))
    (tmp_path / "own/depth-units.txt").write_text("5000")
    write_tum(tmp_path / "tum", [0, 0.1])
    everything = opened(tmp_path, "depth")
    assert [e.splits for e in everything.entries[2:]] == [("other",), ("test",), ("train",)]
    assert [record.load()["depth"].max() for record in everything[:]] == [2, 2, 2.5, 2.5, 2.5]
    assert len(opened(f"{tmp_path}@tum", "depth")) == 2


def test_sequences_unpacked_into_folders_of_their_own_are_one_scene(tmp_path):
    wall = write_seven_scenes(tmp_path / "wall", [0, 0.1])
    for name in ("seq-01", "seq-02"):
        shutil.copytree(wall / "seq-01", tmp_path / "7/chess" / name / name)
        shutil.copy(wall / "camera-intrinsics.txt", tmp_path / "7/chess" / name)
    (tmp_path / "7/chess/TrainSplit.txt").write_text("sequence1")
    (tmp_path / "7/chess/TestSplit.txt").write_text("sequence2")
    entries = opened(tmp_path / "7", "depth").entries
    assert [(e.group, *e.splits) for e in entries[::2]] == [("chess", "train"), ("chess", "test")]


def test_unsorted_validation_images_are_refused_and_a_class_may_be_called_test(tmp_path):
    classes = opened(write_classes(tmp_path / "a", ["cat", "test"]), "classes").collection.classes
    assert classes == ["cat", "test"]
    write_classes(tmp_path / "b/train")
    save(tmp_path / "b/val/0.JPEG", IMAGE)
    with pytest.raises(InputError, match="validation images are not in folders"):
        opened(tmp_path / "b", "classes")


@pytest.mark.parametrize("size", [(40, 48), (480, 640)])
def test_rgb_beside_depth_is_not_taken_for_nyu(tmp_path, size):
    save(tmp_path / "street/rgb/0.png", texture(0, size))
    save(tmp_path / "street/depth/0.png", np.full(size, 13_800, np.uint16))
    with pytest.raises(InputError, match=r"unit of its depth maps is unknown.*depth-units\.txt"):
        samples(tmp_path / "street", "depth")
    (tmp_path / "street/depth-units.txt").write_text("1000")
    np.testing.assert_allclose(samples(tmp_path / "street", "depth")[0]["depth"], 13.8)
