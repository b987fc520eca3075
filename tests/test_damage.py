"""Each kind of stored file is damaged in turn, and the command that owns it is run again.

The command must end with the undamaged result, or name the file and a remedy. Before that, a
command that only reads the folder must give its undamaged result, or say what is damaged.
"""

import json
import random
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import pytest

from croco_jax.cli.main import main
from croco_jax.utils import files
from croco_jax.weights import checkpoints, model_files
from tests import damage, labelled, rigs, walks
from tests.helpers import SMALL, TIMINGS, flags, write_seven_scenes

pytestmark = pytest.mark.long

SEED = 0
REMEDY = re.compile(r"again|rerun|move it|delete|remove", re.IGNORECASE)


def visible_files(out):
    paths = {path.relative_to(out).as_posix(): path for path in out.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if "/." not in f"/{name}"}


def exported(out):
    """Returns what an export holds, since safetensors writes its metadata in any order."""
    (file,) = files.list_folder(out)
    saved = model_files.read_model(file, {})
    return saved._asdict() | {"variables": jax.tree.map(lambda a: a.tobytes(), saved.variables)}


def final_state(out):
    """Returns the last weights and optimiser state of a run, and what describes them."""
    last = checkpoints.latest(out.absolute())
    state = [checkpoints.read_item(last / item) for item in ("variables", "optimizer")]
    pictures = sorted(out.glob("samples/*"))
    return {
        "step": last.name,
        "state": [array.tobytes() for array in jax.tree.leaves(state)],
        "files": [path.read_bytes() for path in (out / "config.json", pictures[-1])],
    }


class Job(NamedTuple):
    """A command that writes into the folder `out`.

    Attributes:
        command: Its arguments.
        stored: Returns its result in that folder.
        reader: The arguments of a command that only reads the folder.
        interrupt: Turns the finished folder into that of an interrupted command.
    """

    command: list
    stored: Callable[[Path], dict] = visible_files
    reader: list | None = None
    interrupt: Callable[[Path], None] | None = None


@pytest.fixture
def jobs(request, tmp_path, monkeypatch):
    """Returns, for the name of each job, a function that writes its input and returns it."""
    monkeypatch.chdir(tmp_path)
    get, source = request.getfixturevalue, tmp_path / "source"

    def video():
        return walks.save_video(
            tmp_path / "walk.avi", [walks.image(walks.pose(n)) for n in range(4)]
        )

    def pairs():
        write_seven_scenes(source, [0.05 * n for n in range(7)])
        reader = ["evaluate", get("finished_run"), "--data=out"]
        return Job(["pairs", source, "--out=out"], reader=reader)

    def trained(config, **settings):
        small = {key: value for key, value in SMALL.items() if key.startswith("model.")}
        once = {"steps": 1, "data.batch_size": 2} | settings
        return [f"--config={config}", "--workdir=reader", *flags(once | small)]

    def pack():
        reader = ["train", *trained("flow/tiny", **{"data.path": "out"})]
        return Job(["pack", labelled.write_chairs(source), "--out=out"], reader=reader)

    def footage():
        main(["hints", str(rigs.write_rig(source, count=2)), "--out=hints"])
        return Job(["pack", source, "--hints=hints", "--out=out"])

    def train(interrupt=None):
        reader = ["evaluate", "out", f"--data={get('unseen_pairs')}"]
        return Job(get("train")("out"), final_state, None if interrupt else reader, interrupt)

    def export(name):
        reader = ["evaluate", f"out/{name}", f"--data={get('unseen_pairs')}"]
        return Job(["export", get("finished_run"), f"--out=out/{name}"], exported, reader)

    def predict():
        images = sorted(write_seven_scenes(source, [0, 0.1]).rglob("*.color.png"))
        return Job(["predict", get("finished_run"), *images, "--out=out"])

    return {
        "pairs": pairs,
        "hints": lambda: Job(["hints", rigs.write_rig(source, count=1), "--out=out"]),
        "pack": pack,
        "pack footage": footage,
        "train": train,
        "train, interrupted": lambda: train(lambda out: shutil.rmtree(checkpoints.latest(out))),
        "export safetensors": lambda: export("model.safetensors"),
        "export pth": lambda: export("model.pth"),
        "predict": predict,
        "predict sequence": lambda: Job(["predict", get("finished_run"), video(), "--out=out"]),
        "localize": lambda: Job(["localize", video(), walks.INTRINSICS, "--out=out"]),
    }


