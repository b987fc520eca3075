"""What a run reports of its speed and its software. No test judges a real time."""

import gzip
import json
import shutil
import subprocess
import types

import jax
import pytest

import croco_jax
from croco_jax.training import accelerators, costs, logs, run
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import files, host
from tests.helpers import SMALL, TIMINGS, make_config, read_metrics


def settings(changes=None):
    return TrainSettings.of(make_config(overrides=SMALL | (changes or {})))


def measure(monkeypatch, step_seconds, batch_seconds, lines=3):
    """Simulates a loader and a device that work side by side, with ten steps to a line."""
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(logs, "time", clock)

    def submit(_, end):
        return types.SimpleNamespace(done=lambda: end <= clock.now, result=lambda: end)

    def loader():
        for number in range(10 * lines):
            clock.now = max(clock.now, 60 + number * batch_seconds)  # It takes 60 s to start.
            yield {}

    meter, end, figures = logs.SpeedMeter(settings(), "bfloat16", False), 0, []
    monkeypatch.setattr(meter._watcher, "submit", submit)
    for step, _ in enumerate(meter.timed(loader()), 1):
        end = max(end, clock.now) + step_seconds
        meter.count_step(end)
        if step % 10 == 0:
            clock.now = end
            figures.append(meter.read())
            meter.restart()
    return figures


@pytest.mark.parametrize(("batch_seconds", "share"), [(0.9, 0), (1.25, 0.2), (4, 0.75)])
def test_only_the_time_that_the_device_is_idle_counts_as_waiting(
    monkeypatch, caplog, batch_seconds, share
):
    monkeypatch.setattr(logs._log, "handlers", [caplog.handler])
    monkeypatch.setattr(logs._log, "propagate", False)
    last = measure(monkeypatch, 1, batch_seconds)[-1]
    assert last["input_wait_share"] == share
    assert last["examples_per_second"] == 8 / max(1, batch_seconds)
    assert "model_flops_utilization" not in last or jax.default_backend() != "cpu"
    assert caplog.text.count("waited for input") == (share > 0.5)


def test_utilisation_is_the_models_arithmetic_over_the_chips_peak(monkeypatch):
    monkeypatch.setattr(accelerators, "chip_of", lambda _: accelerators.CHIPS["h100"])
    monkeypatch.setattr(costs, "flops_per_example", lambda _: 100e12)
    last = measure(monkeypatch, 2, 0)[-1]
    assert last["model_flops_utilization"] == pytest.approx(8 * 100 / 2 / 989 / jax.device_count())


@pytest.mark.parametrize(
    ("changes", "in_bucket", "shown"),
    [
        ({"data.workers": 4}, False, "--config.data.workers=8"),
        ({"data.workers": 4}, True, "--config.data.block_size=32"),
        ({"data.workers": 14, "data.block_size": 32}, True, "more cores"),
    ],
)
def test_the_advice_on_slow_input_fits_the_cause(monkeypatch, changes, in_bucket, shown):
    monkeypatch.setattr(host, "cores", lambda: 16)
    assert shown in logs.input_advice(settings(changes), in_bucket)


def test_a_resumed_run_can_be_profiled_and_keeps_its_history(finished_run, tmp_path, train, cli):
    run = shutil.copytree(finished_run, tmp_path / "run")
    cli(*train(run, {"steps": 12, "profile_steps": "8-10"}))

    lines = read_metrics(run)
    assert [line["step"] for line in lines if TIMINGS - line.keys()] == []
    times = [line["wall_seconds"] for line in lines]
    assert times == sorted(times)
    assert 1e8 < lines[-1]["peak_memory_bytes"] <= host.peak_memory()

    [trace] = (run / "profile").rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    steps = [e["args"]["step_num"] for e in events if "step_num" in e.get("args", {})]
    assert sorted(map(int, steps)) == [8, 9, 10]

    stored = files.read_json(run / "environment.json")
    assert (stored["format"], [start["step"] for start in stored["starts"]]) == (1, [0, 6])
    versions = stored["starts"][-1]["versions"]
    assert (versions["croco_jax"], versions["jax"]) == (croco_jax.__version__, jax.__version__)


@pytest.mark.parametrize(
    ("steps", "shown"), [("5-3", "such as 20-24"), ("0", "from 1 on"), ("7-9", "has 6 steps")]
)
def test_a_range_that_cannot_be_profiled_is_refused(tmp_path, train, cli, steps, shown):
    assert shown in cli.refuses(*train(tmp_path, {"profile_steps": steps}))


def test_the_commit_is_that_of_the_code(tmp_path, monkeypatch):
    def git(*words):
        words = ["git", "-c", "user.name=test", "-c", "user.email=", *words]
        return subprocess.check_output(words, cwd=tmp_path, text=True).strip()

    (source := tmp_path / "croco_jax" / "__init__.py").parent.mkdir()
    source.touch()
    for words in ("init", "add .", "commit -m all", "tag -m first v1"):
        git(*words.split())
    monkeypatch.setattr(croco_jax, "__file__", str(source))
    assert run.git_commit() == git("rev-parse", "HEAD")
    source.write_text("edited = True")
    assert run.git_commit() == git("rev-parse", "HEAD") + "-dirty"
