"""Output folders: results replace only what an earlier command wrote, and never a user's file."""

import os

import numpy as np
import PIL.Image
import pytest

from croco_jax.data.readers import video_frames
from croco_jax.data.scene import FrameSelection, ReadOptions
from croco_jax.errors import InputError
from croco_jax.inference import results
from croco_jax.localization import outputs
from croco_jax.utils import files, output_folder
from tests import labelled, rigs, walks
from tests.helpers import save

FILE_LIST = ".croco-jax-files"


def publish(folder, contents, **options):
    with output_folder.held(folder, "marker", ()):
        (folder / "marker").touch()
        output_folder.publish(folder, contents, **options)


def results_in(folder):
    """Returns the content of every file but the marker and the hidden ones."""
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name != "marker")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_publish_replaces_its_own_files_and_keeps_the_others(tmp_path):
    (tmp_path / "copied").write_bytes(b"copy")
    publish(out := tmp_path / "out", {"a": b"1", "b": b"1"})
    publish(out, {"a": b"2", "sub/c": tmp_path / "copied"})
    assert results_in(out) == {"a": b"2", "b": b"1", "sub/c": b"copy"}


@pytest.mark.parametrize("options", [{}, {"replaces": ["a", "old"]}])
def test_publish_writes_nothing_if_one_name_is_a_users_file(tmp_path, options):
    publish(tmp_path, {"a": b"1", "old": b"1"})
    (tmp_path / "b").write_bytes(b"mine")
    for _ in range(2):  # A refusal must not list the name as ours.
        with pytest.raises(InputError, match="holds a 'b' that this command did not write"):
            publish(tmp_path, {"a": b"2", "b": b"2"}, **options)
    assert results_in(tmp_path) == {"a": b"1", "old": b"1", "b": b"mine"}


def test_publish_removes_stale_results_and_no_file_of_the_users(tmp_path):
    publish(tmp_path, {"a": b"1", "stale": b"1", "emptied/x": b"1", "shared/x": b"1"})
    for name in ("notes", "shared/notes"):
        (tmp_path / name).write_bytes(b"mine")
    publish(tmp_path, {"a": b"2"}, replaces=["a", "stale", "emptied/x", "shared/x"])
    assert results_in(tmp_path) == {"a": b"2", "notes": b"mine", "shared/notes": b"mine"}
    assert not (tmp_path / "emptied").exists()

    (tmp_path / "stale").write_bytes(b"mine")  # The name is no longer ours.
    with pytest.raises(InputError, match="holds a 'stale' that this command did not write"):
        publish(tmp_path, {"stale": b"3"}, replaces=["a"])
    assert (tmp_path / "stale").read_bytes() == b"mine"


def test_publish_stays_inside_the_folder_whatever_is_listed(tmp_path):
    (outside := tmp_path / "outside").write_bytes(b"mine")
    publish(tmp_path / "out", {"a": b"1"}, replaces=["../outside", str(outside)])
    assert outside.read_bytes() == b"mine"


def test_localize_keeps_the_results_of_other_verbs(tmp_path):
    results.write(tmp_path, {"depth": np.ones(2)}, [], None)
    for name in ("errors.png", "motions.csv"):
        with output_folder.held(tmp_path, outputs.MANIFEST, ()):
            outputs.publish(tmp_path, {name: b"1"}, {})
    assert results_in(tmp_path).keys() == {"depth.npy", "motions.csv", outputs.MANIFEST}
    results.write(tmp_path, {"depth": np.zeros(2)}, [], None)  # It is still known as ours.


def test_an_interrupted_localize_does_not_report_the_earlier_result(tmp_path):
    outputs.publish(tmp_path, {"a": b"1"}, {"result": "first"})
    with pytest.raises(FileNotFoundError):
        outputs.publish(tmp_path, {"a": b"2", "b": tmp_path / "missing"}, {"result": "second"})
    assert files.read_record(tmp_path / outputs.MANIFEST) == {"format": 1, "files": ["a", "b"]}


def test_an_unreadable_video_does_not_claim_the_folder_of_frames(cli, tmp_path):
    (video := tmp_path / "walk.avi").write_bytes(b"no video")
    command = "localize", video, f"--out={tmp_path / 'out'}"
    cli.refuses(*command)
    files.write_atomically(tmp_path / "out/frames/000000.jpg", b"mine")
    walks.save_video(video, [np.zeros((32, 32, 3), np.uint8)] * 2)
    assert "'000000.jpg' that this command did not write" in cli.refuses(*command)


def test_an_interrupted_publish_can_be_repeated(tmp_path):
    with pytest.raises(FileNotFoundError):
        publish(tmp_path, {"a": b"1", "b": tmp_path / "missing"})
    assert results_in(tmp_path) == {"a": b"1"}
    publish(tmp_path, {"a": b"2", "b": b"2"})
    assert results_in(tmp_path) == {"a": b"2", "b": b"2"}


