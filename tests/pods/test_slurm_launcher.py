"""launch/slurm.sh, with stand-ins for Slurm's commands and for the trainer."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.helpers import write_program

SCRIPT = Path(__file__).parents[2] / "launch" / "slurm.sh"
PROGRAMS = {
    "sbatch": """while [[ $1 == --* ]]; do echo "$1" >>options; shift; done
        SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST='n[1-2]' exec "$@" """,
    "scontrol": """if [[ $1 == show ]]; then printf 'n1\\nn2\\n'; else echo "$@" >requeued; fi""",
    "srun": """shift 2; [[ -z $CANCELLED ]] || kill -TERM $PPID
        SLURM_PROCID=0 "$@"; SLURM_PROCID=1 "$@" """,
    "croco-jax": """printf '%s\\0' "$JAX_COORDINATOR_ADDRESS" "$JAX_NUM_PROCESSES" "$@" \\
        >"node-$JAX_PROCESS_ID"; echo "$SAYS" >&2; exit "$CODE" """,
}


SAVED = "croco-jax train: stopped by SIGTERM, and saved step 9; run it again to continue"


@pytest.mark.parametrize(
    ("code", "says", "cancelled", "requeued"),
    [
        (0, "", "", False),
        (1, "", "", False),
        (143, SAVED, "", True),
        (143, "", "", False),
        (143, SAVED, "y", False),
    ],
)
def test_only_a_run_that_saved_before_its_time_limit_is_requeued(
    tmp_path, code, says, cancelled, requeued
):
    for name, text in PROGRAMS.items():
        write_program(tmp_path / name, text)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CODE": str(code), "SAYS": says}
    train = ["--config=pretrain/tiny", """--workdir=a "b" 'c' (d) $HOME *"""]
    done = subprocess.run(
        [SCRIPT, "--nodes=2", "--plugin=my task.py", "--", *train],
        cwd=tmp_path,
        env=environment | {"CANCELLED": cancelled},
    )
    assert done.returncode == code
    assert (tmp_path / "options").read_text() == "--nodes=2\n"
    for node in (0, 1):
        given = (tmp_path / f"node-{node}").read_text().split("\0")[:-1]
        assert given == ["n1:20007", "2", "train", *train, "--plugin=my task.py"]
    assert (tmp_path / "requeued").exists() == requeued
