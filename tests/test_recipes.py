"""The installed recipes: how they inherit, which settings flags can override, and their docs."""

import re
import runpy
from pathlib import Path

import pytest

from croco_jax import config, tasks
from croco_jax.errors import InputError
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.tasks.architecture import Architecture
from croco_jax.training.settings import TrainSettings

ROOT = Path(__file__).parents[1]
# Two recipes are valid only with a file of the user's.
REQUIRED = {
    "localize/flow_sfm": ["--config.matcher.model=runs/flow"],
    "localize/method_2b": ["--config.pairs.extra=pairs.csv"],
}


def listed_keys(name):
    return config.flatten(config.with_defaults(config.resolve(name, [])))


def validated_settings(name):
    """Returns every setting of a recipe, as the trainer or `localize` validates it."""
    values = config.resolve(name, REQUIRED.get(name, []))
    if name.startswith("localize/"):
        return config.flatten(LocalizeSettings.checked(values, "").model_dump())
    settings = TrainSettings.of(values).model_dump()
    settings["task"] |= tasks.build(values, tasks.Compute()).settings.model_dump()
    if "resnet" in values["model"]:
        del settings["inherit_sizes"]
    else:
        settings["model"] = Architecture.checked(values["model"], "").model_dump()
        if "descriptors" not in values["model"]:
            del settings["model"]["descriptors"]
    if name.startswith(("pretrain/", "demo")):
        del settings["model"]["head"]
    return config.flatten(settings | {"rooms": values.get("rooms", {})})


def another_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return (*value, 7)
    if isinstance(value, str):
        return f"{value}_other"
    return 7 if value is None else value + 1


def loaded_by(name, monkeypatch):
    """Returns the configs that the recipe `name` itself loads."""
    load, names, depth = config.load, [], []

    def recording(parent):
        if not depth:
            names.append(parent)
        depth.append(parent)
        loaded = load(parent)
        depth.pop()
        return loaded

    with monkeypatch.context() as patch:
        patch.setattr(config, "load", recording)
        runpy.run_path(str(ROOT / "configs" / f"{name}.py"))["get_config"]()
    return names


@pytest.mark.parametrize("name", config.names())
def test_every_setting_is_listed_and_can_be_overridden(name):
    settings, listed = validated_settings(name), listed_keys(name)
    assert listed.keys() == settings.keys()
    loaded = config.load(name)
    wanted = {key: another_value(value) for key, value in listed.items()}
    # Last, because the name decides which other settings a task has.
    for key in sorted(wanted, key=lambda key: key == "task.name"):
        config.override(loaded, key, str(wanted[key]))
    found = config.flatten(loaded.to_dict())
    # An unset key of type str reads 7 as text.
    assert {k: found[k] for k, v in wanted.items() if found[k] not in (v, str(v))} == {}


@pytest.mark.parametrize("name", config.names())
def test_a_recipe_is_whole_or_a_variant_of_a_whole_one_of_its_task(name, monkeypatch):
    whole = [] if name.startswith("localize/") else ["_base"]
    parents = loaded_by(name, monkeypatch)
    if parents != whole:
        (parent,) = parents
        assert parent.startswith("pretrain/" if name == "demo" else name.split("/")[0] + "/")
        assert loaded_by(parent, monkeypatch) == whole


def test_pre_training_takes_gradient_clipping_and_stochastic_depth():
    flags = ["--config.optimizer.clip_norm=1.5", "--config.model.drop_path=0.1"]
    settings = TrainSettings.of(config.resolve("pretrain/tiny", flags))
    assert (settings.optimizer.clip_norm, settings.model["drop_path"]) == (1.5, 0.1)
    with pytest.raises(InputError, match=r"unknown key; is it optimizer\.clip_norm\?"):
        config.resolve("pretrain/tiny", ["--config.optimizer.clipnorm=1"])
    with pytest.raises(InputError, match="must be of type float"):
        config.resolve("pretrain/tiny", ["--config.model.drop_path=some"])
    with pytest.raises(InputError, match=r"optimizer\.clip_norm='some'"):
        TrainSettings.of(config.resolve("pretrain/tiny", ["--config.optimizer.clip_norm=some"]))


def test_configs_lists_the_settings_that_a_recipe_leaves_at_their_defaults(cli):
    shown = cli("configs", "--config=pretrain/tiny")["config"]
    assert (shown["optimizer"]["clip_norm"], shown["model"]["drop_path"]) == (None, 0)


def test_a_flag_that_repeats_a_default_changes_nothing_that_a_run_stores():
    flags = ["--config.model.drop_path=0", "--config.model.start_matching=False"]
    assert config.resolve("pretrain/tiny", flags) == config.resolve("pretrain/tiny", [])


def test_a_key_that_a_recipe_unsets_takes_text():
    flags = ["--config.matcher.detector=dedode_detector_L", "--config.sfm.mapper=global"]
    settings = LocalizeSettings.checked(config.resolve("localize/method_1", flags), "")
    assert (settings.matcher.detector, settings.sfm.mapper) == ("dedode_detector_L", "global")


def test_flags_reach_a_section_that_a_file_of_the_user_leaves_out(tmp_path):
    (tmp_path / "own.py").write_text(
        "from croco_jax.config import load\n"
        "def get_config():\n"
        "    config = load('depth/tiny')\n"
        "    config.task = dict(name='depth', image_size=(48, 64), mean=2.0, unit=1.0)\n"
        "    return config\n"
    )
    values = config.resolve(str(tmp_path / "own.py"), ["--config.task.color.hue=0.25"])
    assert tasks.build(values, tasks.Compute()).settings.color.hue == 0.25


def described_keys(task):
    """Returns the keys that config.md's tables describe, in `task` only those of `task`.

    A section describes the `task` keys of the tasks that the text above its table names.
    """
    keys = set()
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    for section in re.split(r"^#+ ", page, flags=re.MULTILINE):
        is_about_task = f"`{task}`" in section.partition("\n|")[0]
        cells = " ".join(re.findall(r"^\|([^|]*)\|", section, flags=re.MULTILINE))
        named = re.findall(r"`([\w.]+)`", cells)
        keys |= {key for key in named if is_about_task or not key.startswith("task.")}
    return keys


@pytest.mark.parametrize("name", config.names())
def test_every_key_is_described_under_its_full_name(name):
    keys = listed_keys(name)
    assert keys.keys() - described_keys(keys.get("task.name")) - {"task.name"} == set()


def test_every_described_key_exists():
    keys = {key for name in config.names() for key in listed_keys(name)}
    described = {key for task in tasks.TASKS for key in described_keys(task)}
    assert described - keys == set()
