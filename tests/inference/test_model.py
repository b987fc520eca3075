"""`croco_jax.load`, `Model` and `croco-jax predict`."""

import jax
import numpy as np
import PIL.Image
import pytest

import croco_jax
from croco_jax.errors import InputError
from croco_jax.inference import model as model_module
from croco_jax.models import blocks, patches
from tests import oracles
from tests.helpers import save

V2 = oracles.FOLDER / "croco_tiny_v2.pth"


@pytest.fixture(scope="module")
def model():
    return croco_jax.load(V2)


@pytest.fixture(scope="module")
def oracle():
    return oracles.Oracle("croco_tiny_v2")


def assert_same(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(
            np.float32(a[name]), b[name], atol=1 if a[name].dtype == "u1" else 2e-5
        )


def test_paths_arrays_and_a_row_of_a_batch_agree(model, photo, tmp_path, monkeypatch):
    first, second = photo[:133, :201], photo[20:, 30:]
    save(tmp_path / "a.png", first)
    save(tmp_path / "b.png", second)
    single = model.predict(first, second)
    assert single["image"].shape == first.shape
    assert single["grid"].tolist() == [5, 7]
    assert_same(single, model.predict(first, second, hidden=single["hidden"]))
    assert_same(single, model.predict(str(tmp_path / "a.png"), PIL.Image.open(tmp_path / "b.png")))
    monkeypatch.setattr(model_module, "PIXELS_AT_ONCE", 2 * 100 * 100)
    batch = model.predict([first[::-1], first[:, ::-1], tmp_path / "a.png"], np.stack([second] * 3))
    assert_same(single, {name: values[2] for name, values in batch.items()})
    # Visible patches keep the input's own pixels.
    kept = (single["masked"] == first).all(axis=-1)
    assert kept.mean() == pytest.approx(1 - single["hidden"].mean(), abs=0.01)
    np.testing.assert_array_equal(single["image"][kept], first[kept])


def test_rows_may_hide_different_numbers_of_patches(model, oracle):
    hidden = oracle["mask"].copy()
    hidden[0, :20] = False
    outputs = model.predict(oracle["image1"], oracle["image2"], hidden=hidden)
    np.testing.assert_allclose(outputs["patches"][1], oracle["prediction"][1], atol=5e-5)
    alone = model.predict(oracle["image1"][0], oracle["image2"][0], hidden=hidden[0])
    assert_same(alone, {name: values[0] for name, values in outputs.items()})


def test_grey_rgba_sixteen_bit_and_rotated_photos(model, photo, tmp_path):
    colour, grey = photo[:48, :80], photo[:48, :80, 0]
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    PIL.Image.fromarray(np.rot90(colour)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(model.features(tmp_path / "turned.png"), model.features(colour))
    deep = grey.astype(np.uint16) * 257
    for array, rgb, name in (
        (grey, np.dstack([grey] * 3), "a.png"),
        (deep, np.dstack([grey] * 3), "a.png"),
        (deep, np.dstack([grey] * 3), "a.pgm"),
        (np.dstack([colour, grey]), colour, "a.png"),
    ):
        save(tmp_path / name, array)
        for source in (array, tmp_path / name):
            np.testing.assert_array_equal(model.features(source), model.features(rgb))


def test_features_of_any_block_at_any_size(model, oracle, photo):
    oracle.check("encoded2", model.features(oracle["image2"]).reshape(2, 36, 48))
    image = np.tile(photo, (2, 3, 1))[:333, :501]
    first, last = model.features(image, layers=[0, 1])
    assert first.shape == last.shape == (21, 32, 48)
    padded = patches.normalize(np.pad(image, ((0, 3), (0, 11), (0, 0)), mode="edge")[None])
    _, captured = model.module.apply(model.variables, padded, padded, capture_intermediates=True)
    inner = captured["intermediates"]
    np.testing.assert_allclose(
        first.reshape(1, 672, 48), inner["encoder"]["block_0"]["__call__"][0], atol=1e-4
    )
    decoded = model.features(image, reference=image).reshape(1, 672, 32)
    np.testing.assert_allclose(decoded, inner["decoder"]["__call__"][0], atol=1e-4)


def test_the_module_and_variables_are_plain_flax(model, oracle):
    first, second = (patches.normalize(oracle[name]) for name in ("image1", "image2"))
    apply = jax.jit(model.module.apply)
    oracle.check(
        "prediction", apply(model.variables, first, second, oracles.visible(oracle["mask"]))
    )


def test_float32_asks_for_full_precision_products(model, monkeypatch):
    seen, attend = [], blocks.attend

    def spy(*arguments):
        seen.append(jax.config.jax_default_matmul_precision)
        return attend(*arguments)

    monkeypatch.setattr(blocks, "attend", spy)
    with jax.default_matmul_precision(None):
        model.features(np.zeros((16, 112), np.uint8))
    assert set(seen) == {"highest"}


IMAGE = np.zeros((32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda m: m.predict(IMAGE), "needs two images"),
        (lambda m: m.predict(IMAGE / 255, IMAGE), "uint8 or uint16, not float64"),
        (lambda m: m.predict(IMAGE.T, IMAGE), r"not \[3, 32, 32\]"),
        (lambda m: m.predict([IMAGE, IMAGE], IMAGE), "equally many"),
        (lambda m: m.predict([IMAGE, IMAGE[:16]], [IMAGE] * 2), "of one size"),
        (lambda m: m.predict("nothing.jpg", IMAGE), "nothing.jpg"),
        (
            lambda m: m.predict(IMAGE, IMAGE, hidden=[True] * 5),
            r"4 \(at 32x32\) or 36 \(at 96x96\)",
        ),
        (lambda m: m.predict(IMAGE, IMAGE, hidden=[0, 1, 2, 3]), "booleans"),
        (lambda m: m.predict(IMAGE, IMAGE, hidden=[True] * 4), "at least one patch"),
        (lambda m: m.predict(IMAGE[:30], IMAGE, hidden=[True] * 4), r"has 36 \(at 96x96\) patches"),
        (lambda m: croco_jax.load(V2, dtype="float16"), "must be auto"),
        (lambda m: m.features(IMAGE, layers=2), "0 to 1"),
        (lambda m: m.features(IMAGE, class_token=True), "has none"),
        (lambda m: m.features(np.zeros((4112, 4096), np.uint8)), "shrink it"),
    ],
)
def test_bad_input_is_named(model, call, shown):
    with pytest.raises(InputError, match=shown):
        call(model)


def test_the_command_writes_results_at_the_inputs_size(model, photo, tmp_path, cli):
    first, second, out = tmp_path / "image.png", tmp_path / "b.JPG", tmp_path / "out"
    save(first, photo[:101, :199])
    save(second, photo)
    result = cli(
        "predict", V2, first, second, f"--out={out}", "--seed=3", "--intrinsics=90,90,99,50"
    )
    assert "--intrinsics is not used" in cli.stderr
    assert "fx,fy,cx,cy in" in cli.refuses("predict", V2, first, f"--out={out}", "--intrinsics=90")
    expected = model.predict(first, second, seed=3)
    assert sorted(result["files"]) == sorted(str(p) for p in out.iterdir() if p.name[0] != ".")
    assert result["loss"] == pytest.approx(float(expected["loss"]))
    np.testing.assert_array_equal(PIL.Image.open(out / "image.png"), expected["image"])
    np.testing.assert_array_equal(np.load(out / "patches.npy"), expected["patches"])
    assert PIL.Image.open(out / "picture.png").width > 4 * 199
    assert "would replace it" in cli.refuses("predict", V2, first, second, f"--out={tmp_path}")
    assert "did not write" in cli.refuses("predict", V2, second, second, f"--out={tmp_path}")
