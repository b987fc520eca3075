"""Posed RGB-D captures, in any of their layouts."""

import re
from pathlib import Path
from types import ModuleType

from croco_jax.data.readers import scannet, seven_scenes, tum
from croco_jax.data.scene import ReadOptions, Scene
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.utils import files

LAYOUTS = (seven_scenes, scannet, tum)
NAMES = tuple(layout.NAME for layout in LAYOUTS)


def layout_of(entries: list[Path]) -> ModuleType | None:
    """The reader of a folder with these entries."""
    return next((layout for layout in LAYOUTS if layout.recognizes(entries)), None)


def recognizes(folder: Path, entries: list[Path]) -> bool:
    return layout_of(entries) is not None


def read_scene(folder: Path, root: Path, reading: ReadOptions) -> Scene:
    layout = layout_of(files.list_folder(folder))
    assert layout
    return Scene(layout.NAME, folder, root, layout.read(folder, root)).selected(reading.selection)


def scene_folder(folder: Path) -> Path:
    """Unpacking a sequence's archive may give `chess/seq-02/seq-02`."""
    return next(f for f in (folder, *folder.parents) if not seven_scenes.SEQUENCE.fullmatch(f.name))


def listed_split(sequence: Path) -> str | None:
    """What 7-Scenes' lists in the scene's folder say."""
    lists, number = (
        files.by_lowercase_name(scene_folder(sequence)),
        re.search(r"\d+$", sequence.name),
    )
    found = set()
    for split in (TRAIN, TEST):
        if number and (path := lists.get(f"{split}split.txt")):
            text = " ".join(line for _, line in tables.read_lines(path))
            listed = [int(n) for n in re.findall(r"(?i)seq(?:uence)?[-_ ]?(\d+)", text)]
            if not listed:
                raise InputError(f"{path}: names no sequence, such as 'sequence1'")
            found |= {split if int(number[0]) in listed else "unused"}
    if {TRAIN, TEST} <= found:
        raise InputError(f"{sequence}: is in both TrainSplit.txt and TestSplit.txt")
    return min(found, default=None)  # "unused" only if no list has it.
