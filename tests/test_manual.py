"""The commands and programs that the manual shows, at a small size, and what it refers to."""

import functools
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import croco_jax
from croco_jax import config
from croco_jax.cli import tpu
from tests import manual, walks
from tests.helpers import command, copy_folder, random_batch

# Other programs. Installing and the Slurm launcher have tests of their own.
NOT_RUN = ("make", "pip", "source", "tensorboard", "gcloud", "launch/slurm.sh")
SUBSTITUTES = {
    r"rooms:\d+": "rooms:1",
    r"\$SLURM_ARRAY_TASK_ID": "0",
    r"v5litepod-\d+": "v5litepod-4",
    r"\bJAX_\w+=\S+": "",  # One host runs the command for several.
    "700,700,640,360": "50,50,23.5,19.5",
    "1400,1400,960,540": ",".join(map(str, walks.CAMERA)),
    "facebook/vit-mae-base": "runs/b16",
    "localize/method_2a": "localize/sift_sfm",  # Its weights cannot be had here.
}


def words_of(block):
    for line in block.replace("\\\n", " ").splitlines():
        for old, new in SUBSTITUTES.items():
            line = re.sub(old, new, line)
        if (words := shlex.split(line, comments=True)) and words[0] not in NOT_RUN:
            yield words


@pytest.fixture
def follow(cli, tmp_path, gs, monkeypatch, pairs, unseen_pairs, cosine_run):
    """Goes through a page in an empty folder, and gives each command's result."""
    monkeypatch.chdir(tmp_path)
    givens, results = manual.givens(pairs, unseen_pairs, cosine_run), []

    def provide(text):
        for name, make in givens.items():
            named = re.search(
                rf"""(?<!--out)(?<!--workdir)[ ="]{re.escape(name)}/?(\s|"|$)""", text
            )
            if named and not Path(name).exists():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                make(tmp_path / name)

    def run(words):
        words = [word.replace("gs://BUCKET", gs) for word in words]
        provide(" ".join(words))
        if "--workdir=runs/matcher" in words:  # It must really learn, so XLA optimises it.
            arguments = command(*words[1:], "--config.data.path=rooms:20")
            output = subprocess.check_output(arguments, env=os.environ | {"XLA_FLAGS": ""})
            results.append(json.loads(output.splitlines()[-1]))
            return
        if f"--config.data.path={gs}/pairs" in words:
            copy_folder(pairs, f"{gs}/pairs")
        program, verb, *rest = words + manual.shrinking(words)
        if program == "launch/tpu.sh" and verb != "run":
            assert tpu._parse([verb, *rest]).name  # They need a slice.
        elif program == "launch/tpu.sh":
            subprocess.run([manual.ROOT / program, verb, "--dry_run", *rest], check=True)
        elif verb == "plan":  # It sets the number of devices.
            subprocess.run(command(verb, *rest), check=True)
        else:
            assert program == "croco-jax"
            results.append(cli(verb, *rest))

    def follow(page, names):
        for language, block in manual.blocks(page):
            if language == "sh":
                for words in words_of(block):
                    run(words)
            elif language == "python" and "CroCoNet" not in block:  # See test_export.py.
                provide(block)
                exec(block, names)
        return results

    return follow


@pytest.fixture(scope="module")
def cosine_run(tmp_path_factory, pairs):
    return manual.train(tmp_path_factory.mktemp("b16"), "pretrain/croco_b16", pairs)


@pytest.mark.release
def test_the_tutorial(follow, cli):
    poses = [walks.pose(step / 2) for step in range(13)]
    walks.save_video(Path("walk.mp4"), np.repeat(list(map(walks.image, poses)), 3, axis=0))
    posed, pairs, _, scores, *_, again = follow("tutorial.md", names := {})
    assert posed["sfm"] == 12
    assert scores["examples"] == pairs["validation_pairs"] > 0
    size = names["width"], names["height"]
    views = [np.array(PIL.Image.open(f"poses/frames/00000{n}.jpg").resize(size)) for n in (0, 3)]
    expected = croco_jax.load("runs/flow").predict(*views)["flow"]
    np.testing.assert_allclose(names["flow"].permute(1, 2, 0), expected, atol=1e-5)
    assert np.abs(expected).max() > 0.01

    assert again["sfm"] == 12
    rotation, translation = walks.errors(walks.motions(Path("again"))[1], poses)
    assert rotation.mean() < 0.003  # Of steps of 0.08.
    assert translation.mean() < 0.01  # Of steps of 0.08 m.
    assert Path("again/dense.ply").stat().st_size > 10_000

    flags = "--config=localize/flow_sfm", "--config.matcher.model=runs/flow", "--out=by_flow"
    by_flow = cli("localize", "walk.mp4", "--frames=0-18", "--every=6", *flags)
    assert by_flow["pairs"] == by_flow["none"] == 3  # An untrained matcher invents no motion.


def has_commands(page):
    return any(kind == "sh" and any(words_of(block)) for kind, block in manual.blocks(page))


@pytest.mark.release
@pytest.mark.parametrize(  # test_install.py follows extending.md, from an installed package.
    "page",
    [p for p in manual.PAGES if has_commands(p) and p not in ("tutorial.md", "extending.md")],
)
def test_a_page_can_be_followed(follow, page):
    import timm
    import torch

    batch = random_batch(1)
    names = {"first_uint8": batch["first"], "second_uint8": batch["second"], "visible": None}
    names |= {"torch": torch, "timm": timm, "functools": functools}
    names |= {"images": torch.zeros(1, 3, 32, 32)}
    follow(page, names)  # It fails unless every command exits with 0 and every program finishes.


@pytest.mark.parametrize("page", manual.PAGES)
def test_what_a_page_names_exists(page):
    path = manual.PAGES[page]
    text = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        lines = (
            (path.parent / (target or path.name)).read_bytes().decode(errors="replace").splitlines()
        )
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower() for line in lines if line[:1] == "#"
        ]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
    for source in set(re.findall(r"`(\w+/[\w/]+\.py)`", text)) - manual.NOT_OURS:
        assert (manual.ROOT / source).exists() or (manual.ROOT / "croco_jax" / source).exists()
    families = "|".join({name.partition("/")[0] for name in config.names()})
    assert set(re.findall(rf"`((?:{families})/\w+)`", text)) <= set(config.names())
    if page == "official.md":
        keys = {
            key for name in config.names() for key in config.flatten(config.load(name).to_dict())
        }
        assert set(re.findall(r"`((?:task|model|data|optimizer|keep)\.[\w.]+)", text)) <= keys
