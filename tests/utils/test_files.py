"""Walking folders: order, hidden entries, links and pruning."""

import contextlib
from pathlib import Path

import pytest

from croco_jax.errors import DamagedFileError
from croco_jax.utils import files


@pytest.fixture(params=["absolute", ".", "../tree"])
def root(request, tmp_path, monkeypatch):
    """Writes a small tree with hidden entries, named by an absolute or a relative path."""
    visible = ["top.txt", "a10/x.jpg", "a2/10.jpg", "a2/9.jpg", "a2/deep/y.jpg"]
    for name in (*visible, ".git/config", "__MACOSX/a2/9.jpg", "a2/._9.jpg"):
        files.write_atomically(tmp_path / "tree" / name, b"")
    monkeypatch.chdir(tmp_path / "tree")
    return tmp_path / "tree" if request.param == "absolute" else Path(request.param)


def walked(walk, root):
    return [folder.relative_to(root).as_posix() for folder, *_ in walk(root)]


def test_walk_is_sorted_and_skips_hidden_entries(root):
    assert list(files.walk(root)) == [
        (root, ["a10", "a2"], ["top.txt"]),
        (root / "a10", [], ["x.jpg"]),
        (root / "a2", ["deep"], ["10.jpg", "9.jpg"]),
        (root / "a2/deep", [], ["y.jpg"]),
    ]


def test_walk_listings_is_in_natural_order_and_skips_hidden_entries(root):
    listings = list(files.walk_listings(root))
    assert [(folder, [entry.name for entry in entries]) for folder, entries in listings] == [
        (root, ["a2", "a10", "top.txt"]),
        (root / "a2", ["9.jpg", "10.jpg", "deep"]),
        (root / "a2/deep", ["y.jpg"]),
        (root / "a10", ["x.jpg"]),
    ]
    assert listings == [(folder, files.list_folder(folder)) for folder, _ in listings]


@pytest.mark.parametrize("walk", [files.walk, files.walk_listings])
def test_links_that_loop_are_not_followed(root, walk):
    without_links = walked(walk, root)
    (root / "here").symlink_to(".")
    (root / "a2/deep/up").symlink_to("../..")
    assert walked(walk, root) == without_links


def test_walk_follows_every_link_to_a_folder_and_walk_listings_only_the_first(root):
    (root / "b").symlink_to("a2")
    assert walked(files.walk, root) == [".", "a10", "a2", "a2/deep", "b", "b/deep"]
    assert walked(files.walk_listings, root) == [".", "a2", "a2/deep", "a10"]


def test_both_walks_can_be_pruned(root):
    def pruned(walk):
        def walk_without_a2(root):
            for folder, below, *_ in walk(root):
                if folder.name == "a2":
                    below.clear()
                yield (folder,)

        return walked(walk_without_a2, root)

    assert pruned(files.walk) == [".", "a10", "a2"]
    assert pruned(files.walk_listings) == [".", "a2", "a10"]


def test_an_unreadable_folder_is_an_error_only_in_a_strict_walk(tmp_path):
    assert list(files.walk(tmp_path / "missing")) == []
    with pytest.raises(FileNotFoundError):
        list(files.walk(tmp_path / "missing", strict=True))
    with pytest.raises(FileNotFoundError):
        list(files.walk_listings(tmp_path / "missing"))


def test_the_checksum_is_the_size_and_the_check_value_of_crc32c(tmp_path):
    (tmp_path / "digits").write_bytes(b"123456789")
    assert files.checksum(tmp_path / "digits") == "9:e3069283"  # RFC 3720's polynomial.


def test_no_flipped_bit_changes_a_record_unnoticed(tmp_path):
    path, value = tmp_path / "part.json", {"shards": [10, 21], "ratio": 0.25, "name": "é"}
    files.write_record(path, value)
    whole = path.read_bytes()
    assert files.read_record(path) == value
    for bit in range(8 * len(whole)):
        content = bytearray(whole)
        content[bit // 8] ^= 1 << bit % 8
        path.write_bytes(content)
        with contextlib.suppress(DamagedFileError):
            assert files.read_record(path) == value
