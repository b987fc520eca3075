"""`croco-jax pairs` on meshes."""

import shutil

import numpy as np
import PIL.Image
import pytest
import trimesh

from croco_jax.data.rooms import furnishing, meshes
from croco_jax.data.rooms.renderer import Renderer
from croco_jax.formats import images
from croco_jax.geometry import rigid
from tests import walks
from tests.prepare.helpers import records


def room_as_file(path, up):
    """Saves room 0 with its texture or, in a .ply, with vertex colours on finer faces."""
    room = furnishing.furnish(0).mesh
    vertices = room.triangles.reshape(-1, 3) + np.array([0, 0, 7.0])
    vertices = vertices if up == "z" else vertices[:, [0, 2, 1]] * [1, 1, -1]
    uv = (room.uv.reshape(-1, 2) + 0.5) / room.texture.shape[1::-1] * [1, -1] + [0, 1]
    visual = trimesh.visual.TextureVisuals(uv, image=PIL.Image.fromarray(room.texture))
    mesh = trimesh.Trimesh(
        vertices, np.arange(len(vertices)).reshape(-1, 3), visual=visual, process=False
    )
    if path.suffix == ".ply":
        mesh = mesh.subdivide().subdivide()
        mesh.visual = mesh.visual.to_color()
    path.parent.mkdir(exist_ok=True)
    mesh.export(path)
    return path


@pytest.mark.parametrize(
    ("name", "up", "error"), [("a.glb", "y", 1), ("a.obj", "z", 1), ("a.ply", "z", 45)]
)
def test_a_mesh_looks_as_the_room_that_it_was_saved_from(tmp_path, name, up, error):
    mesh = meshes.read(room_as_file(tmp_path / name, up), None)
    renderer, lowered = Renderer(mesh), rigid.pose(np.eye(3), np.array([0, 0, -7.0]))
    rendered, original = (
        renderer.image(walks.pose(0) @ lowered, 64),
        walks.room()[0].image(walks.pose(0), 64),
    )
    assert np.abs(rendered.astype(int) - original).mean() < error
    floor = meshes.floor(mesh, renderer)
    assert len(floor) > 100
    np.testing.assert_allclose(floor[:, 2], 7, atol=0.05)  # Neither tables nor the roof.


def test_pairs_from_a_folder_of_meshes(cli, tmp_path):
    room_as_file(tmp_path / "in" / "hall.obj", "y")
    shutil.copyfile(
        room_as_file(tmp_path / "in" / "den.glb", "z"), tmp_path / "in" / "den.semantic.glb"
    )
    result = cli(
        "pairs", tmp_path / "in", f"--out={tmp_path / 'out'}", "--max_pairs=3", "--size=48"
    )
    assert (result["pairs"], result["scenes"]) == (6, 2)
    pairs = records(tmp_path / "out")
    assert len(pairs) == 6
    assert min(pair.overlap for pair in pairs) >= 0.5
    assert min(images.read_image(pair.first).std() for pair in pairs) > 10


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda: trimesh.creation.box((4, 4, 3)), "has no colours"),
        (lambda: trimesh.PointCloud(np.eye(3)), "has no faces"),
        (lambda: trimesh.creation.box((4e3, 4e3, 3e3), vertex_colors=[9, 9, 9]), "in metres"),
    ],
)
def test_an_unusable_mesh_is_refused(cli, tmp_path, made, message):
    made().export(tmp_path / "a.ply")
    assert message in cli.refuses("pairs", tmp_path / "a.ply", f"--out={tmp_path / 'out'}")
