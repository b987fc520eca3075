"""The PyTorch modules in use: training, precision, devices, compilation and ONNX."""

import pytest
import torch

from croco_jax.torch import Downstream, LinearHead, load, load_backbone
from croco_jax.torch.blocks import Block
from tests.torch_modules import exported
from tests.torch_modules.exported import error

HEADS = ["catblock", "flow", "pose", "depth_dinov2", "segmentation", "probe"]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Returns a function that gives a model's file, and inputs for it."""
    folder, made = tmp_path_factory.mktemp("exports"), {}

    def export(name):
        path = folder / f"{name}.safetensors"
        if name not in made:
            made[name] = exported.views(exported.write(path, name)[0])
            if name == "catblock":
                made[name].append(torch.tensor([[9, 0, 4], [1, 2, 3], [7, 8, 5]]))
        return path, made[name]

    return export


@pytest.mark.parametrize("name", ["croco_v2", "mae"])
def test_a_new_head_learns_on_a_frozen_encoder(export, name):
    path, views = export(name)
    torch.manual_seed(0)
    backbone = load_backbone(path, drop_path=0.1)
    assert (backbone.decoder is None) == (name == "mae")
    head = LinearHead((backbone.decoder or backbone.encoder).width, 1, 8)
    model, target = Downstream(backbone.encoder, backbone.decoder, head), torch.ones(3, 1, 24, 32)
    model.train().encoder.requires_grad_(False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append((model(*views) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.1 * losses[0]
    torch.testing.assert_close(model.encoder.state_dict(), load(path).encoder.state_dict())
    # DistributedDataParallel refuses a parameter that gets no gradient.
    assert all((x.grad is not None) == x.requires_grad for x in model.parameters())


def test_drop_path_drops_whole_branches_and_only_in_training(export):
    path, views = export("flow")
    model = load(path, drop_path=0.25)
    assert [block.drop_path for block in model.decoder.blocks] == [0, 0.25]
    torch.testing.assert_close(model(*views), load(path)(*views))

    torch.manual_seed(0)
    block, tokens = Block(8, 2, drop_path=0.25), torch.randn(1, 5, 8).expand(2000, 5, 8)
    for parameter in block.mlp.parameters():
        torch.nn.init.zeros_(parameter)
    whole, updates = block.eval()(tokens) - tokens, block.train()(tokens) - tokens
    kept = updates.flatten(1).any(1)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(updates[kept], whole[kept] / 0.75)


@pytest.mark.parametrize("name", HEADS)
def test_autocast_and_other_types(export, name):
    path, inputs = export(name)
    model = load(path)
    expected = model(*inputs).detach().numpy()
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*inputs)
    output.square().sum().backward()
    assert output.dtype == torch.float32 and 0 < error(output.detach(), expected) < 0.05
    assert all(x.grad.isfinite().all() for x in model.parameters())
    if name != "catblock":  # A head's last layer is not rounded.
        assert not torch.equal(output, output.bfloat16().float())
    for dtype, tolerance in ((torch.float64, 1e-5), (torch.bfloat16, 0.05)):
        output = model.to(dtype)(*(x.to(dtype) if x.ndim == 4 else x for x in inputs))
        assert error(output.detach().float(), expected) < tolerance


@pytest.mark.long
@pytest.mark.parametrize("name", HEADS)
def test_no_tensor_stays_behind_on_another_device(export, name):
    path, inputs = export(name)
    output = load(path, drop_path=0.1).train().to("meta")(*(x.to("meta") for x in inputs))
    assert output.is_meta and output.shape == load(path)(*inputs).shape


@pytest.mark.long
@pytest.mark.parametrize("name", HEADS)
def test_it_compiles_to_one_graph(export, name):
    path, inputs = export(name)
    model = load(path, drop_path=0.1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = []
    for function in (model.train(), compiled):
        torch.manual_seed(0)
        output = function(*inputs)
        gradients = torch.autograd.grad(output.square().sum(), model.parameters())
        results.append([output.detach().numpy(), torch.cat([x.ravel() for x in gradients]).numpy()])
    assert max(map(error, *results)) <= 1e-5


def test_wrong_images_are_refused(export):
    flow, pose = (load(export(name)[0]) for name in ("flow", "pose"))
    for shape in ((1, 3, 24, 30), (1, 24, 32, 3), (3, 24, 32)):
        with pytest.raises(ValueError, match="multiples of the patch size, 8"):
            flow(torch.zeros(shape), torch.zeros(shape))
    with pytest.raises(ValueError, match="the views differ"):
        flow(torch.zeros(1, 3, 8, 8), torch.zeros(2, 3, 8, 8))
    with pytest.raises(ValueError, match="only the size that it was trained on"):
        pose(*torch.zeros(2, 1, 3, 8, 8))


@pytest.mark.long
@pytest.mark.parametrize("name", ["flow_dpt", "pose", "depth_dinov2"])
def test_onnx_runtime_gives_the_same_output_for_other_sizes(export, name, tmp_path):
    import onnxruntime

    path, views = export(name)
    model, onnx = load(path), tmp_path / "model.onnx"
    free = dict.fromkeys([0] if name == "pose" else [0, 2, 3], torch.export.Dim.AUTO)
    torch.onnx.export(model, tuple(views), onnx, dynamo=True, dynamic_shapes=[free] * len(views))
    session = onnxruntime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    views = [view[1:2].tile(1 if name == "pose" else (2, 3)) for view in views]
    feed = {name: view.numpy() for name, view in zip(("first", "second"), views, strict=False)}
    [output] = session.run(None, feed)
    assert error(output, model(*views).detach().numpy()) <= 1e-5
