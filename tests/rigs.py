"""Footage of a textured wall through made-up stereo cameras, with their calibration files."""

import cv2
import numpy as np
import yaml
from scipy.spatial.transform import Rotation

from tests.helpers import save
from tests.labelled import texture

SIZE, DISTANCE = (192, 256), 2.0
MATRICES = np.array(
    [[[250, 0, 131], [0, 251, 93], [0, 0, 1]], [[256, 0, 122], [0, 255, 99], [0, 0, 1.0]]]
)
DISTORTIONS = np.array([[-0.2, 0.05, 0, 0, 0], [-0.17, 0.03, 0.001, 0, 0]])
TURN = Rotation.from_rotvec([0.02, 0.004, 0.015]).as_matrix()


def view(seed, matrix, distortion=None, rotation=np.eye(3), x=0.0):  # noqa: B008
    """Renders the wall from `x` along it, with `rotation` from its axes to the camera's."""
    pixels = np.stack(np.indices(SIZE)[::-1], -1).reshape(-1, 1, 2).astype(float)
    rays = cv2.undistortPoints(pixels, matrix, distortion, R=rotation.T).reshape(*SIZE, 2)
    at = ((rays * DISTANCE + [x, 0]) * 70 + 160).astype(np.float32)
    return cv2.remap(texture(seed, (320, 320)), at, None, cv2.INTER_CUBIC)


def rectification(baseline):
    motion = TURN, TURN @ [[-baseline], [0], [0]]
    lenses = MATRICES[0], DISTORTIONS[0], MATRICES[1], DISTORTIONS[1]
    return motion, cv2.stereoRectify(*lenses, SIZE[::-1], *motion, alpha=0)[:4]


def write_opencv(path, **values):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for key, value in values.items():
        storage.write(key, value)
    storage.release()


def write_rig(folder, form="opencv.yml", baseline=0.063, raw=True, count=3):
    (rotation, translation), (*turns, first, second) = rectification(baseline)
    for n in range(count):
        for side, name in enumerate(("left", "right")):
            lens = (
                (MATRICES[side], DISTORTIONS[side], [np.eye(3), TURN][side])
                if raw
                else (first[:, :3],)
            )
            save(folder / name / f"{name}_{9 + n}.png", view(n, *lens, x=side * baseline))
    if form != "ros":
        lenses = {"M1": MATRICES[0], "D1": DISTORTIONS[0], "M2": MATRICES[1], "D2": DISTORTIONS[1]}
        write_opencv(folder / form, **lenses, R=rotation, T=translation)
        return folder
    for side, name in enumerate(("left", "right")):
        stored = {
            "camera_matrix": MATRICES[side],
            "distortion_coefficients": DISTORTIONS[side],
            "rectification_matrix": turns[side],
            "projection_matrix": (first, second)[side],
        }
        stored = {key: {"data": value.ravel().tolist()} for key, value in stored.items()}
        text = yaml.safe_dump(stored | {"image_width": SIZE[1], "image_height": SIZE[0]})
        (folder / f"{name}.yaml").write_text("\ufeff" + text, encoding="utf-8", newline="\r\n")
    return folder
