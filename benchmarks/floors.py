"""This CPU's bandwidth from memory and its peak rates of products, on torch's number of threads."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import torchq


class Floors:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".cpp"), Path(folder, "floors.so")
            flags = ["-O2", "-march=native", "-shared", "-fPIC"]
            subprocess.run(["c++", *flags, source, "-o", built], check=True)
            library = ctypes.CDLL(built)
        parts = torch.ones(torch.get_num_threads(), 1 << 28, dtype=torch.uint8)
        self.bandwidth = _best_rate(
            library.read_bytes, lambda i: (parts[i].data_ptr(), parts[i].nbytes)
        )
        isa = torchq.cpu_isa()
        if isa == "avx512" and not torch.cpu._is_vnni_supported():
            isa = "avx2"
        self.peaks = {
            kind: _best_rate(library[f"{isa}_{kind}"], lambda i: (10**7,))
            for kind in ("int8", "int4", "float")
            if isa != "portable"
        }

    def seconds(self, bytes_read: int, products: int, kind: str) -> float:
        return max(bytes_read / self.bandwidth, products / self.peaks.get(kind, float("inf")))

    def __str__(self) -> str:
        peaks = ", ".join(f"{kind} {rate / 1e9:.0f}" for kind, rate in self.peaks.items())
        return f"memory {self.bandwidth / 1e9:.1f} GB/s; billions of products a second: {peaks}"


def _best_rate(function: ctypes._CFuncPtr, arguments: Callable[[int], tuple[int, ...]]) -> float:
    function.restype, threads, rates = ctypes.c_double, torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            start = time.perf_counter()
            done = pool.map(lambda i: function(*map(ctypes.c_int64, arguments(i))), range(threads))
            rates.append(sum(done) / (time.perf_counter() - start))
    return max(rates)
