"""Three ways in which a stored file gets damaged."""

import random

KINDS = ("emptied", "truncated", "flipped")


def apply(kind, path, seed=0):
    """Damages a local file or an object in a bucket, at a place that `seed` chooses."""
    content, rng = bytearray(path.read_bytes()), random.Random(seed)
    if kind == "flipped":
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    else:
        del content[0 if kind == "emptied" else int(len(content) * rng.uniform(0.1, 0.9)) :]
    path.write_bytes(bytes(content))
