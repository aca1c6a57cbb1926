"""Freed outputs are reused, within a bound, and given back when the process is idle."""

import os
import resource
import time

import pytest
import torch
from support import ops

import torchq

release = torchq._library.native.release_recycled_memory
MIB = 1 << 20


def output_of(mebibytes):
    return ops.dequantize(torch.ones(1, dtype=torch.int8).expand(mebibytes * MIB // 4), 1.0)


@pytest.fixture(autouse=True)
def start_empty():
    release()


@pytest.mark.parametrize("mebibytes", [1, 5, 40])
def test_a_second_call_faults_in_no_output(mebibytes):
    codes = torch.ones(mebibytes * MIB // 4, dtype=torch.int8)
    torch.set_num_threads(1)
    address = ops.dequantize(codes, 1.0).data_ptr()
    other_work = torch.ones(mebibytes * MIB, dtype=torch.uint8)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    again = ops.dequantize(codes, 2.0)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10
    assert again.data_ptr() == address != other_work.data_ptr() and (again == 2).all()


def test_a_living_output_is_never_reused():
    first, second = output_of(1), output_of(1)
    assert first.data_ptr() != second.data_ptr()


def test_what_is_kept_is_bounded():
    outputs = [output_of(60) for _ in range(6)]
    del outputs
    assert 60 * MIB <= release() <= 256 * MIB


def test_it_is_given_back_when_idle():
    output_of(8)
    time.sleep(3.5)
    assert release() == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_empty_and_recycles_for_itself():
    torch.set_num_threads(1)
    output_of(8)
    if (child := os.fork()) == 0:
        started_empty = release() == 0
        output_of(8)
        os._exit(0 if started_empty and release() >= 8 * MIB else 1)
    assert os.waitpid(child, 0)[1] == 0
