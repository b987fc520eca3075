"""Small files whose headers claim absurd sizes. As a program, reads each under a memory cap."""

import json
import resource
import struct
import sys
import zlib
from pathlib import Path

import cv2
import h5py
import numpy as np
import psutil

from croco_jax.data.readers import nyu
from croco_jax.data.rooms import meshes
from croco_jax.errors import InputError
from croco_jax.formats import calibration, colmap_files, flow, images, kitti, video
from croco_jax.weights import tensor_files

SPARE_BYTES = 2**29
BLACK = np.zeros((16, 16, 3), np.uint8)


def png(side):
    content = images.encode_png(BLACK)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def jpeg(side):
    return images.encode_jpeg(BLACK).replace(
        b"\x08\0\x10\0\x10", struct.pack(">BHH", 8, side, side)
    )


def npy(path):
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    flow.read_npy(path)


def avi(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (16, 16))
    writer.write(BLACK)
    writer.release()
    content = path.read_bytes().replace(
        struct.pack("<II", 16, 16), struct.pack("<II", *[60000] * 2)
    )
    path.write_bytes(content.replace(b"\x08\0\x10\0\x10", struct.pack(">BHH", 8, 60000, 60000)))
    list(video.read_frames(path, lambda _: True, 9))


def mat(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", (1, 3, 10**5, 10**5), "u1", chunks=(1, 1, 8, 8))
        file.create_dataset("depths", (1, 10**5, 10**5), "f4", chunks=(1, 8, 8))
    nyu._read_mat(path, 0)


def colmap(path):
    for name in ("cameras", "images", "points3D"):
        path.with_stem(name).write_bytes(struct.pack("<Q", 0))
    path.with_stem("cameras").write_bytes(struct.pack("<QIiQQ3d", 1, 1, 0, 16, 16, 9, 8, 8))
    image = struct.pack("<QI7dI", 1, 1, 1, 0, 0, 0, 0, 0, 0, 1) + b"a.jpg\0"
    path.write_bytes(image + struct.pack("<Q", 10**8))
    colmap_files.read_model(path.parent)


def lidar(path):
    three, twelve = "1 0 0 0 1 0 0 0 1", "1 0 0 0 0 1 0 0 0 0 1 0"
    rows = f"S_rect_03: 1e5 1e5\nR_rect_00: {three}\nP_rect_03: {twelve}\nR: {three}\nT: 0 0 0"
    path.write_text(rows)
    path.with_suffix(".bin").write_bytes(np.ones(4, "f4").tobytes())
    kitti.lidar_depth(path.with_suffix(".bin"), path, path, 3)


def glb():
    accessor = {"componentType": 5126, "count": 10**9, "type": "VEC3"}
    scene = {"asset": {"version": "2.0"}, "accessors": [accessor]}
    scene["meshes"] = [{"primitives": [{"attributes": {"POSITION": 0}}]}]
    text = json.dumps(scene).encode().ljust(400)
    return struct.pack("<4sIII4s", b"glTF", 2, 420, 400, b"JSON") + text


def holding(content, read):
    def write_and_read(path):
        path.write_bytes(content)
        read(path)

    return write_and_read


def _safetensors():
    entry = {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4 * 10**12]}
    text = json.dumps({"weight": entry}).encode()
    return struct.pack("<Q", len(text)) + text


def _calibration(path):
    calibration.read_stereo([path], (16, 16))


def _mesh(path):
    meshes.read(path, "z")


PLY = "ply\nformat {} 1.0\nelement vertex 4000000000\nproperty float x\nend_header\n0\n"
OPENCV = b"%YAML:1.0\nP1: !!opencv-matrix\n  rows: 40000\n  cols: 40000\n  dt: d\n  data: [ 0. ]\n"
ALIASES = "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9))
ROS = f"{ALIASES}camera_matrix: {{data: *a9}}\nprojection_matrix: 0\n".encode()
FILES = {
    "huge.png": holding(png(10**6), images.read_image),
    "large.png": holding(png(13000), images.read_image),
    "flow.png": holding(png(10**6), flow.read_flow),
    "huge.jpg": holding(jpeg(65000), images.read_photo),
    "large.jpg": holding(jpeg(13000), images.read_image),
    "flow.flo": holding(b"PIEH" + struct.pack("<ii", 10**9, 10**9), flow.read_flow),
    "disparity.pfm": holding(b"Pf\n999999999 999999999\n-1\n", flow.read_disparity),
    "depth.npy": npy,
    "clip.avi": avi,
    "labeled.mat": mat,
    "images.bin": colmap,
    "calib.txt": lidar,
    "text.ply": holding(PLY.format("ascii").encode(), _mesh),
    "binary.ply": holding(PLY.format("binary_little_endian").encode(), _mesh),
    "scene.glb": holding(glb(), _mesh),
    "stereo.yml": holding(OPENCV, _calibration),
    "left.yaml": holding(ROS, lambda path: calibration._read_ros(path, (16, 16))),
    "header.safetensors": holding(struct.pack("<Q", 2**60) + b"{}", tensor_files.read),
    "tensor.safetensors": holding(_safetensors(), tensor_files.read),
}


def outcome(name, folder):
    """A refusal counts only if no allocation has failed on the way to it."""
    try:
        FILES[name](folder / name)
    except InputError as error:
        cause = repr(error.__cause__).lower()
        return cause if "memory" in cause or "alloc" in cause else "refused"
    except Exception as error:
        return repr(error)
    return "read"


if __name__ == "__main__":
    import pycolmap  # noqa: F401  Libraries take their address space before the cap.

    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    print(json.dumps({name: outcome(name, Path(sys.argv[1])) for name in FILES}))
