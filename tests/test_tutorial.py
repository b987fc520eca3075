"""The commands of docs/tutorial.md, with two steps of training."""

import re
import shlex
from pathlib import Path

import numpy as np

from tests import walks

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
SMALL = ["--config.steps=2", "--config.data.batch_size=2"]


def test_the_tutorial(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    poses = [walks.pose(step / 3) for step in range(0, 39, 3)]
    walks.save_video(tmp_path / "walk.mp4", np.repeat(list(map(walks.image, poses)), 3, axis=0))
    results, names = [], {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            _, verb, *words = shlex.split(line.replace("rooms:20", "rooms:2"))
            results.append(cli(verb, *words, *SMALL * (verb == "train")))
    posed, pairs, _, scores, *_, again = results
    assert posed["sfm"] == 12
    assert scores["examples"] == pairs["validation_pairs"] > 0
    assert names["weights"]["enc_blocks.1.attn.qkv.weight"].shape == (192, 64)
    assert again["pairs"] == again["none"] == 3  # An untrained matcher invents no motion.
