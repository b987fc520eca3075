"""The numbers and small matrices in a file that OpenCV's FileStorage wrote as YAML, JSON or XML.

`cv2.FileStorage` does not read them here, since a typo can make it hang or corrupt the heap.
"""

import base64
import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from croco_jax.errors import InputError

MAX_NUMBERS = 64  # A larger array, such as a rectification map, is no parameter of a camera.
_TYPES = {"d": "<f8", "f": "<f4", "i": "<i4", "s": "<i2", "w": "<u2", "c": "i1", "u": "u1"}
_BASE64_HEADER = 24  # Bytes, which give the type.

# How OpenCV's YAML and JSON are rewritten as plain YAML.
_REWRITES = {
    r"(?m)^(%YAML.*|[ \t]*//.*)": "",
    r"\t": " ",
    r"\\([\\'])": "_",  # An escaped apostrophe is not YAML, and no string's content is used.
    r"(?m)^( *\w+):(?=\S)": r"\1: ",
    r"\[[^\[\]]{8192,}\]": "[]",  # PyYAML would take minutes for a rectification map.
}


def _from_xml(element: ElementTree.Element) -> Any:
    if len(element):
        return {child.tag: _from_xml(child) for child in element}
    words = (element.text or "").split()
    return "".join(words) if len(words) == 1 or element.get("type_id") == "binary" else words


def _parse(text: str) -> dict[str, Any]:
    """Returns a file's entries, as dictionaries, lists and strings."""
    if text.lstrip().startswith("<"):
        return dict(_from_xml(ElementTree.fromstring(text.lstrip())))
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    documents = yaml.load_all(text, yaml.BaseLoader)  # Appending to a file adds a document.
    return {key: value for document in documents for key, value in dict(document).items()}


def _number(word: str) -> float:
    return float(re.sub(r"(?i)\.(?=nan|inf)", "", word))


def _numbers(value: Any) -> np.ndarray:
    """Converts a number, a list of numbers, or an array in base64."""
    if isinstance(value, str) and "ICAg" in value:  # The spaces that pad the header.
        binary = base64.b64decode(value.removeprefix("$base64$"))
        letter = binary[:_BASE64_HEADER].decode().strip()[-1:]
        return np.frombuffer(binary[_BASE64_HEADER:], _TYPES[letter]).astype(float)
    return np.array([*map(_number, value)] if isinstance(value, list) else _number(value))


def _matrix(stored: dict[str, Any]) -> np.ndarray | None:
    """Returns a matrix, rounded to its stated type, or None if it is empty or large."""
    sides = stored["sizes"] if "sizes" in stored else [stored["rows"], stored["cols"]]
    channels, letter = stored["dt"].strip('"')[:-1], stored["dt"].strip('"')[-1]
    shape = [int(side) for side in np.ravel(_numbers(sides))]
    shape += [int(channels)] if channels not in ("", "1") else []
    data = stored["data"]
    if not 0 < math.prod(shape) <= MAX_NUMBERS and not 0 < len(data) <= MAX_NUMBERS:
        return None
    with np.errstate(over="ignore"):
        numbers = _numbers(data).astype(np.float32 if letter == "f" else float)
    if numbers.size != math.prod(shape):
        raise ValueError(f"{numbers.size} numbers for the shape {shape}")
    return numbers.astype(float).reshape(shape)


def read_arrays(path: Path, text: str) -> dict[str, np.ndarray]:
    """Returns the top-level numbers, lists of numbers and matrices, by name, as float64.

    Args:
        path: The file, which error messages name.
        text: Its content. Arrays of more than `MAX_NUMBERS` numbers are left out.
    """
    try:
        entries = _parse(text)
    except (yaml.YAMLError, SyntaxError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is not as OpenCV's FileStorage writes it ({error})") from error
    arrays = {}
    for key, value in entries.items():
        is_matrix = isinstance(value, dict) and "dt" in value
        try:
            array = _matrix(value) if is_matrix else _numbers(value)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if is_matrix:
                message = f"{path}: the numbers of its '{key}' do not fit its shape ({error!r})"
                raise InputError(message) from error
            continue  # Text, such as the date.
        if array is not None and array.size <= MAX_NUMBERS:
            arrays[key] = array
    return arrays
