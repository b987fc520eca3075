"""Help, the list of configs, and missing extras."""

import re
import shlex
import subprocess
import sys

import jax
import pytest

from croco_jax import config
from croco_jax.cli import main
from croco_jax.training import devices


def test_help_imports_nothing_heavy():
    script = "import sys, croco_jax.cli.main; print({'jax', 'numpy', 'grain'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_tpu_launchers_status_and_logs_import_nothing_heavy():
    script = "import sys, croco_jax.cli.tpu; print({'jax', 'numpy', 'grain'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("verb", main._VERBS)
def test_help_lists_the_verb_and_its_examples_parse(verb, capsys):
    for words, expected in (([], f"    {verb}"), ([verb], f"croco-jax {verb}")):
        with pytest.raises(SystemExit, match="0"):
            main.parse([*words, "--help"])
        shown = capsys.readouterr().out
        assert expected in shown
    examples = [main.parse(shlex.split(line)) for line in re.findall(r"\n +croco-jax (.*)", shown)]
    assert {flags.verb for flags in examples} == {verb}
    assert {getattr(flags, "config", None) for flags in examples} <= {None, *config.names()}


def test_configs_are_listed_and_shown(cli):
    assert {"demo", "localize/sift_sfm"} < set(cli("configs")["configs"])
    shown = cli("configs", "--config=demo", "--config.steps=7")["config"]
    assert (shown["steps"], shown["rooms"]["count"]) == (7, 40)
    assert "needs a --config" in cli.refuses("configs", "--config.steps=7")


@pytest.mark.parametrize(
    "command",
    [
        "train --config=demo --config.init_from=CroCo --workdir=out",
        "localize nowhere --config=localize/roma_sfm --out=out",
        "export nowhere --out=out/model.pth",
    ],
)
def test_the_torch_extra_is_named_before_any_work(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[torch]" in cli.refuses(*command.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("extra", ["cuda", "tpu"])
def test_an_accelerators_extra_is_named(cli, monkeypatch, extra):
    monkeypatch.setitem(sys.modules, devices._EXTRAS[extra][0], None)
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", extra)
    try:
        assert f"[{extra}]" in cli.refuses("benchmark", "--config=pretrain/tiny")
    finally:
        jax.config.update("jax_platforms", before)
