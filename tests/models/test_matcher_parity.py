"""RoMa, DeDoDe and DINOv2 against the official code, stage by stage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from croco_jax import config
from croco_jax.errors import InputError
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import matchers
from croco_jax.localization.settings import RomaSettings
from croco_jax.matching import dense, networks
from croco_jax.matching.matcher import MatchImage
from croco_jax.models import correlation, dedode, patches, positions, roma, separable
from croco_jax.models.compute import Compute
from croco_jax.tasks import descriptors
from tests import oracles
from tests.helpers import fetched, to_torch

SIZES = (112, 168), (144, 216)


def saved(folder, manifest):
    """Saves weights as the official files have them, as bare state dicts."""
    state = {k: torch.from_numpy(v) for k, v in oracles.state_dict(manifest).items()}
    torch.save(state, path := folder / f"{manifest}.pth")
    return str(path)


def match_image(key, image, **options):
    return MatchImage.of(key, lambda: image, Lens.centred(image.shape[:2], None), **options)


@pytest.fixture(scope="module")
def oracle():
    return oracles.Oracle("roma")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roma")
    values = config.load("localize/roma_sfm").matcher.to_dict()
    values |= {"weights": saved(folder, "roma_outdoor"), "dinov2": saved(folder, "dinov2_vitl14")}
    model, variables = matchers.load_roma(RomaSettings.checked(values, ""))
    for path in folder.iterdir():
        path.unlink()
    return model, jax.device_put(variables)


@pytest.fixture(scope="module")
def stages(loaded, oracle):
    model, variables = loaded

    def run(model, coarse, fine):
        both = model.encode(coarse, fine)
        tokens = model.encoder.layers(coarse)
        swapped = jax.tree.map(lambda x: x[::-1], both)
        return both, (tokens[0], tokens[-1]), model(both, swapped)

    def wanted(module, method):
        named = module.name in ("vgg", "classifier") or str(module.name).startswith("refiner")
        return named and method == "__call__"

    images = (patches.normalize(oracle[name]) for name in ("coarse_images", "upsample_images"))
    apply = jax.jit(lambda *x: model.apply(*x, method=run, capture_intermediates=wanted))
    (encoding, tokens, result), kept = jax.device_get(apply(variables, *images))
    return encoding, tokens, result, kept["intermediates"]


@pytest.mark.release
def test_roma_s_features(oracle, loaded, stages):
    encoding, (first, last), _, kept = stages
    for stride, x in kept["vgg"]["__call__"][0].items():
        oracle.check(f"vgg/{stride}", x[:, :: 8 // stride, :: 8 // stride, :: x.shape[-1] // 16])
    for scale, x in encoding.coarse.items():
        every = max(8 // scale, 1)
        oracle.check(f"projected/{scale}", x[:, ::every, ::every, :: max(x.shape[-1] // 16, 1)])
    table = positions.resize_table(loaded[1]["params"]["encoder"]["positions"], (8, 12), 0.1)
    of_class = oracle["dinov2/positions"][:1]  # Ours is part of the class token.
    oracle.check("dinov2/positions", np.vstack([of_class, table.reshape(96, -1)[:, ::16]]))
    oracle.check("dinov2/block0", first[..., ::16])
    oracle.check("dinov2/cls", last[:, 0])
    oracle.check("dinov2/patches", last[:, 1:, ::4])


@pytest.mark.release
def test_roma_s_coarse_match(oracle, loaded, stages):
    (model, variables), kept = loaded, stages[3]
    oracle.check("gp", kept["mean"][0][..., ::4])
    logits, certainty = np.split(kept["classifier"]["__call__"][0], [4096], axis=-1)
    oracle.check("classifier/logits", logits[:, ::3, ::4])
    oracle.check("classifier/mode", logits.argmax(axis=-1))
    oracle.check("classifier/top2", np.sort(logits)[..., :-3:-1])
    oracle.check("classifier/certainty", certainty)
    oracle.check("classifier/flow", roma.flow_of_anchors(logits))
    oracle.check("classifier/edge_flow", roma.flow_of_anchors(oracle["edge_logits"]))
    classify = jax.jit(lambda v, x: model.apply(v, x, method=lambda m, x: m.classifier(x)))
    oracle.check("classifier/faint", classify(variables, oracle["faint_tokens"])[..., :4096:16])


@pytest.mark.release
def test_roma_s_refiners(oracle, stages):
    kept = stages[3]
    for scale in (16, 8, 4):
        actual = kept[f"refiner_{scale}"]["correlation"][0]
        oracle.check(f"local_correlation/{scale}", actual[:, ::3, ::3])
    for number, name in enumerate(("coarse", "upsample")):
        for scale, (flow, logits) in kept["refined"][number].items():
            every = {1: 4, 2: 2}.get(scale, 1)
            change = kept[f"refiner_{scale}"]["__call__"][number]
            oracle.check(f"{name}/delta/{scale}", change[:, ::every, ::every])
            every = every if number else 1
            oracle.check(f"{name}/flow/{scale}", flow[:, ::every, ::every])
            oracle.check(f"{name}/certainty/{scale}", logits[:, ::every, ::every])


def side_by_side(places, certainty):
    grid = correlation.cell_centres(places[0].shape[:2])
    return np.hstack([np.dstack([grid, places[0]]), np.dstack([places[1], grid])]), np.hstack(
        certainty
    )


@pytest.mark.release
def test_roma_s_warp_where_it_leaves_the_image(oracle, stages):
    coarse, fine = stages[3]["refined"]
    warp, certainty = side_by_side(*roma.finish(2 * fine[1][0], fine[1][1], coarse[16][1]))
    oracle.check("overshoot/warp", warp[::4, ::4])
    oracle.check("overshoot/certainty", certainty[::4, ::4])


@pytest.mark.long
def test_roma_from_images_to_warps_encodes_each_image_once(oracle, loaded):
    reads = []

    def counted(name):
        image = oracle[name]
        lens = Lens.centred(image.shape[:2], None)
        return MatchImage.of(name, lambda: reads.append(name) or image, lens)

    warper = networks.RomaWarper(*loaded, SIZES, kept=2)
    there, back = warper(counted("image_a"), counted("image_b"))
    warp, certainty = side_by_side(*zip(there, back, strict=True))
    oracle.check("warp", warp)
    oracle.check("certainty", certainty)
    again = warper(counted("image_b"), counted("image_a"))
    np.testing.assert_allclose(again[0].coordinates, back.coordinates, atol=1e-5)
    assert reads == ["image_a", "image_b"]


def test_both_depthwise_convolutions_are_pytorch_s():
    rng = np.random.default_rng(0)
    x, kernel = rng.random((2, 7, 9, 3), np.float32), rng.random((5, 5, 1, 3), np.float32)
    inputs = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(kernel).permute(3, 2, 0, 1)
    expected = torch.conv2d(*inputs, padding=2, groups=3).permute(0, 2, 3, 1)
    for convolve in (separable._by_shifts, separable._by_groups):
        np.testing.assert_allclose(convolve(jnp.asarray(x), kernel), expected, rtol=1e-5)


def test_the_correlation_beyond_the_edges_is_that_of_grid_sample():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 2, 5, 7, 4)).astype(np.float32)
    places = rng.uniform(-3, 3, (2, 5, 7, 2)).astype(np.float32)

    def sampled(dx, dy):
        grid = torch.tensor(places + np.float32([2 * dx / 7, 2 * dy / 5]))
        maps = torch.tensor(second).permute(0, 3, 1, 2)
        return torch.nn.functional.grid_sample(maps, grid, align_corners=False).permute(0, 2, 3, 1)

    window = [
        (first * sampled(x, y).numpy()).sum(-1) / 2 for y in range(-2, 3) for x in range(-2, 3)
    ]
    ours = jax.jit(correlation.local_correlation, static_argnums=3)(first, second, places, 2)
    np.testing.assert_allclose(ours, np.stack(window, axis=-1), atol=1e-5)
    np.testing.assert_allclose(
        jax.jit(correlation.sample)(second, places), sampled(0, 0), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "min_certainty"), [("matches_default", 0), ("matches_certain", 0.1)]
)
def test_one_direction_of_the_keypoint_rule_is_roma_s(name, min_certainty):
    oracle = oracles.Oracle("roma_keypoints")
    warp = dense.Warp(oracle["warp"][..., 2:], oracle["certainty"])
    places, certainty = warp.at(oracle["keypoints_a"])
    actual = dense.mutual_nearest(places, oracle["keypoints_b"], 0.005)
    oracle.check(name, actual[certainty[actual[:, 0]] > min_certainty])


def test_the_sampler_s_density():
    oracle = oracles.Oracle("roma_keypoints")
    oracle.check("density", dense.density(oracle["warp"][::3, ::3].reshape(-1, 4)))


@pytest.mark.release
def test_dedode(tmp_path):
    oracle, path = oracles.Oracle("dedode"), saved(tmp_path, "dedode_detector_l")
    model, variables = matchers.load_dedode(path, "float32")

    @jax.jit
    def run(variables, images):
        logits, kept = model.apply(variables, patches.normalize(images), capture_intermediates=True)
        refined = {s: kept["intermediates"][f"refiner_{s}"]["__call__"][0] for s in (8, 4, 2, 1)}
        return logits, refined, *dedode.keypoints(logits, 255)

    logits, refined, pixels, scores = jax.device_get(run(variables, oracle["image"]))
    for s, x in refined.items():
        oracle.check(f"refiner/{s}", x[:, :: 8 // s, :: 8 // s, :: 8 if s > 1 else 1])
    oracle.check("logits", logits[..., None])
    order = np.argsort(pixels @ [1, 128])
    oracle.check("pixels", np.take_along_axis(pixels, order[..., None], axis=1))
    oracle.check("confidence", np.take_along_axis(scores, order, axis=1))

    detect = networks.DedodeDetector(model, variables, (96, 128), 255)
    match_images = [match_image("", image) for image in oracle["image"]]
    places = np.stack([dense.to_normalized(whole, detect(whole)) for whole in match_images])
    oracle.check("keypoints", np.take_along_axis(places, order[..., None], axis=1))
    masked = detect(match_image("", oracle["image"][0], mask=np.indices((96, 128))[1] < 50))
    assert len(masked) == 255
    assert masked[:, 0].max() < 50


def test_the_weights_of_another_model_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not hold the weights of the DeDoDe detector"):
        matchers.load_dedode(saved(tmp_path, "depth_resnet18_depth"), "float32")
    with pytest.raises(InputError, match="no such file, nor one of roma_outdoor"):
        matchers.load_dedode("dedode.pth", "float32")


@torch.no_grad()
@pytest.mark.long
def test_dinov2_large_with_its_real_weights(photo):
    folder = fetched("facebook/dinov2-large")
    image = photo[None, :112, :168]
    theirs = transformers.Dinov2Model.from_pretrained(folder)(to_torch(image)).last_hidden_state
    encoder, variables = descriptors.read_encoder(str(folder), Compute())
    encode = jax.jit(lambda v, x: encoder.apply(v, patches.normalize(x), method="layers")[-1])
    error = np.abs(encode(variables, image) - theirs.numpy()).max() / theirs.abs().max().item()
    assert error < 5e-5
