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
# These are on Hugging Face too, as naver/NAME.
POINTMAPS = (
    "DUSt3R_ViTLarge_BaseDecoder_224_linear",
    "DUSt3R_ViTLarge_BaseDecoder_512_linear",
    "DUSt3R_ViTLarge_BaseDecoder_512_dpt",
    "MASt3R_ViTLarge_BaseDecoder_512_catmlpdpt_metric",
)
_MIRROR = "CROCO_JAX_WEIGHTS_URL"
_NAVER_URL = "https://download.europe.naverlabs.com/ComputerVision"
_TERMS = {
    "CroCo": "see https://github.com/naver/croco#license",
    "DUSt3R": "the licences of their training data apply too; see "
    "https://github.com/naver/dust3r#checkpoints",
    "MASt3R": "the licences of their training data apply too, and Map-free's is very restrictive; "
    "see https://github.com/naver/mast3r/blob/main/CHECKPOINTS_NOTICE",
}

_PARSKATT = "https://github.com/Parskatt"
MATCHERS = {
    "roma_outdoor": f"{_PARSKATT}/storage/releases/download/roma",
    "roma_indoor": f"{_PARSKATT}/storage/releases/download/roma",
    "dedode_detector_L": f"{_PARSKATT}/DeDoDe/releases/download/dedode_pretrained_models",
    "dedode_detector_L_v2": f"{_PARSKATT}/DeDoDe/releases/download/v2",
}


def _is_refused(error: Exception) -> bool:
    """Tells whether a server has answered that the address is wrong or barred."""
    responses = (getattr(source, "response", None) for source in (error, error.__cause__))
    return any(getattr(one, "status_code", 0) in (401, 403, 404, 410) for one in responses)


def _project(name: str) -> str:
    """Returns the project of one of NAVER's releases, as its download server spells it."""
    return name.partition("_")[0] if name in POINTMAPS else "CroCo"


def _show_licence(name: str) -> None:
    _log.warning(
        f"These weights are NAVER's: CC BY-NC-SA 4.0, non-commercial use only; "
        f"{_TERMS[_project(name)]}"
    )


def _cached(name: str) -> Path:
    return host.cache_folder() / "weights" / f"{name}.pth"


def is_released_file(name: str) -> bool:
    """Tells whether `name` means a `.pth` file for `read_released`.

    A pointmap model does so only with a mirror, or once it is cached. Otherwise it comes from
    Hugging Face, whose layout needs no PyTorch.
    """
    if name in POINTMAPS:
        return bool(os.environ.get(_MIRROR)) or _cached(name).exists()
    return name in RELEASED or name in MATCHERS


def read_released(name: str) -> tuple[Path, tensor_files.TensorFile]:
    """Returns the cached path and the content of the release `name`, and downloads it if needed.

    `name` is in `RELEASED`, `POINTMAPS` or `MATCHERS`. A download that cannot be read is not kept,
    and a cached file that is damaged is downloaded again.
    """
    path = _cached(name)
    tensor_files.check_usable(path)
    if path.exists():
        try:
            return path, tensor_files.read(path)
        except DamagedFileError:
            _log.warning(f"{path}: is damaged, and is downloaded again")
    import pooch

    official = MATCHERS.get(name, f"{_NAVER_URL}/{_project(name)}")
    address = os.environ.get(_MIRROR, official).rstrip("/")
    if name in _FINE_TUNED:
        address += "/StereoFlow_models"
    url = f"{address}/{path.name}"
    _log.warning(f"Downloading {url} to {path.parent}")
    if name not in MATCHERS:
        _show_licence(name)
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

    Only `hf:OWNER/NAME` and the names of the supported models count, so that a mistyped path
    causes no network request.
    """
    if (release := name.removeprefix("naver/")) in POINTMAPS:
        return f"naver/{release}"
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

    release = repository.removeprefix("naver/")
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            if not _fails_hub_checksum(Path(cached)):
                return Path(cached)
            _log.warning(f"{cached}: is damaged, and is downloaded again")
        _log.warning(f"Downloading {repository}/{name} from Hugging Face")
        if release in POINTMAPS and name.endswith(tensor_files.SAFETENSORS):
            _show_licence(release)
        replace = isinstance(cached, str)
        return Path(huggingface_hub.hf_hub_download(repository, name, force_download=replace))
    except Exception as error:  # Its errors share no base with those of its HTTP client.
        is_wrong_name = isinstance(error, huggingface_hub.errors.HFValidationError)
        kind = InputError if is_wrong_name or _is_refused(error) else RunError
        message = f"{repository}: cannot get {name} from Hugging Face ({error})"
        if release in POINTMAPS:
            message += (
                f". Or download {_NAVER_URL}/{_project(release)}/{release}.pth, and give that"
            )
        raise kind(message) from error
