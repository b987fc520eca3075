"""Reading mined pairs, and the overlap that they should have."""

from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.rooms.renderer import square_camera
from croco_jax.geometry import covisibility
from tests import walks


def records(out):
    return PairDataset.open(out, "train")[:]


def ground_truth_overlap(first, second, room=0):
    renderer, camera = walks.room(room)[0], square_camera(160)
    both = (covisibility.Surface(renderer.depth(p, 160), camera, p) for p in (first, second))
    return covisibility.overlap(*both)
