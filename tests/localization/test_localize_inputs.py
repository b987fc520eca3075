"""The files that `localize` reads, as people save them, and its small decisions."""

import numpy as np
import PIL.Image
import pytest
import scipy.spatial
from scipy.spatial.transform import Rotation

from croco_jax.data.readers import photos
from croco_jax.errors import InputError
from croco_jax.formats import images, timestamps, trajectories
from croco_jax.formats.timestamps import FrameNames
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.localization import view_graph
from croco_jax.localization.motions import Motion, scale_motions
from croco_jax.matching import matcher, retrieval, sift, two_view
from croco_jax.matching.matcher import MatchImage

FRAMES = FrameNames(["a 2.jpg", "a 4.jpg", "a 7.jpg"], [2, 4, 7], [2, 4, 7])


def read_times(tmp_path, text):
    (tmp_path / "times").write_bytes(text.encode())
    return timestamps.read_timestamps(tmp_path / "times", FRAMES)


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.5\n1.75\n",
        "\ufeffTimes of the drive\r\n\r\n0,0\r\n0,5\r\n1,75\r\n\r\n",
        "9\n9\n0\n9\n5e-1\n9\n9\n1.75\n9\n",
        "a 7.jpg,1.75\na 2.jpg,0\nother.jpg,3\na 4.jpg,0.5\n",
        "My drive;;\nTime (s);Speed;File\n0;3;A 2.JPG\n;;\n0,5;3;a 4\n1,75;4;C:\\photos\\a 7.jpg\n",
        ",name,time\n7,a 2.jpg,0\n2,a 4.jpg,0.5\n4,a 7.jpg,1.75\n",
        "#timestamp [ns],filename\n1403636579000000000,a 2.jpg\n1403636579500000000,a 4.jpg\n"
        "1403636580750000000,a 7.jpg",
        "Recorded 2024-01-31 10:00\nframe,exposure_time,timeMs,note\n2,3,0,x\n4,3,500\n7,3,1750",
        "name,date,time\n2,2024-01-31,23:59:59.5\n4,2024-02-01,00:00:00\n7,2024-02-01,0:00:01.25",
        "23:59:59,5\n00:00:00,0\n00:00:01,25",
        "Jan 31, 2024 23:59:59.5\nFeb 1, 2024 00:00:00\nFeb 1, 2024 00:00:01.25",
        "29:59.5\n30:00.0\n30:01.25",
        "0.0 2\n0.5 4\n1.75 7",
        "sep=,\nframe,time_ms\n2,0\n4,500\n7,1750\n",
        '"a 2.jpg"\t"2024-01-31 23:59:59.5"\na 4.jpg\t2024-02-01T00:00:00Z\n'
        "a 7.jpg\t2024:02:01 00:00:01.25",
        "31/01/2024 23:59:59.5\n01/02/2024 00:00:00\n01/02/2024 00:00:01.25",
        "1/31/2024 11:59:59.5 PM\n2/1/2024 12:00:00 AM\n2/1/2024 12:00:01.25 AM",
    ],
)
def test_times(tmp_path, text):
    found = read_times(tmp_path, text)
    np.testing.assert_allclose(found - found[0], [0, 0.5, 1.75], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("00:58\n00:59\n01:00", "hours or minutes"),
        ("1.70E+09\n1.70E+09\n1.70E+09", "all times are the same"),
        ("1700000000000\n1700000000100\n1700000000200", "is not seconds"),
        ("0\n1\n2\n3\n", "has 4 rows for 3 frames"),
        ("0\nsoon\n2\n", "line 2"),
        ("2,0\n4,500\n7,1750\n", "decimal comma"),
        ("a 2.jpg,0\na 4.jpg,1\n", "no column names all the frames"),
        ("a 2.jpg,0\na 4.jpg,1\na 7.jpg,2\na 4.jpg,3\n", "more than once"),
        ("a 2.jpg,0,5.1\na 4.jpg,1,5.2\na 7.jpg,2,5.3\n", "exactly one column of times"),
        ("01/02/2024 23:59:59\n02/02/2024 00:00:00\n02/02/2024 00:00:01", "day or the month"),
    ],
)
def test_times_that_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_times(tmp_path, text)


