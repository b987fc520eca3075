"""Downloading released weights into the user's cache, from their authors or from Hugging Face."""

import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path

from croco_jax.errors import DamagedFileError, InputError, RunError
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


def _is_refused(error: Exception) -> bool:
    """Tells whether a server has answered that the address is wrong or barred."""
    return getattr(getattr(error, "response", None), "status_code", 0) in (401, 403, 404, 410)


def read_released(name: str) -> tuple[Path, tensor_files.TensorFile]:
    """Returns the cached path and the content of the release `name`, and downloads it if needed.

    `name` is in `RELEASED` or `MATCHERS`. A download that cannot be read is not kept, and a cached
    file that is damaged is downloaded again.
    """
    path = host.cache_folder() / "weights" / f"{name}.pth"
    tensor_files.check_usable(path)
    if path.exists():
        try:
            return path, tensor_files.read(path)
        except DamagedFileError:
            _log.warning(f"{path}: is damaged, and is downloaded again")
    import pooch

    address = os.environ.get("CROCO_JAX_WEIGHTS_URL", MATCHERS.get(name, _CROCO_URL)).rstrip("/")
    if name in _FINE_TUNED:
        address += "/StereoFlow_models"
    url = f"{address}/{path.name}"
    _log.warning(f"Downloading {url} to {path.parent}")
    if name in RELEASED:
        _log.warning(f"These weights are NAVER's: {_LICENCE}")
    pooch.get_logger().setLevel(logging.WARNING)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        try:
            download = Path(pooch.retrieve(url, None, path.name, folder, progressbar=True))
        except OSError as error:
            kind = InputError if _is_refused(error) else RunError
            raise kind(f"{url}: the download failed ({error})") from error
        content = tensor_files.read(download)
        download.replace(path)
    return path, content


def hub_repository(name: str) -> str | None:
    """Returns the Hugging Face repository that `name` means, or None if it means none.

    Only `hf:OWNER/NAME` and the names of the supported encoders count, so that a mistyped path
    causes no network request.
    """
    match = re.fullmatch(r"hf:(.+)|(facebook/(?:vit-mae|dinov2)-[\w.-]+|timm/resnet[\w.]+)", name)
    return (match[1] or match[2]) if match else None


def _fails_hub_checksum(path: Path) -> bool:
    """The Hub's cache links each file to one that is named by its SHA-256, or by its git hash."""
    stated = path.resolve().name
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", stated):
        return False
    start = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if len(stated) == 40 else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start or hashlib.sha256()).hexdigest() != stated


def hub_file(repository: str, name: str) -> Path:
    """Returns the cached file `name` of a Hugging Face `repository`.

    It is downloaded if it is missing or damaged.
    """
    import huggingface_hub.errors

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            if not _fails_hub_checksum(Path(cached)):
                return Path(cached)
            _log.warning(f"{cached}: is damaged, and is downloaded again")
        _log.warning(f"Downloading {repository}/{name} from Hugging Face")
        replace = isinstance(cached, str)
        return Path(huggingface_hub.hf_hub_download(repository, name, force_download=replace))
    except Exception as error:  # Its errors share no base with those of its HTTP client.
        is_wrong_name = isinstance(error, huggingface_hub.errors.HFValidationError)
        kind = InputError if is_wrong_name or _is_refused(error) else RunError
        raise kind(f"{repository}: cannot get {name} from Hugging Face ({error})") from error
