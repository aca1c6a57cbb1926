"""The speed of a plain vector loop that reads more than any cache holds. It needs a C compiler."""

import ctypes
import mmap
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SHARE = 512 << 20
# One core gets the most from memory with two streams.
_SOURCE = """
typedef long Line __attribute__((vector_size(64)));
long sum(const Line* first, long count) {
  Line total = {};
  for (long i = 0; i < count / 2; ++i) total += first[i] ^ first[i + count / 2];
  for (int i = 1; i < 8; ++i) total[0] += total[i];
  return total[0];
}
"""


class MemoryReader:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "sum.so")
            command = ["cc", "-O2", "-march=native", "-shared", "-xc", "-", "-o", str(path)]
            subprocess.run(command, input=_SOURCE, text=True, check=True)
            self._sum = ctypes.CDLL(str(path)).sum
        self._sum.argtypes = ctypes.c_void_p, ctypes.c_long
        self._memory = mmap.mmap(-1, threads * _SHARE, mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        ctypes.memset(first, 1, len(self._memory))
        self._shares = range(first, first + len(self._memory), _SHARE)

    def bytes_a_second(self, repeats: int = 10) -> float:
        def read(share: int) -> None:
            for _ in range(repeats):
                self._sum(share, _SHARE // 64)

        with ThreadPoolExecutor(len(self._shares)) as pool:
            start = time.perf_counter()
            list(pool.map(read, self._shares))
            return repeats * len(self._memory) / (time.perf_counter() - start)