def one_of_each_kind(out, rng):
    """Chooses among the files whose paths differ only in numbers and hashes.

    The files of a run's latest checkpoint are of other kinds than those of its earlier ones.
    """
    kinds, latest = {}, checkpoints.latest(out)
    for path in sorted(out.rglob("*")):
        if path.is_file() and path.stat().st_size:
            name = re.sub(r"[0-9a-f]{8,}|\d+", "#", str(path.relative_to(out)))
            kinds.setdefault((name, latest in path.parents), []).append(path)
    return [rng.choice(paths) for paths in kinds.values()]


class Outcome(NamedTuple):
    code: int
    result: dict | None
    messages: str


def run(capfd, command):
    """Runs a command. An error that it does not turn into a message fails the test."""
    capfd.readouterr()
    shutil.rmtree("reader", ignore_errors=True)
    try:
        main([str(word) for word in command])
    except SystemExit as stop:
        code = stop.code
    else:
        code = 0
    out, messages = capfd.readouterr()
    assert "Traceback" not in messages
    result = None if code else json.loads(out.splitlines()[-1])
    # These say how long this command took, and how much was left for it to do.
    for key in (*TIMINGS, "seconds", "made"):
        (result or {}).pop(key, None)
    return Outcome(code, result, messages)


@pytest.mark.parametrize(
    "name",
    [
        *("pairs", "hints", "pack", "pack footage", "train", "train, interrupted"),
        *("export safetensors", "export pth", "predict", "predict sequence", "localize"),
    ],
)
def test_damage_ends_in_the_undamaged_result_or_a_remedy(jobs, name, capfd):
    job, out, rng = jobs[name](), Path("out"), random.Random(SEED)
    whole = run(capfd, job.command)
    assert whole.code == 0, whole.messages
    stored, read = job.stored(out), job.reader and run(capfd, job.reader)
    assert not read or read.code == 0, read.messages
    if job.interrupt:
        job.interrupt(out)
    shutil.copytree(out, "undamaged")
    paths, faults = one_of_each_kind(out, rng), []
    if job.interrupt:  # The files within checkpoints have had their turn in the finished run.
        paths = [path for path in paths if checkpoints.FOLDER not in path.parts]
    assert paths

    def names_file_and_remedy(outcome, path):
        named = path.name in outcome.messages or f"{path.parent}:" in outcome.messages
        return named and REMEDY.search(outcome.messages)

    for path in paths:
        for kind in damage.KINDS:
            shutil.rmtree(out)
            shutil.copytree("undamaged", out)
            damage.apply(kind, path, rng.random())
            if read:
                outcome = run(capfd, job.reader)
                if outcome.result != read.result and not names_file_and_remedy(outcome, path):
                    faults.append(f"{path}, {kind}: {job.reader[0]} gave {outcome}")
            outcome = run(capfd, job.command)
            if outcome.code:
                if not names_file_and_remedy(outcome, path):
                    faults.append(f"{path}, {kind}: gave {outcome}")
            elif outcome.result != whole.result:
                faults.append(f"{path}, {kind}: gave {outcome}, and not {whole.result}")
            elif wrong := [k for k, value in job.stored(out).items() if value != stored.get(k)]:
                faults.append(f"{path}, {kind}: {wrong} differ; {outcome.messages}")
            else:
                assert job.stored(out).keys() == stored.keys()
    assert not faults, "\n".join(faults)
