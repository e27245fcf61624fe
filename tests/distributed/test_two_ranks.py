"""Starts `ranks.py`, which holds the cases, on two processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mxarray as mx
from tests.distributed.ranks import CASES

ROOT = Path(__file__).parents[2]


def test_two_ranks_match_one_process(tmp_path):
    """One test, so that parallel test workers do not each start the ranks."""
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "tests.distributed.ranks", tmp_path],
        cwd=ROOT,
        env={
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        },
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [case.__name__ for case in CASES]


def test_a_missing_process_group_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        mx.distributed.all_to_all(torch.ones(2, 4), mx.Groups.from_counts([1, 1]))