TABLE = """Filename,TrajectoryId,Timestamp,Easting,Northing,Height,Roll,Pitch,Yaw
a.jpg,1,2022-03-01 10:00:00.5,300000.25,1400000.5,20,0,0,90
b.jpg,1,2022-03-01 10:00:02,300010.25,1400000.5,20,90,0,90
"""


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeffLabels\r\n" + TABLE.upper().replace("\n", "\r\n\r\n"),
        TABLE.replace(",", ";").replace(".25", ",25") + ";;;;\n",
        TABLE.replace(",", "\t").replace("TrajectoryId", "Trajectory ID"),
    ],
)
def test_the_challenge_s_table(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    first, second = trajectories.read_challenge_table(tmp_path / "t.csv")
    assert second.seconds - first.seconds == 1.5
    expected = [[0, 0, 1, 300010.25], [1, 0, 0, 1400000.5], [0, 1, 0, 20], [0, 0, 0, 1]]
    np.testing.assert_allclose(np.linalg.inv(second.cam_from_world), expected, atol=1e-6)


def test_a_blank_submission_has_no_truth(tmp_path):
    rows = [",".join([*line.split(",")[:3], *"000000"]) for line in TABLE.splitlines()[1:]]
    (tmp_path / "t.csv").write_text("\n".join([TABLE.splitlines()[0], *rows]))
    assert [
        entry.cam_from_world for entry in trajectories.read_challenge_table(tmp_path / "t.csv")
    ] == [None] * 2


def blank(size=(100, 200), **options):
    lens = Lens(Camera(150, 150, size[1] / 2, size[0] / 2), size)
    return MatchImage.of("", lambda: np.zeros((*size, 3), np.uint8), lens, **options)


def test_the_boxes_of_extra_pairs_follow_the_picture_s_turn(tmp_path):
    pictures, path = [blank(quarter_turns=1)] * 3, tmp_path / "pairs.csv"
    path.write_text("a 7.jpg,a 2.jpg,0,0,50,100,100,0,200,25\n2,4\n")
    found = view_graph.read_extra_pairs(path, FRAMES, pictures)
    assert found == {(0, 2): [((0.75, 0.5, 1, 1), (0, 0, 1, 0.25))], (0, 1): []}
    for row, message in [
        ("a 2.jpg,a 9.jpg", "'a 9.jpg' is not one of the frames"),
        ("b.jpg,c.jpg", "'b.jpg' is not one of the frames"),
        ("2,4,0,0,1,1,0,0,1,1", "in 200x100 pixels"),
        ("2,4,0,0,50,50", "has 6 values"),
    ]:
        path.write_text(row)
        with pytest.raises(InputError, match=message):
            view_graph.read_extra_pairs(path, FRAMES, pictures)


def test_frames_sort_naturally_and_depth_maps_are_none(tmp_path):
    for name in ("f10.color.PNG", "f2.color.jpg", "f2.depth.png", ".DS_Store", "notes.txt"):
        (tmp_path / name).touch()
    views = photos.views(tmp_path, tmp_path)
    assert [(view.name, view.index) for view in views] == [
        ("f2.color.jpg", 2),
        ("f10.color.PNG", 10),
    ]


def test_photos_named_by_their_time_are_in_its_order(tmp_path):
    names = ["t1.05.png", "t1.1.png", "t1.15.png", "t10.0.png"]
    for name in (*names, "mask.png"):
        (tmp_path / name).touch()
    found = photos.views(tmp_path, tmp_path, tmp_path / "mask.png")
    assert [view.name for view in found] == names


@pytest.mark.parametrize("kind", ["bits", "jpeg", "painted", "erased", "layer", "palette"])
def test_masks(tmp_path, kind):
    kept, path = np.indices((32, 32))[0] < 24, tmp_path / ("m.jpg" if kind == "jpeg" else "m.png")
    frame = np.random.default_rng(0).integers(5, 255, (32, 32, 3), np.uint8)
    pixels = {
        "bits": kept,
        "jpeg": kept * np.uint8(255),
        "painted": frame * kept[..., None],
        "erased": np.dstack([frame, kept * np.uint8(255)]),
        "layer": np.dstack([0 * frame, ~kept * np.uint8(255)]),
        "palette": kept * np.uint8(1) + 100,
    }
    options = {"transparency": 100} if kind == "palette" else {}
    PIL.Image.fromarray(pixels[kind]).convert("P" if options else None).save(path, **options)
    np.testing.assert_array_equal(images.read_mask(path), kept)


def test_the_focal_length_from_a_sensor_s_resolution_and_the_turn_to_upright(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x112] = 6
    # 18 mm on a sensor of 6,000 pixels in 24 mm, since shrunk to 60 pixels.
    exif.get_ifd(0x8769).update({0x920A: 18.0, 0xA20E: 2500.0, 0xA210: 3, 0xA002: 6000})
    PIL.Image.new("RGB", (60, 40)).save(tmp_path / "a.jpg", exif=exif)
    assert images.read_exif(tmp_path / "a.jpg") == (pytest.approx(45), 1)


@pytest.mark.parametrize("turns", range(4))
def test_a_picture_knows_where_its_pixels_are_stored(turns):
    y, x = np.indices((120, 200))
    image = np.dstack([x, y, x]).astype(np.uint8)
    lens = Lens(Camera(150, 150, 100, 60), (120, 200))
    whole = MatchImage.of("", lambda: image, lens, None, turns, (0.1, 0.2, 0.9, 1), 64)
    turn = Rotation.from_euler("y", 5, degrees=True).as_matrix()
    for picture in (whole, whole.cropped((0.5, 0, 1, 1)), whole.turned(turn)):
        at = np.array([[15, 15], [12, 25]])
        seen = picture.read()[at[:, 1], at[:, 0], :2]
        np.testing.assert_allclose(picture.to_stored(at), seen, atol=0.8)


def test_mutual_matches_with_lowe_s_ratio_are_those_of_a_tree():
    rng = np.random.default_rng(0)
    first = rng.random((700, 8), np.float32)
    second = np.abs(first[rng.permutation(700)[:500]] + rng.normal(0, 0.08, (500, 8)).astype("f4"))
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (first, second))
    distance, best = scipy.spatial.KDTree(second).query(first, 2)
    mutual = scipy.spatial.KDTree(first).query(second)[1][best[:, 0]] == np.arange(700)
    kept = np.flatnonzero(mutual & (distance[:, 0] < 0.8 * distance[:, 1]))
    assert len(kept) > 100
    np.testing.assert_array_equal(sift.nearest(first, second, 0.8), (kept, best[kept, 0]))


