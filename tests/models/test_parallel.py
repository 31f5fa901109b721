import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.ranks import CHECKS


def test_two_processes_shard_converted_models(tmp_path):
    pytest.importorskip("transformers")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.models.ranks", str(rank), tmp_path / "rendezvous"],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            assert rank.communicate(timeout=600)[0].split() == [check.__name__ for check in CHECKS]
    finally:
        for rank in ranks:
            rank.kill()
