"""What would silently cost speed, in the programs that `plan` has XLA compile for GPUs.

These need the `cuda` extra and no card. `make test-jax` runs them.
"""

import collections
import json
import os
import re
import subprocess

import jax
import pytest
from flax.traverse_util import flatten_dict

from benchmarks import roofline
from croco_jax import tasks
from croco_jax.training import costs
from croco_jax.training.plan import has_gpu_compiler
from tests.helpers import SMALL, command, flags, make_config

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not has_gpu_compiler(), reason="needs the extra [cuda]"),
]

ENCODER = {"model.encoder.depth": 1}
BOTH = ENCODER | {"model.decoder.depth": 1}


@pytest.fixture
def plan(tmp_path):
    """Returns the result of the command, and the program that it dumped."""

    def run(name, accelerator, changes):
        dump = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=train_step"
        words = command("plan", f"--config={name}", f"--accelerator={accelerator}", *flags(changes))
        done = subprocess.run(
            words, env=os.environ | {"XLA_FLAGS": dump}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        result = json.loads(done.stdout.splitlines()[-1])
        assert result["compiler"].startswith("XLA:GPU")
        last = max(tmp_path.glob("*gpu_after_optimizations.txt"))
        return result, costs.parse_hlo(last.read_text())

    return run


def attentions(program):
    """Counts cuDNN's forward and backward calls."""
    calls = collections.Counter()
    for op, times in costs.executed_instructions(program):
        if target := op.find(r'custom_call_target="__cudnn.(fmha\w+)'):
            calls["Backward" in target] += times
    return calls[False], calls[True]


def shares_of_arithmetic(program):
    flops = collections.Counter()
    for kernel in roofline.kernels(program):
        flops[kernel.kind] += kernel.flops
    return collections.defaultdict(float, {unit: n / flops.total() for unit, n in flops.items()})


def reduced_values(program):
    """Counts the values that the collectives of one step leave on a card."""
    return sum(n * x.size for _, arrays, n in costs.find_collectives(program) for x in arrays)


def parameter_counts(name, changes):
    """Counts the kernels of each stack's blocks, the other kernels' uses, and the rest."""
    task = tasks.build(make_config(name, changes), tasks.Compute())
    params = jax.eval_shape(task.init, jax.random.key(0))["params"]
    counts = collections.Counter()
    for path, array in flatten_dict(params).items():
        part = path[0] if path[1].startswith("block") else "outside"
        uses = 2 if path[1] == "embed" else 1  # Each view is embedded by itself.
        counts[part if path[-1] == "kernel" else "small"] += uses * array.size
    return counts


@pytest.mark.parametrize(
    ("name", "changes", "calls"),
    [
        # Two views in the encoder; self- and cross-attention in the decoder.
        ("pretrain/croco_b16", BOTH, (4, 4)),
        # The views share a batch.
        ("flow/linear_b16", BOTH, (3, 3)),
        ("stereo/croco_stereo", BOTH | {"dtype": "bfloat16"}, (3, 3)),
        ("pose/seven_scenes_b16", BOTH, (3, 3)),
        ("depth/nyu_b16", ENCODER, (1, 1)),
        ("segmentation/ade_b16", ENCODER, (1, 1)),
        ("taskonomy/b16", ENCODER, (1, 1)),
        ("probe/imagenet_b16", ENCODER | {"data.batch_size": 2048}, (1, 0)),  # It is frozen.
        ("depth_hints/r18", {}, (0, 0)),
    ],
)
def test_attention_is_fused_and_products_are_bfloat16(plan, name, changes, calls):
    result, program = plan(name, "h100-1", changes)
    assert (result["dtype"], result["fits"], result["collectives"]) == ("bfloat16", True, {})
    assert attentions(program) == calls
    shares = shares_of_arithmetic(program)
    assert shares["bf16"] + shares["attention"] > 0.98  # The rest is the float32 output layer.
    assert shares["f32"] < 0.001
    if name == "pretrain/croco_b16":
        tokens = 256 * 196 * 512 * 2  # Bytes of the decoder's.
        copies = [
            kernel.source
            for kernel in roofline.kernels(program)
            if ("slice" in kernel.kind or "concatenate" in kernel.kind) and kernel.bytes > tokens
        ]
        assert copies == []  # Neither of q, k and v, nor to merge the views' products.


def test_croco_flow_trains_with_tf32(plan):
    result, program = plan("flow/croco_flow", "h100-1", BOTH)
    assert (result["dtype"], result["peak_flops_per_chip"]) == ("float32", 989e12 / 2)
    assert shares_of_arithmetic(program)["tf32"] > 0.999


def test_a_pointmap_recipe_fits_eight_cards_at_its_real_size(plan):
    # ViT-L takes minutes to compile, so each environment of `make test-jax` takes one recipe.
    name = "mast3r" if jax.__version_info__ >= (0, 12) else "dust3r_512"
    # Only the largest shape is compiled in any case, and the others would be traced for nothing.
    result, program = plan(f"pointmap/{name}", "h100-8", {"task.other_sizes": ()})
    assert (result["dtype"], result["fits"]) == ("bfloat16", True)
    assert result["parameters"] > 560e6
    # Both views and both orders share a batch in the encoder. Each decoder attends twice a block.
    assert attentions(program) == (24 + 2 * 12 * 2,) * 2
    for kernel in roofline.kernels(program):
        assert kernel.kind != "tf32" or not re.search("/(en|de)coder/", kernel.source), kernel
    shares = shares_of_arithmetic(program)
    assert shares["bf16"] + shares["attention"] > 0.6
    assert shares["f32"] < 0.005  # The matching loss. The float32 heads use TF32.
    assert list(result["collectives"]) == ["all-reduce"]
    assert result["parameters"] <= reduced_values(program) < 1.1 * result["parameters"]


@pytest.mark.parametrize(("cards", "remat"), [(8, False), (16, True)])
def test_fsdp_moves_only_kernels_and_gradients(plan, cards, remat):
    changes = BOTH | {"fsdp": 8, "remat": remat, "data.batch_size": 64 * cards}
    result, program = plan("pretrain/pod_l16", f"h100-{cards}", changes)
    assert result["hosts"] == cards // 8
    assert attentions(program) == (8 if remat else 4, 4)
    assert shares_of_arithmetic(program)["bf16"] > 0.9

    moved = collections.Counter()
    for kind, arrays, times in costs.find_collectives(program):
        moved[kind] += times * sum(array.size for array in arrays)
        assert kind != "all-gather" or {array.dtype for array in arrays} == {"bf16"}
    # The amounts are those of the parameters, so no activation is among them.
    assert set(moved) == {"all-gather", "reduce-scatter", "all-reduce"}
    counts = parameter_counts("pretrain/pod_l16", changes)
    blocks = counts["encoder"] + counts["decoder"]
    kernels = blocks + counts["outside"]
    assert moved["all-gather"] <= kernels + (blocks if remat else 0)
    # With several groups, XLA scatters the encoder's gradient for each view, and then adds them.
    scattered = kernels + (counts["encoder"] if cards > 8 else 0)
    assert blocks / 8 < moved["reduce-scatter"] <= scattered / 8
    assert moved["all-reduce"] <= 2 * counts["small"] + (kernels / 8 if cards > 8 else 0)


@pytest.mark.parametrize(
    ("name", "accumulate", "calls"),
    [("croco_b16", 1, 4), ("catblock_b16", 2, 6), ("mae_b16", 1, 2)],
)
def test_data_parallelism_all_reduces_only_gradients(plan, name, accumulate, calls):
    """MAE keeps 49 patches, an odd number, for which attention is padded."""
    changes = BOTH | {"optimizer.accumulate": accumulate}
    result, program = plan(f"pretrain/{name}", "h100-8", changes)
    assert attentions(program) == (calls, calls)
    assert list(result["collectives"]) == ["all-reduce"]
    assert result["parameters"] <= reduced_values(program) < 1.1 * accumulate * result["parameters"]


@pytest.mark.parametrize(
    ("card", "changes", "calls"),
    [("a100", {}, 2), ("h200", {}, 4), ("b200", {}, 4), ("h100", {"deterministic": True}, 0)],
)
def test_attention_follows_the_card_and_the_config(plan, card, changes, calls):
    # An A100 cannot fuse the encoder's heads of 256 channels.
    wide = {"model.encoder.width": 256, "model.encoder.heads": 1}
    _, program = plan("pretrain/tiny", f"{card}-1", SMALL | wide | changes)
    assert attentions(program) == (calls, calls)


def test_fsdp_with_remat_keeps_both_orders_of_a_pair_on_its_card(plan):
    changes = BOTH | {"fsdp": 8, "remat": True, "model.head.kind": "linear", "model.head.last": 32}
    changes |= {"task.image_size": (96, 128), "task.other_sizes": (), "task.matches": 1024}
    result, program = plan("pointmap/mast3r", "h100-8", changes)
    assert attentions(program) == (10, 5)
    moved = collections.Counter()
    for kind, arrays, times in costs.find_collectives(program):
        moved[kind] += times * sum(array.size for array in arrays)
    assert set(moved) == {"all-gather", "reduce-scatter", "all-reduce"}
    assert moved["all-gather"] <= 2 * result["parameters"]
    assert moved["reduce-scatter"] <= 1.01 * result["parameters"] / 8  # "embed" is used twice.
    assert moved["all-reduce"] <= result["parameters"] / 1000
