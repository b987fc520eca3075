"""The heads for fine-tuning, against PyTorch and timm."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from croco_jax.models import heads
from croco_jax.weights import name_tables


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@torch.no_grad()
def test_the_convnext_head_is_timms_blocks_between_a_pixel_shuffle_and_a_resize(rng):
    from timm.models.convnext import ConvNeXtBlock

    tokens, head = rng.normal(size=(2, 3, 4, 10)).astype(np.float32), heads.ConvNextHead(5, 8, 1, 2)
    params = jax.jit(lambda key: head.init(key, [tokens], (24, 32)))(jax.random.key(0))["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), params)
    state = name_tables.to_torch({"params": {"head": params}}, name_tables.downstream((3, 4)))
    state = {name.removeprefix("head."): torch.tensor(x) for name, x in state.items()}
    block = ConvNeXtBlock(8, ls_init_value=None)
    layers = {"conv_dw": "dwconv", "norm": "norm", "mlp.fc1": "pwconv1", "mlp.fc2": "pwconv2"}
    block.load_state_dict(
        {
            f"{a}.{k}": state[f"blocks.0.{b}.{k}"]
            for a, b in layers.items()
            for k in ("weight", "bias")
        }
    )
    cells = F.linear(torch.tensor(tokens), state["proj_dec.weight"], state["proj_dec.bias"])
    x = F.pixel_shuffle(cells.reshape(2, 3, 4, 4, 8).permute(0, 4, 3, 1, 2).flatten(1, 2), 2)
    x = F.conv2d(block(x), state["final_layer.weight"], state["final_layer.bias"])
    theirs = F.interpolate(x, (24, 32), mode="bilinear").permute(0, 2, 3, 1)
    ours = jax.jit(lambda p: head.apply({"params": p}, [tokens], (24, 32)))(params)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_linear_probe_normalises_by_the_batch_only_in_training(rng):
    tokens, head = rng.normal(3, 2, (6, 2, 2, 4)).astype(np.float32), heads.ProbeHead(4)
    variables = head.init(jax.random.key(0), [tokens], ())
    variables["params"]["probe"]["kernel"] = np.eye(4, dtype=np.float32)
    pooled = torch.tensor(tokens).mean(dim=(1, 2))
    trained, state = head.apply(variables, [tokens], (), mutable=["batch_stats"])
    np.testing.assert_allclose(
        trained, F.batch_norm(pooled, None, None, training=True, eps=1e-6), atol=1e-5
    )
    stats = [torch.tensor(np.array(state["batch_stats"]["norm"][name])) for name in ("mean", "var")]
    np.testing.assert_allclose(stats[0], 0.1 * pooled.mean(0), rtol=1e-5)
    np.testing.assert_allclose(
        head.apply(variables | state, [tokens], ()),
        F.batch_norm(pooled, *stats, eps=1e-6),
        atol=1e-5,
    )
