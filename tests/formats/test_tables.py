"""Text tables and timestamps as people save them are read like the clean file, or refused."""

import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from croco_jax.errors import InputError
from croco_jax.formats import tables, timestamps
from croco_jax.formats.timestamps import FrameNames
from tests.texts import TEXTS, plain

BY_NAME = {text.name: text for text in TEXTS}
each_text = pytest.mark.parametrize("text", TEXTS, ids=BY_NAME)
each_table = pytest.mark.parametrize(
    "text", [text for text in TEXTS if text.separator], ids=lambda text: text.name
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("été 2024")

    def read(text, content):
        (folder / text.name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return plain(text.read(folder / text.name))

    return read


@each_text
@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_line_ends_and_byte_order_marks(read, text, start):
    for content in (text.clean, text.clean.strip(), text.clean.replace("\n", "\r\n") + "\r\n"):
        assert read(text, start + content) == plain(text.meaning)


def _decimal_comma(cell):
    return cell.replace(".", ",") if re.fullmatch(r"-?\d+\.\d+", cell) else cell


@each_table
@hypothesis.given(
    separator=st.sampled_from([None, "\t", ",", ";"]),
    quote=st.sampled_from(["", '"']),
    title=st.sampled_from(
        [[], ["# by hand"], ["A 10 min walk"], ["Küche, second try"], ["Exported 31.01.2024", ""]]
    ),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    switches=st.sets(st.sampled_from(["decimal comma", "spare column", "empty rows", "minus"])),
)
def test_tables_from_spreadsheets_and_editors(read, text, separator, quote, title, end, switches):
    separator, lines = separator or text.separator, list(title)
    for line in text.clean.splitlines():
        cells = line.split(text.separator)
        if "decimal comma" in switches and separator in "\t;":
            cells = list(map(_decimal_comma, cells))
        if "minus" in switches:
            cells = [re.sub("^-", "\N{MINUS SIGN}", cell) for cell in cells]
        cells = [quote + cell + quote for cell in cells]
        if "spare column" in switches:
            cells.append("")
        lines.append(separator.join(cells))
        if "empty rows" in switches:
            lines.append(separator * (len(cells) - 1))
    assert read(text, end.join(lines) + end) == plain(text.meaning)


@each_table
def test_other_encodings_are_named(read, text):
    for content in (text.clean.encode("utf-16"), f"Küche\n{text.clean}".encode("cp1252")):
        with pytest.raises(InputError, match=f"{text.name}.*UTF-8"):
            read(text, content)


def test_rows_for_frames_that_may_count_from_one_are_refused():
    frames = FrameNames(list("abcd"), [1, 2, 4, 5], [1, 2, 4, 5])
    with pytest.raises(InputError, match="frame 0 or of frame 1"):
        frames.rows_of(np.arange(6), "times.txt")


TYPOS = [*' \t\n,;:"#-.e0[]{}\\\x00²é', "nan", "inf", "1e999", "9" * 30, "9" * 5000, "null", ""]


@each_text
@hypothesis.settings(max_examples=50)
@hypothesis.given(
    edits=st.lists(
        st.tuples(st.integers(0, 999), st.integers(0, 12), st.sampled_from(TYPOS)), max_size=3
    )
)
def test_a_file_with_typos_is_read_or_refused_by_name(read, text, edits):
    content = text.clean
    for at, dropped, typo in edits:
        at %= len(content) + 1
        content = content[:at] + typo + content[at + dropped :]
    try:
        read(text, content)
    except InputError as error:
        assert text.name in str(error)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("tiny_train.csv", "0,1", "n/a,1", "line 1"),
        ("tiny_train.csv", "0,1", ",1", "line 1"),
        ("files.txt", "3 l", "3 k", "line 1"),
        ("poses.txt", "1 0 0 0 0 1", "l 0 0 0 0 1", "line 1"),
        ("groundtruth.txt", "10.5", "t10.5", "line 1"),
        ("times.txt", "0.0\n0.25\n1.5", "45322.41667\n45322.41669\n45322.41736", "count of days"),
        ("train_labels.csv", r",\d+\.0\n", ",\n", "Yaw is empty"),
    ],
)
def test_what_would_be_misread_is_refused(read, name, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(BY_NAME[name], re.sub(old, new, BY_NAME[name].clean))


@pytest.mark.parametrize(
    ("name", "content", "meaning"),
    [
        ("times.txt", "frame,cam0_time_ms\n1,0\n2,250\n3,1500", None),
        ("times.txt", "Bild,Zeit\n1,0\n2,5\n3,9", [0, 5, 9]),
        ("times.txt", "frame,second,speed\n1,0,7\n2,5,7\n3,9,7", [0, 5, 9]),
        ("times.txt", "time (s)\n45000\n45000.0005\n45000.001", [45000, 45000.0005, 45000.001]),
        ("files.txt", "Eigen split 2014\n" + BY_NAME["files.txt"].clean, None),
        ("tiny_train.csv", "allensville 0 1\nbeechwood,12,3", None),
        ("objectInfo150.txt", "1 0.15 11664 1172 wall\n2 0.1 6046 612 sky, heaven", None),
        ("objectInfo150.txt", "1\t0.15\t\t11\xa0664\t1172\twall\n2,1E-1,6046,612,sky;air", None),
        ("objectInfo150.txt", 'Name;Idx;Checked\n"wall, partition";1;yes\nsky;2;no', None),
    ],
)
def test_other_headings_and_separators_are_read(read, name, content, meaning):
    assert read(BY_NAME[name], content) == plain(meaning or BY_NAME[name].meaning)


@pytest.mark.parametrize("odd", [*'\r\n\t",;\x0b\x1c\x85\u2028', "\r\n"])
def test_a_csv_file_gives_back_names_with_odd_characters(tmp_path, odd):
    rows = [["name", "time"], [f"a{odd}b.jpg", "1"], ["c.jpg", "2"]]
    (path := tmp_path / "table.csv").write_bytes(content := tables.encode_csv(rows))
    assert content.startswith(b"name,time\n")
    assert list(tables.decode_csv(content.decode())) == rows
    assert [row.fields for row in tables.read_cells(path)] == rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("times", [["1e999", "1e999"], ["40000", "1e308", "-1e308"]])
def test_infinite_times_are_refused_without_a_warning(times):
    with pytest.raises(InputError, match="is not seconds"):
        timestamps.parse_seconds([("times.txt", time) for time in times])