def test_of_rival_matches_the_one_found_most_often_stays():
    points = np.float32([[0, 0, 1, 1], [0, 0, 2, 2], [5, 5, 2, 2], [0, 0, 2, 2], [7, 7, 8, 8]])
    assert matcher.one_to_one(points).tolist() == [[0, 0, 2, 2], [7, 7, 8, 8]]


VERIFICATION = two_view.Verification(threshold=1.5, min_inliers=25, min_share=0.15, standstill=True)


@pytest.mark.parametrize("seed", range(8))
def test_any_motion_is_recovered_from_matches_of_which_half_are_wrong(seed):
    rng, picture = np.random.default_rng(seed), blank((600, 800))
    camera, direction = picture.lens.camera, Rotation.random(rng=rng).apply([0, 0, 1])
    true = rigid.pose(Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix(), direction)
    points = rng.uniform([-8, -6, 4], [8, 6, 12], (200, 3))
    right = np.hstack([camera.project(points), camera.project(rigid.transform(true, points))])
    matches = np.vstack([right + rng.normal(0, 0.2, right.shape), rng.uniform(0, 600, (200, 4))])
    link = two_view.estimate(matches.astype("f4"), picture, picture, VERIFICATION, 0)
    distance, degrees = rigid.distance_and_angle(true, link.second_from_first)
    assert distance < 0.02
    assert degrees < 0.2
    chance = two_view.estimate(matches[200:].astype("f4"), picture, picture, VERIFICATION, 0)
    assert not VERIFICATION.accepts(len(chance.points), chance.share)


def test_a_revisit_is_not_crowded_out_by_the_frames_just_before():
    angles = np.radians([0, 20, 40, 60, 80, 100, 90, 80, 70, 60, 50, 49, 48, 47, 46, 45])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=-1)

    def of_the_last(most):
        return [a for a, b in retrieval.loop_closure_candidates(vectors, 2, 0.02, most) if b == 15]

    assert of_the_last(None) == [2, 10, 11, 12]
    assert of_the_last(1) == [2]


@pytest.mark.parametrize(
    ("clock", "expected"),
    [(None, [0.5, 1, 2, 1, 1, 1]), (range(7), [0.26, 0.53, 1.05, 1, 1, 1])],
)
def test_two_stretches_get_the_same_median_step_or_the_same_speed(clock, expected):
    steps = zip([1, 2, 4, 30, 30, 30], "aaabbb", strict=True)
    motions = [
        Motion((n, n + 1), rigid.pose(np.eye(3), np.array([0, 0, length])), "sfm", 99, group, False)
        for n, (length, group) in enumerate(steps)
    ]
    assert [m.length for m in scale_motions(motions, 1, clock)] == pytest.approx(expected, abs=0.04)
