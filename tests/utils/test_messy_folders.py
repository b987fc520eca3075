"""Every verb on folders as people have them: hidden files, odd names and damaged images."""

import csv
import itertools
import shutil

import numpy as np
import PIL.Image
import pytest

from croco_jax import tasks
from croco_jax.data import pipeline, stereo_frames
from croco_jax.data.pair_dataset import PairDataset
from croco_jax.errors import InputError
from croco_jax.utils import output_folder
from tests import labelled, rigs, walks
from tests.helpers import make_config, save, write_seven_scenes


def as_from_a_mac(clean, messy):
    """Makes a copy with upper-case extensions, and what Finder and its archives leave."""
    for path in filter(lambda path: path.is_file(), list(clean.rglob("*"))):
        copy = (messy / path.relative_to(clean)).with_suffix(path.suffix.upper())
        litter = copy.with_name(f"._{copy.name}"), copy.with_name(".DS_Store")
        for junk in (*litter, messy / "__MACOSX" / copy.relative_to(messy)):
            junk.parent.mkdir(parents=True, exist_ok=True)
            junk.write_bytes(b"\0\5\26\7")
        copy.with_name("Thumbs.db").write_bytes(b"\0")
        shutil.copy(path, copy)
    return messy


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Writes photos with gaps in their numbers."""
    folder = tmp_path_factory.mktemp("photos")
    for step, number in enumerate([8, 9, 10, 40]):
        save(folder / f"img {number}.jpg", walks.image(walks.pose(step / 2)))
    return folder


def stored_pairs(out):
    return [(r.first, r.second, r.first_index, r.second_index) for r in PairDataset.open(out)[:]]


def stored_motions(out):
    return walks.motions(out)[1].tolist()


def stored_hints(out):
    return [np.asarray(PIL.Image.open(path)).tolist() for path in sorted(out.glob("*/*.png"))]


def stored_flow(out):
    return [[array.tolist() for array in one.values()] for one in labelled.samples(out, "flow")]


@pytest.mark.parametrize(
    ("verb", "write", "stored"),
    [
        ("pairs", None, stored_pairs),
        ("pairs", lambda folder: write_seven_scenes(folder, [0, 0.1, 0.2]), stored_pairs),
        ("localize", None, stored_motions),
        ("hints", lambda folder: rigs.write_rig(folder, count=1), stored_hints),
        ("pack", labelled.write_chairs, stored_flow),
    ],
)
def test_a_messy_folder_gives_the_clean_ones_result(cli, tmp_path, photos, verb, write, stored):
    clean = write(tmp_path / "clean") if write else photos
    messy, out = as_from_a_mac(clean, tmp_path / "Été à Noël (1)"), tmp_path / "résultats 100%"
    options = [walks.INTRINSICS] if verb == "localize" else []
    cli(verb, clean, f"--out={tmp_path / 'out'}", *options)
    users_files = [out / name for name in ("notes.txt", ".lock", "old/notes.txt")]
    for path in users_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with output_folder.held(out, "marker", ()):
        assert "another croco-jax command" in cli.refuses(
            verb, messy, f"--out={out}", *options, code=1
        )
    cli(verb, messy, f"--out={out}", *options)
    assert stored(out) == stored(tmp_path / "out") != []
    assert [path.read_text() for path in users_files] == ["mine"] * 3


@pytest.mark.processes
def test_equal_names_mixed_sizes_and_a_truncated_photo(cli, tmp_path, photos):
    for name in ("a", "b"):
        shutil.copytree(photos, tmp_path / "in" / name)
    cut, larger = tmp_path / "in/a/img 9.jpg", tmp_path / "in/b/img 10.jpg"
    cut.write_bytes(cut.read_bytes()[:2000])
    PIL.Image.open(larger).resize((400, 400)).save(larger)
    assert cli("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}")["scenes"] == 2
    assert str(cut) in cli.stderr
    with (tmp_path / "out" / "pairs.csv").open() as table:
        names = {name for row in list(csv.reader(table))[1:] for name in row[:2]}
    assert names == {f"{f}/img {n}.jpg" for f in "ab" for n in (8, 9, 10, 40)} - {"a/img 9.jpg"}


def test_training_skips_a_truncated_image_but_refuses_a_mostly_damaged_dataset(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("croco_jax.data.labelled._MAX_CACHED_BYTES", 0)
    labelled.write_classes(tmp_path, ("cat", "dog"), count=20)
    task = tasks.build(make_config("probe/tiny", {}), tasks.Compute())
    mixture = pipeline.Mixture([task.open(f"{tmp_path}@all")], None)

    def epoch():
        stream = pipeline.Stream(mixture, [task.training_example], 8, 0, range(5))
        return np.stack([example["first"] for example in stream.examples(np.arange(8))])

    clean, paths = epoch(), sorted(tmp_path.glob("*/*"))
    paths[3].write_bytes(paths[3].read_bytes()[:700])
    assert (epoch() != clean).any(axis=(1, 2, 3)).sum() == 1
    for path in paths[::2]:
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"JPG: cannot be read"):
        epoch()


def test_footage_with_equal_names_timestamps_for_names_and_a_truncated_image(cli, tmp_path):
    def rig(name, stems):
        rigs.write_rig(tmp_path / name, count=len(stems))
        for side, (n, stem) in itertools.product(("left", "right"), enumerate(stems)):
            (tmp_path / name / side / f"{side}_{9 + n}.png").rename(
                tmp_path / name / side / f"{stem}.png"
            )

    for day in ("day1", "day2"):
        rig(f"in/{day}/drive", ["9"])
    (tmp_path / "list.txt").write_text("day1/drive 9 l")
    [frame] = stereo_frames.select(str(tmp_path / "in"), str(tmp_path / "list.txt"), "test")[2]
    assert frame.name == "day1/drive/left/9.png"

    rig("timed", ["1.05", "1.1"])
    (tmp_path / "timed/left/1.05.png").write_bytes(b"")
    [scene] = stereo_frames.open_footage(str(tmp_path / "timed"))
    assert [view.name for view in scene.views] == ["left/1.05.png", "left/1.1.png"]
    assert "1.05.png" in cli.refuses("hints", tmp_path / "timed", f"--out={tmp_path / 'out'}")
    assert (tmp_path / "out/right/1.1.png").exists()
