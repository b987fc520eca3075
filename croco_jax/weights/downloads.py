"""Downloading released weights into the user's cache, from their authors or from Hugging Face."""

import logging
import os
import re
from pathlib import Path

from croco_jax.errors import InputError
from croco_jax.utils import host
from croco_jax.weights import tensor_files

_log = logging.getLogger(__name__)

_FINE_TUNED = ("crocostereo", "crocoflow")
RELEASED = (
    "CroCo",
    "CroCo_V2_ViTBase_SmallDecoder",
    "CroCo_V2_ViTBase_BaseDecoder",
    "CroCo_V2_ViTLarge_BaseDecoder",
    *_FINE_TUNED,
)
_CROCO_URL = "https://download.europe.naverlabs.com/ComputerVision/CroCo"
_LICENCE = "CC BY-NC-SA 4.0, non-commercial use only; see https://github.com/naver/croco#license"

_PARSKATT = "https://github.com/Parskatt"
MATCHERS = {
    "roma_outdoor": f"{_PARSKATT}/storage/releases/download/roma",
    "roma_indoor": f"{_PARSKATT}/storage/releases/download/roma",
    "dedode_detector_L": f"{_PARSKATT}/DeDoDe/releases/download/dedode_pretrained_models",
    "dedode_detector_L_v2": f"{_PARSKATT}/DeDoDe/releases/download/v2",
}


def read_released(name: str) -> tuple[Path, tensor_files.TensorFile]:
    """Returns the cached path and the content of the release `name`, and downloads it if needed.

    `name` is in `RELEASED` or `MATCHERS`. A download that cannot be read is not kept.
    """
    path = host.cache_folder() / "weights" / f"{name}.pth"
    tensor_files.check_usable(path)
    if path.exists():
        return path, tensor_files.read(path)
    import pooch

    address = os.environ.get("CROCO_JAX_WEIGHTS_URL", MATCHERS.get(name, _CROCO_URL)).rstrip("/")
    if name in _FINE_TUNED:
        address += "/StereoFlow_models"
    url = f"{address}/{path.name}"
    _log.warning(f"Downloading {url} to {path.parent}")
    if name in RELEASED:
        _log.warning(f"These weights are NAVER's: {_LICENCE}")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, None, path.name, path.parent, progressbar=True)
        return path, tensor_files.read(path)
    except OSError as error:
        raise InputError(f"{url}: the download failed ({error})") from error
    except InputError:
        path.unlink()
        raise


def hub_repository(name: str) -> str | None:
    """Returns the Hugging Face repository that `name` means, or None if it means none.

    Only `hf:OWNER/NAME` and the names of the supported encoders count, so that a mistyped path
    causes no network request.
    """
    match = re.fullmatch(r"hf:(.+)|(facebook/(?:vit-mae|dinov2)-[\w.-]+|timm/resnet[\w.]+)", name)
    return (match[1] or match[2]) if match else None


def hub_file(repository: str, name: str) -> Path:
    """Returns the cached file `name` of a Hugging Face `repository`, and downloads it if needed."""
    import huggingface_hub

    try:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
        _log.warning(f"Downloading {repository}/{name} from Hugging Face")
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # Its errors share no base with those of its HTTP client.
        raise InputError(f"{repository}: cannot get {name} from Hugging Face ({error})") from error
