"""The metrics of depth and optical flow, against values worked out by hand."""

import numpy as np
import pytest

from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling


def test_depth_metrics_by_hand():
    truth, predicted = np.array([[[2, 4]], [[np.nan, 1]]]), np.array([[[2.4, 2.6]], [[7, 1.9]]])
    logs = np.log([1.2, 0.65, 1.9])
    assert pooling.pooled(metrics.depth(predicted, truth)) == pytest.approx(
        {
            "abs_rel": (0.2 + 0.35 + 0.9) / 3,
            "sq_rel": (0.08 + 0.49 + 0.81) / 3,
            "rmse": ((0.16 + 1.96 + 0.81) / 3) ** 0.5,
            "rmse_log": np.linalg.norm(logs) / 3**0.5,
            "delta1": 1 / 3,
            "delta2": 2 / 3,
            "delta3": 1,
        }
    )


def test_flow_metrics_by_speed_and_kittis_outliers_by_hand():
    truth = np.array([[[[3, 4], [0, 10], [100, 0], [0, 60], [np.nan, np.nan]]]])
    scores = pooling.pooled(
        metrics.displacement(truth + np.array([[0, 1], [4, 0], [0, 4], [0, 6], [9, 9]]), truth, ())
    )
    expected = {"epe": 3.75, "epe_of_zero": 43.75, "outliers": 50}
    expected |= {"epe_speed_0_10": 1, "epe_speed_10_40": 4, "epe_speed_40_up": 5}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
