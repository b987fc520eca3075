"""The completion loss, against SciPy."""

import numpy as np
import pytest
import scipy.stats

from croco_jax.losses.completion import completion_loss
from croco_jax.models import patches
from tests.helpers import make_task, random_batch


def test_completion_loss_is_the_error_to_scipys_zscores_on_the_masked_patches():
    # Twelve values per patch are few enough that a biased variance would miss the tolerance.
    predicted, truth = np.random.default_rng(0).random((2, 2, 3, 12), dtype=np.float32)
    hidden = np.array([[True, False, True], [False, True, False]])
    squared = (predicted - scipy.stats.zscore(truth, axis=-1, ddof=1)) ** 2
    expected = [squared[0, [0, 2]].mean(), squared[1, 1].mean()]
    np.testing.assert_allclose(completion_loss(predicted, truth, hidden), expected, rtol=1e-4)


@pytest.mark.parametrize("target", ["standardized", "pixels"])
def test_a_perfect_prediction_has_no_completion_loss_and_is_shown_as_the_ground_truth(target):
    task, batch = make_task({"task.target": target}), random_batch()
    truth = np.asarray(patches.patchify(patches.normalize(batch["first"]), 8))
    perfect = scipy.stats.zscore(truth, axis=-1, ddof=1) if target == "standardized" else truth

    class Perfect:
        def apply(self, *_, rngs):
            return perfect

    task.module = Perfect()
    outputs = task.forward({}, batch)
    np.testing.assert_array_equal(outputs["image"], batch["first"])
    np.testing.assert_allclose(outputs["loss"], 0, atol=1e-9)
