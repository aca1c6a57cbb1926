"""Runs every scenario of two_ranks.py in two real processes, over gloo on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchq

SCRIPT = Path(__file__).with_name("two_ranks.py")
pytestmark = [
    pytest.mark.xdist_group("distributed"),
    pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed"),
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each rank, the traceback or None of every scenario that it finished."""
    folder = tmp_path_factory.mktemp("ranks")
    paths = os.pathsep.join(map(str, [Path(torchq.__file__).parents[1], SCRIPT.parents[1]]))
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, SCRIPT, r, folder], env=environment) for r in "01"]
    try:
        for rank in ranks:
            rank.wait(400)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE))
def test_on_both_ranks(failures, name):
    if "frozen_model" in name and torch.__version__ < "2.12":
        pytest.skip("needs torch 2.12")
    for by_name in failures:
        if failure := by_name.get(name, "the process ended before it finished this scenario"):
            pytest.fail(failure, pytrace=False)
