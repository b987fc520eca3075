"""Times Method II's matching of a pair beside nine calls of the official RoMa.

python benchmarks/roma.py OFFICIAL FIRST SECOND [COARSE FINE]

OFFICIAL is a checkout of RoMa, which needs einops and loguru. Both get the stand-in weights of
the tests, since time does not depend on them. The sides default to the paper's 560 and 864.

Our time is that of a pair in a sequence: it includes encoding the new frame's three crops,
detecting its keypoints, carrying them through all nine warps and verifying the matches.
"""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from croco_jax import config
from croco_jax.formats import images
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import matchers
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.matching.matcher import MatchImage
from croco_jax.matching.two_view import CROPS, PairMatcher
from croco_jax.utils.stage import Stage

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import oracles

MANIFESTS = {"weights": "roma_outdoor", "dinov2": "dinov2_vitl14", "detector": "dedode_detector_l"}


def match_image(key, path):
    image = images.read_image(Path(path))
    return MatchImage.of(
        key, lambda: image, Lens.centred(image.shape[:2], None)._replace(origin="given")
    )


def main():
    checkout, first, second, *sides = sys.argv[1:]
    coarse, fine = map(int, sides or (560, 864))
    sys.path.insert(0, checkout)
    import romatch

    values, states = config.resolve("localize/method_2", []), {}
    values["matcher"] |= {"coarse_size": (coarse,) * 2, "fine_size": (fine,) * 2}
    values["matcher"] |= {"detector_size": (fine * 784 // 864,) * 2}
    with tempfile.TemporaryDirectory() as folder:
        for key, name in MANIFESTS.items():
            states[key] = {k: torch.from_numpy(v) for k, v in oracles.state_dict(name).items()}
            values["matcher"][key] = f"{folder}/{name}.pth"
            torch.save(states[key], values["matcher"][key])
        settings = LocalizeSettings.checked(values, "")
        matcher = matchers.build(settings, Stage(Path(folder, "stage"), "keypoints"))
        pair_matcher = PairMatcher(matcher, settings.effort, settings.verification, 0)
        a, b = match_image("a", first), match_image("b", second)
        for box in CROPS:  # Compiles, and encodes the earlier frame.
            matcher.warper._encoding(a.cropped(box))
        matcher.match(a, a)
        start = time.perf_counter()
        pair_matcher.match_pair(a, b)
        ours = time.perf_counter() - start
        there, _ = matcher.warper(a.cropped(CROPS[2]), b.cropped(CROPS[2]))
    del matcher, pair_matcher

    device = "cuda" if torch.cuda.is_available() else "cpu"
    theirs = romatch.roma_outdoor(
        device, states["weights"], states["dinov2"], coarse, fine, use_custom_corr=False
    )
    crops = [[PIL.Image.fromarray(p.cropped(box).read()) for box in CROPS] for p in (a, b)]
    theirs.match(crops[0][0], crops[1][0])
    start = time.perf_counter()
    for pair in itertools.product(*crops):
        warp = theirs.match(*pair)[0].cpu().numpy()
    official = time.perf_counter() - start
    difference = np.abs(warp[0, :, :fine, 2:] - there.coordinates)
    result = {"ours_seconds": ours, "official_seconds": official, "ratio": official / ours}
    print(json.dumps(result | {"median_warp_difference": float(np.median(difference))}))


if __name__ == "__main__":
    main()
