"""Hypothesis strategies for Python literals as text, and for text that is no literal."""

from hypothesis import strategies as st

LITERALS = st.one_of(
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    st.tuples(st.integers(), st.integers()),
    st.text().filter(lambda text: text != "None"),
)
JUNK = st.text("()[]{},:'\"=*-.1e aN\\\0", max_size=12)
