"""Parsing a list of datasets with their sampling weights."""

from hypothesis import given
from hypothesis import strategies as st

from croco_jax.data import pipeline


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "é b/c", "gs://b/1", "rooms:3"]), st.none() | st.floats(1e-3, 1e3)
        )
    )
)
def test_a_list_of_datasets_is_split_into_paths_and_weights(entries):
    text = ", ".join(path if weight is None else f"{path}:{weight}" for path, weight in entries)
    assert pipeline.split_paths(text, "data.path") == entries
