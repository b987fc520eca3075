"""Any value of a `--config.KEY` flag is parsed, or refused with a message."""

import contextlib

from hypothesis import given

from croco_jax import config
from croco_jax.errors import InputError
from tests.formats.strategies import JUNK, LITERALS


@given(LITERALS, JUNK)
def test_a_flag_gives_its_value_or_a_message(value, junk):
    old = {"section": {"key": type(value)()}}
    assert config.overridden(old, [f"--config.section.key={value}"]) == {"section": {"key": value}}
    with contextlib.suppress(InputError):
        new = config.overridden(old, [f"--config.section.key={junk}"])["section"]["key"]
        assert new is None or isinstance(new, type(value))
