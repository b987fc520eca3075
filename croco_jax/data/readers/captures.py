"""The reader of posed RGB-D captures, in any of their layouts.

A layout is a module in `LAYOUTS` with:

- `NAME`: the layout's name.
- `recognizes(entries)`: tells whether a folder with these entries has the layout.
- `read(folder, root)`: returns its `View`s in temporal order, with names relative to `root`.
"""

import re
from pathlib import Path
from types import ModuleType

from croco_jax.data.readers import photos, scannet, seven_scenes, tum
from croco_jax.data.scene import ReadOptions, Scene
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.utils import files

LAYOUTS = (seven_scenes, scannet, tum)
NAMES = tuple(layout.NAME for layout in LAYOUTS)


def layout_of(entries: list[Path]) -> ModuleType | None:
    """Returns the layout of a folder with these `entries`, or None if none fits."""
    return next((layout for layout in LAYOUTS if layout.recognizes(entries)), None)


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether a folder with these `entries` is an RGB-D capture."""
    return layout_of(entries) is not None


def is_unposed_seven_scenes(entries: list[Path]) -> bool:
    """Tells whether `entries` include photos that are named as in 7-Scenes, but no pose file."""
    posed = any(entry.name.lower().endswith(".pose.txt") for entry in entries)
    return layout_of(entries) is seven_scenes and not posed and any(map(photos.is_photo, entries))


def read_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the capture in `folder`, with names relative to `root`."""
    layout = layout_of(files.list_folder(folder))
    assert layout
    return Scene(layout.NAME, folder, root, layout.read(folder, root)).selected(options.selection)


def scene_folder(folder: Path) -> Path:
    """Returns the scene's folder, which is `folder` or lies above its `seq-NN` folders.

    Unpacking a sequence's archive may give two of those, as in `chess/seq-02/seq-02`.
    """
    return next(f for f in (folder, *folder.parents) if not seven_scenes.SEQUENCE.fullmatch(f.name))


def listed_split(sequence: Path) -> str | None:
    """Returns the split of the folder `sequence`, by 7-Scenes' lists in its scene's folder.

    That is "unused" if no list has the sequence, and None if there are no lists.
    """
    lists = files.by_lowercase_name(scene_folder(sequence))
    number = re.search(r"\d+$", sequence.name)
    splits = set()
    for split in (TRAIN, TEST):
        if number and (path := lists.get(f"{split}split.txt")):
            text = " ".join(line for _, line in tables.read_lines(path))
            listed = [int(n) for n in re.findall(r"(?i)seq(?:uence)?[-_ ]?(\d+)", text)]
            if not listed:
                raise InputError(f"{path}: names no sequence, such as 'sequence1'")
            splits.add(split if int(number[0]) in listed else "unused")
    if {TRAIN, TEST} <= splits:
        raise InputError(f"{sequence}: is in both TrainSplit.txt and TestSplit.txt")
    return min(splits, default=None)  # "unused" sorts last.