@pytest.mark.parametrize("has_hidden_files", [True, False])
def test_the_results_of_localize_0_4_0_are_still_ours(tmp_path, has_hidden_files):
    """That release listed its files only in localize.json, and left the hidden list empty."""
    listed = ["colmap/0/images.bin", "colmap/1/images.bin", "motions.csv"]
    files.write_json(tmp_path / "localize.json", {"format": 1, "files": listed})
    for name in listed:
        files.write_atomically(tmp_path / name, b"old")
    (tmp_path / "trajectory.tum").write_bytes(b"mine")
    if has_hidden_files:
        (tmp_path / FILE_LIST).touch()

    new = {"colmap/0/images.bin": b"new", "motions.csv": b"new"}
    with output_folder.held(tmp_path, "localize.json", ["colmap", "motions.csv"]):
        with pytest.raises(InputError, match=r"'trajectory\.tum' that this command did not write"):
            output_folder.publish(tmp_path, {"trajectory.tum": b"new"}, replaces=listed)
        output_folder.publish(tmp_path, new, replaces=listed)
    (tmp_path / "localize.json").unlink()
    assert results_in(tmp_path) == new | {"trajectory.tum": b"mine"}


def test_the_video_frames_of_localize_0_4_0_are_still_ours(tmp_path):
    video = walks.save_video(tmp_path / "walk.avi", [np.zeros((32, 32, 3), np.uint8)] * 2)
    folder = tmp_path / "out" / "frames"
    # The signature as that release made it, for the selection of all frames.
    signature = files.digest(["walk.avi", files.size_and_mtime(video), [[], 1]])
    frames = [[0, 0.0], [1, 0.5], [7, 3.5]]
    files.write_json(folder / "frames.json", {"signature": signature, "frames": frames})
    old = {f"{number:06d}.jpg": b"old" for number, _ in frames}
    for name, content in (old | {"notes.txt": b"mine"}).items():
        (folder / name).write_bytes(content)

    def extract():
        scene = video_frames.read_scene(video, tmp_path, ReadOptions(frames_folder=folder))
        return [(view.index, view.files[0].read_bytes()[:3]) for view in scene.views]

    # They have no checksums, so they are decoded again.
    assert extract() == [(0, b"\xff\xd8\xff"), (1, b"\xff\xd8\xff")]
    assert set(results_in(folder)) == {"000000.jpg", "000001.jpg", "frames.json", "notes.txt"}


def test_video_frames_are_not_extracted_among_a_users_files(tmp_path):
    video = walks.save_video(tmp_path / "walk.avi", [np.zeros((32, 32, 3), np.uint8)])
    files.write_atomically(tmp_path / "frames" / "000000.jpg", b"mine")
    with pytest.raises(InputError, match=r"'000000\.jpg' that this command did not write"):
        video_frames.read_scene(video, tmp_path, ReadOptions(frames_folder=tmp_path / "frames"))
    assert results_in(tmp_path / "frames") == {"000000.jpg": b"mine"}


def test_hints_do_not_replace_a_users_image(cli, tmp_path):
    command = "hints", rigs.write_rig(tmp_path / "rig", count=1), f"--out={tmp_path / 'out'}"
    cli(*command)
    save(users_image := tmp_path / "out/left/left_9.png", labelled.texture(0))
    assert "'left/left_9.png' that this command did not write" in cli.refuses(*command)
    np.testing.assert_array_equal(PIL.Image.open(users_image), labelled.texture(0))


def test_a_prediction_replaces_only_what_an_earlier_one_wrote(tmp_path):
    def write(name, value):
        results.write(tmp_path, {name: np.full(2, value)}, [], None)

    write("depth", 1)
    write("depth", 2)
    (tmp_path / "labels.npy").write_text("mine")
    with pytest.raises(InputError, match=r"'labels\.npy' that this command did not write"):
        write("labels", 3)
    assert np.load(tmp_path / "depth.npy").tolist() == [2, 2]
    assert (tmp_path / "labels.npy").read_text() == "mine"


def test_an_empty_selection_leaves_the_saved_frames_and_claims_no_folder(tmp_path):
    video = walks.save_video(tmp_path / "walk.avi", [np.zeros((32, 32, 3), np.uint8)] * 2)

    def extract(*ranges):
        options = ReadOptions(selection=FrameSelection(ranges), frames_folder=tmp_path / "frames")
        return video_frames.read_scene(video, tmp_path, options).views

    assert extract((5, 9)) == []
    assert not (tmp_path / "frames").exists()
    saved = [(view.files, files.size_and_mtime(view.files[0])) for view in extract()]
    assert extract((5, 9)) == []
    assert [(view.files, files.size_and_mtime(view.files[0])) for view in extract()] == saved != []


@pytest.mark.parametrize("name", ["a\rb.png", "a\nb.png", os.fsdecode(b"caf\xe9.png")])
def test_a_result_with_any_name_is_ours_the_second_time(tmp_path, name):
    for content in (b"first", b"second"):
        with output_folder.held(tmp_path, "marker", ()):
            output_folder.publish(tmp_path, {name: content})
    assert (tmp_path / name).read_bytes() == b"second"
