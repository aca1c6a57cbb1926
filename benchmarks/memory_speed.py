"""The speed of a plain vector loop that reads more than any cache holds. It needs a C compiler."""

import ctypes
import mmap
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SHARE = 512 << 20
# Which number of streams gets the most from memory depends on the CPU.
_STREAMS = 2, 4
_SOURCE = """
typedef long Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
long sum(const Vector* first, long bytes, long streams) {
  const long count = bytes / sizeof(Vector) / streams;
  Vector total = {};
  for (long i = 0; i < count; ++i) {
    total += first[i] ^ first[i + count];
    if (streams == 4) total += first[i + 2 * count] ^ first[i + 3 * count];
  }
  for (int i = 1; i < sizeof(Vector) / sizeof(long); ++i) total[0] += total[i];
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
        self._sum.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_long
        self._memory = mmap.mmap(-1, threads * _SHARE, mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        ctypes.memset(first, 1, len(self._memory))
        self._shares = range(first, first + len(self._memory), _SHARE)

    def bytes_a_second(self) -> float:
        return max(map(self._speed, _STREAMS))

    def _speed(self, streams: int, repeats: int = 5) -> float:
        def read(share: int) -> None:
            for _ in range(repeats):
                self._sum(share, _SHARE, streams)

        with ThreadPoolExecutor(len(self._shares)) as pool:
            start = time.perf_counter()
            list(pool.map(read, self._shares))
            return repeats * len(self._memory) / (time.perf_counter() - start)
