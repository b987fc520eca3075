"""Resuming: a step runs again only if its inputs changed or its outputs are incomplete."""

import numpy as np
import pytest

from croco_jax.utils.stage import Stage, run_once
from tests import damage


class Step:
    """Writes one file, and counts how often it has done so."""

    def __init__(self, folder):
        self.record, self.output, self.runs = folder / "record.json", folder / "output", 0

    def __call__(self, signature, interrupt=False):
        def compute():
            self.runs += 1
            self.output.write_text(signature)
            if interrupt:
                raise KeyboardInterrupt
            return {"run": self.runs, "names": (self.output.name,)}

        def outputs(result):
            return [self.record.with_name(name) for name in result["names"]]

        return run_once(self.record, signature, compute, outputs)


@pytest.fixture
def step(tmp_path):
    return Step(tmp_path)


def test_run_once_reuses_a_finished_step(step):
    assert step("a") == {"run": 1, "names": ("output",)}
    assert step("a") == {"run": 1, "names": ["output"]}
    assert step.runs == 1


def test_run_once_reruns_whenever_the_signature_changes(step):
    assert [step(signature)["run"] for signature in "abba"] == [1, 2, 2, 3]


def test_run_once_reruns_if_an_output_is_missing(step):
    step("a")
    step.output.unlink()
    assert step("a")["run"] == 2
    assert step.output.read_text() == "a"


@pytest.mark.parametrize("resumed", ["a", "b"])
def test_run_once_trusts_neither_signature_after_an_interruption(step, resumed):
    step("a")
    with pytest.raises(KeyboardInterrupt):
        step("b", interrupt=True)
    assert step(resumed)["run"] == 3
    assert step.output.read_text() == resumed


def test_a_stage_keeps_results_only_under_its_current_signature(tmp_path):
    def stored(signature, value):
        return Stage(tmp_path / "stage", signature).array("x", lambda: np.array([value])).item()

    assert [stored("a", 1), stored("a", 2), stored("b", 3), stored("a", 4)] == [1, 1, 3, 4]


def test_an_interrupted_subfolder_is_filled_again_from_empty(tmp_path):
    def interrupt(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    stage = Stage(tmp_path / "stage", "a")
    with pytest.raises(KeyboardInterrupt):
        stage.subfolder("frames", interrupt)
    stage.subfolder("frames", lambda folder: (folder / "whole").touch())
    assert [path.name for path in stage.subfolder("frames", interrupt).iterdir()] == ["whole"]


@pytest.mark.parametrize("kind", damage.KINDS)
@pytest.mark.parametrize("file", ["record", "output"])
def test_run_once_reruns_after_damage(step, file, kind):
    step("signature")
    damage.apply(kind, getattr(step, file))
    assert [step("signature")["run"] for _ in range(2)] == [2, 2]
    assert step.output.read_text() == "signature"


def test_run_once_does_not_trust_a_record_without_checksums(step):
    step.output.write_text("trunc")
    step.record.write_text('{"signature": "a", "run": 0, "names": ["output"]}')
    assert step("a")["run"] == 1


@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_stage_makes_again_only_what_is_damaged(tmp_path, kind):
    computed = []

    def values(name):
        computed.append(name)
        return np.arange(100)

    def results():
        stage = Stage(tmp_path / "stage", "a")
        folder = stage.subfolder("z", lambda folder: values("z").tofile(folder / "model"))
        return [
            stage.array("x", lambda: values("x")).tolist(),
            stage.arrays("y", lambda: {"y": values("y")})["y"].tolist(),
            np.fromfile(folder / "model", int).tolist(),
        ]

    results()
    for name in ("x.npy", "y.npz", "z/model", "z.json"):
        computed.clear()
        damage.apply(kind, tmp_path / "stage" / "a" / name)
        assert results() == [list(range(100))] * 3
        assert computed == [name[0]]
