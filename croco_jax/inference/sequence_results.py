"""The results of a sequence: `OUT/<result>/<stem>.npy`, and the journal by which they are resumed.

The journal has a line for each task and frame, with a hash of its inputs and the checksums of its
files. A line is appended before its files are written, so after a kill every file of ours is
listed, and a listed file counts only if it has its checksum. A damaged line is skipped.
"""

import contextlib
import io
import json
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax.errors import DamagedFileError
from croco_jax.formats import point_clouds
from croco_jax.formats.images import Image
from croco_jax.inference import results
from croco_jax.tasks import clouds
from croco_jax.utils import files, output_folder

_log = logging.getLogger(__name__)

FORMAT = 1
PREVIEW = "preview.mp4"
_JOURNAL = ".croco-jax-frames"
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")  # As `files.atomic_file` names them.
_MAX_POINTS = 2**16  # Of each view in a frame's point cloud, which then takes 1 MB.


class _Entry(NamedTuple):
    """A line of the journal.

    Attributes:
        task: The task's name, or "" for the preview, which all tasks share.
        stem: The frame's name, or "" for the preview.
        job: A hash of the model, the options and the source.
        key: A hash of all that the files depend on.
        checksums: Of each file, by its relative path.
    """

    task: str
    stem: str
    job: str
    key: str
    checksums: dict[str, str]

    def line(self) -> str:
        # The first line break ends any line that a kill has cut short.
        return "\n" + json.dumps(files.with_checksum({"format": FORMAT} | self._asdict()))


