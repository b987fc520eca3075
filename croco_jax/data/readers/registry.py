"""The readers that plug-ins add. They are asked before ours. `docs/extending.md` has examples."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from croco_jax import plugins
from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import KINDS, Collection, Entry
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError

_READERS: dict[str, Any] = {}


@runtime_checkable
class LabelledReader(Protocol):
    """A reader of labelled examples. It may also have `classes`, the names of its labels' classes.

    Attributes:
        kind: One of `samples.KINDS`, or a new word that a plug-in's task lists in its `kinds`.
    """

    kind: str

    def examples(self, folder: Folder) -> Iterable[Entry]:
        """Lists the examples below `folder`, without reading them. Another layout has none."""


@runtime_checkable
class SceneReader(Protocol):
    """A reader of scenes: frames with whatever is known of their cameras, poses and depth."""

    def recognizes(self, entries: list[Path]) -> bool:
        """Tells whether a folder with these `entries` is a scene in this layout."""

    def views(self, folder: Path) -> Iterable[View]:
        """Lists the frames in `folder` in temporal order. Each is made by `View.of_file`."""


def register_reader(name: str, cls: type) -> None:
    """Makes every verb that takes data read one more layout.

    Args:
        name: The layout's name, for results and messages.
        cls: A class that follows `LabelledReader`, `SceneReader` or both, and takes no arguments.
    """
    if not (inspect.isclass(cls) and isinstance(cls, LabelledReader | SceneReader)):
        raise InputError(
            f"register_reader: {cls!r} is no class with `kind` and `examples`, or with "
            "`recognizes` and `views`"
        )
    if isinstance(cls, LabelledReader) and not re.fullmatch(r"\w+", str(cls.kind)):
        raise InputError(f"register_reader: {cls.__name__}.kind must be one word, such as 'flow'")
    plugins.register(_READERS, "reader", name, cls)


def _readers(protocol: type) -> dict[str, Any]:
    plugins.load_installed()
    return {name: cls for name, cls in _READERS.items() if isinstance(cls, protocol)}


def kinds() -> tuple[str, ...]:
    """Returns our kinds of example, and then those that plug-ins add."""
    return tuple(dict.fromkeys([*KINDS, *(cls.kind for cls in _readers(LabelledReader).values())]))


def names(kind: str) -> list[str]:
    """Returns the names of the plug-ins' layouts that may hold examples of `kind`."""
    labelled = [name for name, cls in _readers(LabelledReader).items() if cls.kind == kind]
    return labelled + list(_readers(SceneReader) if kind == "depth" else ())


def read_examples(folder: Folder, kind: str) -> Iterator[Collection]:
    """Yields the examples of `kind` that each plug-in finds in `folder`."""
    for name, cls in _readers(LabelledReader).items():
        if cls.kind == kind:
            reader = cls()
            entries = list(reader.examples(folder))
            if not all(isinstance(e, Entry) and not isinstance(e.splits, str) for e in entries):
                raise InputError(
                    f"{cls.__name__}.examples: must yield Entry(name, splits, read, source), with "
                    'splits such as ("train",)'
                )
            yield from folder.collect(kind, name, entries, getattr(reader, "classes", ()))


@dataclasses.dataclass(frozen=True)
class SceneAdapter:
    """The two functions of a `sources.SceneLayout`, for the plug-in's reader `cls`."""

    name: str
    cls: type[SceneReader]

    def recognizes(self, path: Path, entries: list[Path]) -> bool:
        """Tells whether `path`, with these `entries`, is a folder in the layout."""
        return bool(entries and self.cls().recognizes(entries))

    def read_scene(self, folder: Path, root: Path, options: ReadOptions) -> Scene:
        """Reads the scene in `folder`, and names its views by their paths below `root`."""
        views = list(self.cls().views(folder))
        if not views or not all(isinstance(view, View) and view.files for view in views):
            raise InputError(
                f"{folder}: {self.cls.__name__}.views must give a View.of_file for each frame"
            )
        if any(view.read_depth and not (view.depth_camera or view.camera) for view in views):
            raise InputError(f"{folder}: {self.cls.__name__}.views gives depth, but no camera")
        within = folder.relative_to(root)
        views = [
            dataclasses.replace(
                view,
                name=(within / view.name).as_posix(),
                sequence=(within / view.sequence).as_posix(),
                depth_camera=view.depth_camera or (view.camera if view.read_depth else None),
            )
            for view in views
        ]
        return Scene(self.name, folder, root, views).selected(options.selection)


def scene_readers() -> list[SceneAdapter]:
    """Returns the plug-ins' readers of scenes."""
    return [SceneAdapter(name, cls) for name, cls in _readers(SceneReader).items()]
