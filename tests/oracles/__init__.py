import json
from pathlib import Path

import numpy as np

from tests.oracles.weights import seeded_state_dict

FOLDER = Path(__file__).parent
_TOLERANCES = json.loads((FOLDER / "tolerances.json").read_text())


class Oracle:
    def __init__(self, name):
        self.arrays = dict(np.load(FOLDER / f"{name}.npz"))
        self.tolerances = _TOLERANCES[f"{name}.npz"]

    def __getitem__(self, key):
        return self.arrays[key]

    def check(self, key, ours):
        theirs = self.arrays[key]
        assert np.shape(ours) == theirs.shape, key
        error = np.abs(np.asarray(ours) - theirs).max() / np.abs(theirs).max()
        assert error <= self.tolerances[key], f"{key}: {error:.1e}"


def state_dict(manifest):
    return seeded_state_dict(FOLDER / f"{manifest}.json", 0)


def kwargs(manifest):
    return json.loads((FOLDER / f"{manifest}.json").read_text())["croco_kwargs"]


def visible(hidden):
    return np.nonzero(~hidden.astype(bool))[1].reshape(len(hidden), -1).astype(np.int32)
