"""Small files whose headers claim huge contents."""

import json
import subprocess
import sys
from pathlib import Path

from tests import absurd


def test_oversized_headers_are_refused_under_a_memory_cap(tmp_path):
    program = [sys.executable, "-m", "tests.absurd", tmp_path]
    outcomes = json.loads(subprocess.check_output(program, cwd=Path(__file__).parents[2]))
    assert outcomes == dict.fromkeys(absurd.FILES, "refused")
