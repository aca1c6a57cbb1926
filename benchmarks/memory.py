"""How steady a large op's time is from call to call, and how much memory a fused model holds."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import torchq
from benchmarks.cpu import machine
from benchmarks.inference_cases import CASES, TEXTS


def twenty_calls(call: Callable[[], object], between: Callable[[], object]) -> str:
    call()
    times = []
    for _ in range(20):
        between()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return f"{median * 1e3:7.2f} ms, slowest {max(times) / median:.2f}x"


def other_work() -> None:
    """Allocates, fills and frees more than the ops do, and then leaves the machine idle."""
    torch.ones(48 << 20).sum()
    time.sleep(0.05)


def steadiness(rows: int, columns: int) -> None:
    x, scale = torch.randn(rows, columns), torch.tensor(0.03)
    codes, ops = torch.ops.torchq.quantize(x, scale), torch.ops.torchq
    calls = {
        "quantize": lambda: ops.quantize(x, scale),
        "quantize, out=": lambda: ops.quantize(x, scale, out=codes),
        "dequantize": lambda: ops.dequantize(codes, scale),
    }
    for name, call in calls.items():
        alone, apart = twenty_calls(call, lambda: None), twenty_calls(call, other_work)
        print(f"{rows}x{columns} {name:<15}{alone}; with other work {apart}")


def tensor_bytes() -> int:
    """The bytes of every tensor that Python can reach, counting shared memory once."""
    gc.collect()
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def footprint(name: str, recipe: str) -> None:
    batches = CASES[name].data(TEXTS["calibration"])[:1]
    before = tensor_bytes()
    calibration = batches if "static" in recipe else None
    model = torchq.quantize_model(
        CASES[name].load(), recipe, calibration=calibration, progress=False
    )
    with TemporaryDirectory() as folder:
        torchq.save(model, path := Path(folder, "model.safetensors"))
        saved = path.stat().st_size
    fused = torchq.fuse(model, batches[0])
    del model
    held = tensor_bytes() - before + fused._packed.nbytes
    print(f"{name}, {recipe}: {saved / 1e6:.1f} MB saved, and {held / saved:.3f}x of that fused")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=CASES, default=list(CASES)[:5])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(machine())
    steadiness(4096, 8192)
    steadiness(1024, 2048)
    for name in options.models:
        for recipe in ["int8", "int4"] + ["int8-static"] * CASES[name].is_convolutional:
            footprint(name, recipe)


if __name__ == "__main__":
    main()
