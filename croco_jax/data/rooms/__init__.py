"""The built-in synthetic dataset: generated furnished rooms with exact depth, poses and labels.

`furnishing` builds a room, `meshes` loads a scanned one instead, `viewpoints` samples cameras,
`renderer` renders their views, and `dataset` lists labelled examples. This module only parses names
such as `rooms:20`, and so imports none of their libraries.
"""

import re

from croco_jax.errors import InputError

LAYOUT = "rendered rooms"
_DEFAULT_COUNT, MAX_COUNT = 10, 100_000


def room_numbers(text: str) -> range | None:
    """Returns the rooms that `rooms`, `rooms:COUNT` or `rooms:FIRST-LAST` names, else None."""
    if text != "rooms" and not text.startswith("rooms:"):
        return None
    match = re.fullmatch(r"rooms(?::(\d+)(?:-(\d+))?)?", text)
    rooms = range(0)
    if match and match[2]:
        rooms = range(int(match[1]), int(match[2]) + 1)
    elif match:
        rooms = range(int(match[1] or _DEFAULT_COUNT))
    if not 0 < rooms.stop - rooms.start <= MAX_COUNT:
        raise InputError(
            f"{text}: write rooms:COUNT or rooms:FIRST-LAST, for 1 to {MAX_COUNT:,} rooms"
        )
    return rooms
