"""Small labelled datasets, and a check that a label aligns two images."""

import functools

import cv2
import numpy as np

from croco_jax.data.labelled import LabelledDataset
from croco_jax.prepare import pack
from tests.helpers import save


def opened(path, kind, split="all", short_side=None):
    find = functools.partial(pack.find_examples, room_size=32)
    return LabelledDataset.open(str(path), [kind], split, "test", short_side, find)


def samples(path, kind, split="all"):
    return [record.load() for record in opened(path, kind, split)[:]]


def flow_of(sample):
    if "flow" in sample:
        return sample["flow"]
    return np.concatenate([-sample["disparity"], 0 * sample["disparity"]], axis=-1)


def warp_errors(sample):
    """Returns the mean colour difference with and without warping by the label, where in view."""
    first, second, flow = sample["first"].astype(np.float32), sample["second"], flow_of(sample)
    y, x = np.indices(flow.shape[:2], np.float32)
    at = np.nan_to_num(flow + np.stack([x, y], axis=-1), nan=-9).astype(np.float32)
    inside = ((at >= 0) & (at <= np.array(flow.shape[1::-1]) - 1)).all(axis=-1)
    warped = cv2.remap(second, at, None, cv2.INTER_LINEAR)
    return np.abs(warped - first)[inside].mean(), np.abs(second - first)[inside].mean()


def texture(seed, size=(40, 48)):
    coarse = np.random.default_rng(seed).integers(256, size=(size[0] // 4, size[1] // 4, 3))
    return cv2.resize(coarse.astype(np.uint8), size[::-1], interpolation=cv2.INTER_CUBIC)


def write_map(path, values):
    """Writes a map with OpenCV, which takes BGR."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".flo":
        assert cv2.writeOpticalFlow(str(path), values)
    else:
        assert cv2.imwrite(str(path), values[..., ::-1] if values.ndim == 3 else values)


def write_chairs(folder, count=3):
    for n in range(1, count + 1):
        size = (40, 48) if n % 2 else (36, 64)
        save(folder / "data" / f"{n:05d}_img1.ppm", texture(n, size))
        save(folder / "data" / f"{n:05d}_img2.ppm", np.roll(texture(n, size), n, axis=1))
        write_map(folder / "data" / f"{n:05d}_flow.flo", np.full((*size, 2), (n, 0), np.float32))
    return folder


def write_classes(folder, names=("cat", "dog", "éléphant"), count=3):
    for number, name in enumerate(names):
        for n in range(count):
            save(folder / name / f"{n}.JPG", texture(10 * number + n))
    return folder
