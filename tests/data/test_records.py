"""Reading shards: damage in each region of a file, failures of the system, and open files."""

import os
import random
import subprocess
import sys

import pytest

from croco_jax.data import pair_dataset, records
from croco_jax.data.records import DamagedRecordError, ExampleReader
from croco_jax.errors import RunError, system_failure
from croco_jax.utils import files
from tests import bucket

COUNT = 12
IMAGES = [random.Random(n).randbytes(9000) for n in range(COUNT)]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path = tmp_path_factory.mktemp("shard") / "shard"
    pairs = (pair_dataset.PairRecord(image, b"", "", "", "", 0, 1, 0.5) for image in IMAGES)
    pair_dataset.write_shard(path, pairs)
    return path


def lost_records(path):
    """Returns the records that are refused as damaged. All others must be as they were written."""
    reader, lost = ExampleReader({str(path): COUNT}, "dataset", "the remedy"), {}
    for n, image in enumerate(IMAGES):
        try:
            assert reader[n]["first"].bytes_list.value[0] == image
        except DamagedRecordError as error:
            lost[n] = str(error)
    assert all(m.startswith(f"{path}: ") and m.endswith("; the remedy") for m in lost.values())
    return list(lost)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_damage_in_any_region_loses_only_what_lies_there(shard, tmp_path, gs, in_bucket):
    path, whole = files.any_path(gs if in_bucket else tmp_path) / "shard", shard.read_bytes()
    everything, last_end = list(range(COUNT)), whole.index(IMAGES[-1][-500:]) + 500
    assert len(whole) == 3 * 2**16
    for region, offset, lost in [
        ("signature", 30, []),
        ("chunk header", 70, [0]),
        ("record", whole.index(IMAGES[3]), [3]),
        ("block header", 2**16 + 3, [7]),
        ("index", last_end + 300, everything),
        ("padding", 2**17 - 100, []),
        ("postscript", 2**17 + 70, everything),
        ("last padding", len(whole) - 1, []),
    ]:
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 4]) + whole[offset + 1 :])
        assert lost_records(path) == lost, region
    for size in (0, 10, 2**16, 100_000, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert lost_records(path) == everything, size
    path.unlink()
    assert lost_records(path) == everything


def test_a_bucket_that_refuses_requests_is_not_taken_for_damage(shard, gs, storage):
    (path := files.any_path(gs) / "shard").write_bytes(shard.read_bytes())
    reader = ExampleReader({str(path): COUNT}, "dataset")
    # ArrayRecord itself retries a 503 for many minutes, and this status not at all.
    with (
        bucket.failing(storage, matching=r"GET .*shard.*alt=media", status=400, times=2),
        pytest.raises(RunError, match="cannot be read at present"),
    ):
        reader[0]
    with bucket.failing(storage, matching=r"GET .*shard.*alt=media", status=400, times=1):
        assert reader[0]["first"].bytes_list.value[0] == IMAGES[0]


def test_a_full_disk_fails_the_write(shard):
    if not os.access("/dev/full", os.W_OK):
        pytest.skip("needs /dev/full")
    (full := shard.with_name("full")).symlink_to("/dev/full")
    with pytest.raises(RuntimeError) as raised:
        records.write_shard(full, [b""])
    assert "No space left" in system_failure(raised.value)


def test_the_same_pairs_give_the_same_bytes(shard):
    """Protobuf's order of features varies by process, so a remade shard would differ."""
    content = shard.read_bytes()
    names = [b"\n\x05first", b"\n\x07overlap", b"\n\x05scene", b"\n\x06second"]
    assert sorted(names, key=content.index) in (names, names[::-1])


READ_MANY = """
import concurrent.futures, os, resource, sys
from croco_jax.data.records import ExampleReader
from croco_jax.errors import RunError
from croco_jax.formats import images

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
for folder in sys.argv[1:]:
    datasets = [ExampleReader({f"{folder}/{n}": 12 for n in range(50)}, "") for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        print(len(list(pool.map(lambda n: datasets[n % 4][n * 7 % 600], range(600)))))

unopened = ExampleReader({f"{sys.argv[1]}/0": 12}, "")
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 128))
for read in (lambda: unopened[0], lambda: images.read_image(images.Path(sys.argv[1], "0"))):
    try:
        read()
    except (RunError, OSError) as error:
        print("Too many open files" in str(error))
"""


def test_many_shards_stay_within_the_limit_on_open_files(shard, tmp_path, gs):
    remote = files.any_path(gs)
    for n in range(50):
        os.link(shard, tmp_path / str(n))
        (remote / str(n)).write_bytes(shard.read_bytes())
    arguments = [sys.executable, "-c", READ_MANY, str(tmp_path), gs]
    printed = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.split() == ["600", "600", "True", "True"]


def test_a_shard_in_a_bucket_is_opened_once(shard, gs, storage):
    (path := files.any_path(gs) / "shard").write_bytes(shard.read_bytes())
    assert lost_records(path) == []
    assert bucket.downloads(storage)[str(path).split("/", 3)[3]] <= 1 + COUNT
