"""A walk through a built-in room, with its ground-truth poses."""

import pytest

from tests import walks


@pytest.fixture(scope="session")
def poses():
    return [walks.pose(step / 2) for step in range(20)]


@pytest.fixture(scope="session")
def views(poses):
    return [walks.image(pose) for pose in poses]
