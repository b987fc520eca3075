"""What `croco-jax benchmark` computes from its clock. No test judges a real time."""

import gzip
import itertools
import json
import subprocess
import sys
import types

import pytest

from croco_jax.training import benchmark
from croco_jax.utils import host
from tests.helpers import SMALL, flags

WORDS = ["benchmark", "--config=pretrain/tiny", "--steps=3", *flags(SMALL)]


@pytest.mark.parametrize("with_input", [False, True])
def test_rates_follow_from_the_clock(cli, monkeypatch, pairs, tmp_path, with_input):
    clock = types.SimpleNamespace(perf_counter=itertools.count(0, 0.5).__next__)
    monkeypatch.setattr(benchmark, "time", clock)
    monkeypatch.setattr(benchmark, "product_flops_per_second", lambda _: 1e11)
    more = (
        ["--with_input", f"--config.data.path={pairs}"] if with_input else [f"--trace={tmp_path}"]
    )
    result = cli(*WORDS, *more)
    assert result["step_seconds"] == {"median": 0.5, "p10": 0.5, "p90": 0.5}
    assert result["examples_per_second"] == 16

    # Products of a tokens x inputs x outputs each. There are 4 visible patches of 16, 16 wide.
    def block(tokens):
        return tokens * 16 * 16 * (4 + 8) + 2 * tokens * tokens * 16

    cross = 16 * 16 * 16 * 4 + 2 * 16 * 16 * 16
    trained = block(4) + 2 * block(16) + cross + 20 * 16 * 16 + 16 * 16 * 192
    embedding = 20 * 192 * 16  # Pixels need no gradient.
    assert result["tflops"] == pytest.approx(16 * 2 * (3 * trained + 2 * embedding) / 1e12)
    assert result["share_of_ceiling"] == result["tflops"] / result["ceiling_tflops"]
    if not with_input:
        [trace] = tmp_path.rglob("perfetto_trace.json.gz")
        assert b"train_step" in gzip.decompress(trace.read_bytes())


def test_a_batch_that_the_machine_cannot_hold_is_refused(cli, monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: 1000)
    assert "data.batch_size=8: needs" in cli.refuses(*WORDS)
    assert "data.path is not set" in cli.refuses(*WORDS, "--with_input")


@pytest.mark.release
def test_it_runs_without_grain_tfds_or_torch():
    absent = "grain", "tensorflow_datasets", "array_record", "torch", "simplejpeg"
    script = f"import sys; sys.modules |= dict.fromkeys({absent})"
    script += "; from croco_jax.cli.main import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", script, *WORDS], text=True)
    assert json.loads(printed)["batch_size"] == 8