class SequenceResults:
    """The output folder of a sequence, as `held` returns it. Threads may share it.

    Attributes:
        job: A hash of the model, the options and the source.
        damaged: The files that were found damaged or missing.
    """

    def __init__(self, out: Path, task: str, job: str):
        self._out, self._journal, self._task, self.job = out, out / _JOURNAL, task, job
        self._entries: dict[tuple[str, str], _Entry] = {}  # By task and stem.
        self._lock = threading.Lock()
        self.damaged: list[Path] = []
        self._journal.touch()
        with self._journal.open("rb") as lines:
            for line in lines:
                self._read(line)
        self._job_of = {name: e.job for e in self._entries.values() for name in e.checksums}
        for folder in {out, *((out / name).parent for name in self._job_of)}:
            for path in folder.glob(".*.partial"):
                if _PARTIAL.fullmatch(path.name):
                    path.unlink()

    def _read(self, line: bytes) -> None:
        try:
            stored = json.loads(line)
            content = files.checked(self._journal, stored)
        except (ValueError, DamagedFileError):
            return
        if "checksum" in stored:
            files.check_format(self._journal, content, FORMAT)
            entry = _Entry(*(content[field] for field in _Entry._fields))
            self._entries[entry.task, entry.stem] = entry

    def _append(self, entry: _Entry) -> None:
        with self._lock, self._journal.open("a") as journal:
            journal.write(entry.line())
            self._entries[entry.task, entry.stem] = entry
            self._job_of.update(dict.fromkeys(entry.checksums, entry.job))

    def _entry(self, stem: str) -> _Entry | None:
        return self._entries.get((self._task if stem else "", stem))

    def _has(self, name: str, checksum: str) -> bool:
        return (self._out / name).is_file() and files.checksum(self._out / name) == checksum

    def is_current(self, stem: str, key: str) -> bool:
        """Tells whether a frame's files were made from the inputs `key`, and are intact."""
        entry = self._entry(stem)
        if not entry or entry.key != key:
            return False
        if wrong := [name for name, sum_ in entry.checksums.items() if not self._has(name, sum_)]:
            self.damaged += [self._out / name for name in wrong if (self._out / name).exists()]
            return False
        if entry.job != self.job:  # The source has moved.
            self._append(entry._replace(job=self.job))
        return True

    def _delete(self, entry: _Entry, kept: dict[str, str]) -> None:
        """Deletes an entry's files but those in `kept`, and those that the user has changed."""
        for name, checksum in entry.checksums.items():
            if name not in kept and self._has(name, checksum):
                (self._out / name).unlink()

    def save(
        self,
        stem: str,
        key: str,
        outputs: dict[str, np.ndarray],
        views: Sequence[Image],
        derived: bool,
    ) -> None:
        """Writes the results of a frame, unless one would replace a file of the user's.

        Args:
            stem: The frame's name.
            key: A hash of its inputs.
            outputs: Its results, without a batch axis. "points" also become a thinned point cloud.
            views: Its images, which colour the points.
            derived: Whether the points follow from the other results, and so need no `.npy`.
        """
        contents = {
            f"{name}/{stem}.npy": results.encode_npy(array)
            for name, array in outputs.items()
            if not (derived and name == "points")
        }
        if "points" in outputs and outputs["points"].shape == views[0].shape:
            cloud = clouds.cloud_of(outputs, views, _MAX_POINTS)
            contents[f"points/{stem}.ply"] = point_clouds.encode_ply(*cloud)
        checksums = {name: files.checksum_of(content) for name, content in contents.items()}
        for name, checksum in checksums.items():
            # An unlisted file that is equal to ours has only lost its line.
            unlisted = name not in self._job_of and (self._out / name).exists()
            if unlisted and not self._has(name, checksum):
                raise output_folder.not_ours(self._out, name)
        if any(self._job_of.get(name, self.job) != self.job for name in checksums):
            _log.warning(
                f"{self._out}: replacing results of the same names, which came from another "
                "model, source or settings"
            )
        if earlier := self._entry(stem):  # Such as points that no longer match the depth.
            self._delete(earlier, checksums)
        self._append(_Entry(self._task, stem, self.job, key, checksums))
        for name, content in contents.items():
            files.write_atomically(self._out / name, content)

    def load(self, stem: str) -> dict[str, np.ndarray]:
        """Returns the arrays of a frame that has been saved or verified."""
        ending, arrays = f"/{stem}.npy", {}
        for name in self._entries[self._task, stem].checksums:
            if name.endswith(ending):
                content = io.BytesIO((self._out / name).read_bytes())
                with files.NUMPY_LOAD_LOCK:
                    arrays[name.removesuffix(ending)] = np.load(content)
        return arrays

    def folders(self, stem: str) -> list[Path]:
        """Returns the folders of a frame's results."""
        names = (name.partition("/")[0] for name in self._entries[self._task, stem].checksums)
        return [self._out / name for name in dict.fromkeys(names)]

    def size(self, stem: str) -> int:
        """Returns the bytes of a frame's results."""
        checksums = self._entries[self._task, stem].checksums
        return sum(int(checksum.partition(":")[0]) for checksum in checksums.values())

    @contextlib.contextmanager
    def new_preview(self, key: str) -> Iterator[Path]:
        """Yields a temporary file, which becomes the preview of the inputs `key`."""
        with files.atomic_file(self._out / PREVIEW) as partial:
            yield partial
            self._append(_Entry("", "", self.job, key, {PREVIEW: files.checksum(partial)}))
            # This lists the name as ours. The video itself may be too large to hand over.
            output_folder.publish(self._out, {PREVIEW: b""})

    def finish(self, stems: set[str], whole: bool) -> None:
        """Warns of the results that could mislead beside those of `stems`. Compacts the journal.

        They are this task's from another job and, if `stems` are the `whole` source, all its
        others. They are kept, since they may have taken hours, and their source may be gone.
        """
        earlier = [
            entry.stem
            for entry in self._entries.values()
            if entry.task == self._task and entry.stem not in stems
            if whole or entry.job != self.job
            if any((self._out / name).exists() for name in entry.checksums)
        ]
        if earlier:
            _log.warning(
                f"{self._out}: also holds the results of {len(earlier)} frames from another model, "
                f"source or settings, such as '{min(earlier)}'; they are kept"
            )
        gone = {(self._out / name).parent for name in self._job_of}
        for folder in sorted(gone - {self._out}, reverse=True):
            with contextlib.suppress(OSError):  # It holds something.
                folder.rmdir()
        with files.atomic_file(self._journal) as partial, partial.open("w") as journal:
            journal.writelines(entry.line() for _, entry in sorted(self._entries.items()))


@contextlib.contextmanager
def held(out: Path, task: str, job: str) -> Iterator[SequenceResults]:
    """Locks the folder `out` for the results of a `job` of the named `task`, and yields them."""
    with output_folder.held(out, results.MARKER, [PREVIEW]):
        (out / results.MARKER).touch()
        output_folder.require_ours(out, [PREVIEW])
        yield SequenceResults(out, task, job)
