"""Each op on the CPU, beside its peers and a plain copy of the input."""

import argparse
import platform
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import torchq
from benchmarks.ops import peers
from benchmarks.ops.cases import Case, formats, learnable, relatives_of_quantize
from benchmarks.ops.chart import Result, draw
from benchmarks.timing import race

ops = torch.ops.torchq
TINY, SMALL, LARGE = (4, 256), (256, 1024), (4096, 8192)


def cases(x: Tensor) -> Iterator[Case]:
    scale, zero_point = torch.tensor(0.02), torch.tensor(3, dtype=torch.int8)
    scales, zero_points = torch.rand(len(x)) * 0.02 + 0.01, torch.randint(-5, 5, (len(x),))
    codes = ops.quantize(x, scale, zero_point)
    per_tensor = {"torch": lambda: torch.quantize_per_tensor(x, 0.02, 3, torch.qint8)}
    yield Case("quantize", lambda: ops.quantize(x, scale, zero_point), per_tensor, 5)
    if x.shape == TINY:
        yield Case("quantize.scalar", lambda: ops.quantize.scalar(x, 0.02, 3), per_tensor, 5)
        named = ops.quantize.int_zero_point
        yield Case("quantize.int_zero_point", lambda: named(x, scale, 3), per_tensor, 5)
        return

    double_scales = scales.double()
    onnx_runtime = {"ONNX Runtime": peers.onnx_runtime_quantize(x, scales, zero_points)}
    yield Case(
        "per channel",
        lambda: ops.quantize(x, scales, zero_points, "int8", 0),
        {
            "torch": lambda: torch.quantize_per_channel(
                x, double_scales, zero_points, 0, torch.qint8
            ),
            **onnx_runtime,
        },
        5,
    )
    out = torch.empty_like(codes)
    yield Case(
        "per channel, out=",
        lambda: ops.quantize.out(x, scales, zero_points, "int8", 0, out=out),
        onnx_runtime,
        5,
    )
    yield Case(
        "dequantize",
        lambda: ops.dequantize(codes, scale, zero_point),
        {"torch": per_tensor["torch"]().dequantize},
        5,
    )
    yield Case(
        "fake_quantize",
        lambda: ops.fake_quantize(x, scale, zero_point),
        {"torch": lambda: torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -128, 127)},
        8,
    )
    yield learnable("learnable, forward and backward", x, scales, zero_points.float(), 0)
    yield Case(
        "dynamic int8 per row",
        lambda: ops.quantize_dynamic(x, "int8", None, -1),
        {"torch.compile": peers.compiled(peers.dynamic_int8_per_row, x)},
        5,
    )
    yield Case(
        "dynamic packed int4, groups of 32",
        lambda: torchq.quantize(x, qtype="int4", block_size=32),
        {"torch.compile": peers.compiled(peers.dynamic_packed_int4, x, 32)},
        4.625,
    )


def measure(
    cases: Callable[[Tensor], Iterator[Case]], shape: tuple[int, int], only: str, seconds: float
) -> Iterator[Result]:
    x = torch.randn(shape)
    copy = torch.empty_like(x)
    size = "x".join(map(str, shape))
    for case in cases(x):
        if only not in case.name:
            continue
        times = race({"torchq": case.ours, **case.peers, "copy": lambda: copy.copy_(x)}, seconds)
        ours = times["torchq"]
        rate, ceiling = case.bytes_per_element * x.numel() / ours, 2 * x.nbytes / times["copy"]
        for peer in case.peers:
            print(
                f"{size:<10}{case.name:<35}{ours * 1e6:>10.1f}  {peer:<14}"
                f"{times[peer] * 1e6:>10.1f}"
                f"{times[peer] / ours:>8.2f}x{rate / 1e9:>8.1f}{ceiling / 1e9:>11.1f}",
                flush=True,
            )
            yield Result(size, case.name, peer, times[peer] / ours)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor, threads = next(names, platform.machine()), torch.get_num_threads()
    return f"{processor}, {torchq.cpu_isa()}, {threads} threads, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="least time spent on a case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--chart", type=Path, help="where to draw the results")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*deprecated")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    print(machine())
    print(
        f"{'float32':<45}{'torchq µs':>10}  {'peer':<14}{'peer µs':>10}"
        f"{'ratio':>9}{'GB/s':>8}{'copy GB/s':>11}"
    )

    def run(cases: Callable[[Tensor], Iterator[Case]], *shapes: tuple[int, int]) -> list[Result]:
        return [r for shape in shapes for r in measure(cases, shape, options.only, options.seconds)]

    run(cases, TINY)
    results = run(cases, SMALL, LARGE)
    run(relatives_of_quantize, SMALL, LARGE)
    run(formats, SMALL, LARGE)
    if options.chart:
        draw(results, machine(), options.chart)


if __name__ == "__main__":
    main()
