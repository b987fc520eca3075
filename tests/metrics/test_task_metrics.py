"""The metrics that tasks report, against SciPy, PyTorch and timm."""

import jax
import numpy as np
import pytest
import scipy.spatial
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from croco_jax import tasks
from tests.helpers import make_config


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def scored(name, raw, batch, changes=None):
    task = tasks.build(make_config(name, changes or {}), tasks.Compute())
    rows = jax.jit(lambda: {"loss": task.losses(raw, batch), **task.scores(raw, batch)})()
    return task.aggregate_metrics(jax.device_get(rows))


def test_segmentation_metrics_are_those_of_a_confusion_matrix(rng):
    logits, labels = (
        rng.normal(size=(3, 8, 9, 6)).astype(np.float32),
        rng.integers(5, size=(3, 8, 9)).astype(np.uint8),
    )
    logits[..., 5] = -9  # Class 5 is only predicted, and class 6 is nowhere.
    ours = scored("segmentation/tiny", logits, {"labels": labels}, {"task.classes": 6})
    truth, predicted = labels[labels > 0], logits.argmax(-1)[labels > 0] + 1
    ious = [1 - scipy.spatial.distance.jaccard(truth == n, predicted == n) for n in range(1, 6)]
    loss = F.cross_entropy(
        torch.tensor(logits).movedim(-1, 1), torch.tensor(labels).long() - 1, ignore_index=-1
    )
    theirs = {
        "miou": np.mean(ious),
        "pixel_accuracy": np.mean(truth == predicted),
        "loss": loss.item(),
    }
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_linear_probe_accuracy_is_timms(rng):
    from timm.utils import accuracy

    logits, classes = rng.normal(size=(50, 9)).astype(np.float32), rng.integers(9, size=50)
    ours = scored("probe/tiny", logits, {"class": classes}, {"task.classes": 9})
    theirs = accuracy(torch.tensor(logits), torch.tensor(classes), topk=(1, 5))
    np.testing.assert_allclose([ours["top1"], ours["top5"]], np.array(theirs) / 100, rtol=1e-5)


def test_pose_errors_are_those_of_the_composed_camera(rng):
    def poses(seed):
        matrices = np.tile(np.eye(4), (7, 1, 1))
        matrices[:, :3] = np.dstack(
            [Rotation.random(7, random_state=seed).as_matrix(), rng.normal(size=(7, 3))]
        )
        return matrices

    retrieved, query, predicted = poses(1), poses(2), poses(3)
    ours = scored(
        "pose/tiny", predicted[:, :3], {"second_from_first": query @ np.linalg.inv(retrieved)}
    )
    placed, true = np.linalg.inv(predicted @ retrieved), np.linalg.inv(query)
    angles = Rotation.from_matrix(placed[:, :3, :3].mT @ true[:, :3, :3]).magnitude()
    assert ours["median_rotation_deg"] == pytest.approx(np.degrees(np.median(angles)), rel=1e-4)
    assert ours["median_translation_m"] == pytest.approx(
        np.median(np.linalg.norm((placed - true)[:, :3, 3], axis=1)), rel=1e-4
    )
