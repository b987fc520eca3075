"""Generated furnished rooms with exact depth, pose and labels.

How users name the built-in rooms.
"""

import re

from croco_jax.errors import InputError

LAYOUT = "rendered rooms"
_DEFAULT, _MOST = 10, 100_000


def room_numbers(text: str) -> range | None:
    """Of `rooms`, `rooms:COUNT` or `rooms:FIRST-LAST`; None for any other name."""
    if text != "rooms" and not text.startswith("rooms:"):
        return None
    match = re.fullmatch(r"rooms(?::(\d+)(?:-(\d+))?)?", text)
    rooms = range(0)
    if match and match[2]:
        rooms = range(int(match[1]), int(match[2]) + 1)
    elif match:
        rooms = range(int(match[1] or _DEFAULT))
    if not 0 < rooms.stop - rooms.start <= _MOST:
        raise InputError(f"{text}: write rooms:COUNT or rooms:FIRST-LAST, for 1 to {_MOST:,} rooms")
    return rooms
