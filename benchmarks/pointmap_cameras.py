"""The worst errors of cameras from true pointmaps with 2% noise and 10% outliers, for each lens.

python benchmarks/pointmap_cameras.py [FIRST_ROOM COUNT]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.geometry.pointmaps import recovery_errors, room_pairs

SIZE = 384, 512
SPREADS = 0.03, 0.3, 1  # The cameras are about 0.1, 1 and 3 metres apart.
FIELDS_OF_VIEW = 25, 45, 65, 100


def main(first: int = 21, count: int = 20) -> None:
    print("field of view, pairs, rotation (degrees), focal length, position and scale (percent)")
    for turn, degrees in enumerate(FIELDS_OF_VIEW):
        rooms = range(first + turn, first + count, len(FIELDS_OF_VIEW))
        errors = recovery_errors(p for n in rooms for p in room_pairs(n, SPREADS, [degrees], SIZE))
        print(degrees, len(errors), *errors.max(axis=0).round(3), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
