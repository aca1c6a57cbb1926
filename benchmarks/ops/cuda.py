"""Each op on a GPU, as a share of a device copy's bandwidth, beside its peers."""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchq
from benchmarks.ops import peers
from benchmarks.ops.cases import Case, formats, learnable, relatives_of_quantize
from benchmarks.timing import race

ops = torch.ops.torchq
SHAPE = (16384, 8192)


def cases(x: Tensor) -> Iterator[Case]:
    size = x.element_size()
    scale, zero_point = x.new_tensor(0.02, dtype=torch.float32), x.new_tensor(3, dtype=torch.int8)
    codes = ops.quantize(x, scale, zero_point)
    per_tensor = partial(torch.quantize_per_tensor, x, 0.02, 3, torch.qint8)
    in_float32 = x.dtype == torch.float32  # torch's quantizers take nothing else
    yield Case(
        "quantize",
        partial(ops.quantize, x, scale, zero_point),
        {"torch": per_tensor} if in_float32 else {},
        size + 1,
    )
    for axis, name in enumerate(["per channel", "channels innermost"]):
        scales = torch.rand(x.shape[axis], device="cuda") * 0.02 + 0.01
        zero_points = torch.randint_like(scales, -5, 5, dtype=torch.int64)
        per_channel = partial(
            torch.quantize_per_channel, x, scales.double(), zero_points, axis, torch.qint8
        )
        yield Case(
            f"quantize, {name}",
            partial(ops.quantize, x, scales, zero_points, "int8", axis),
            {"torch": per_channel} if in_float32 else {},
            size + 1,
        )
        yield learnable(f"learnable, {name}", x, scales, zero_points.float(), axis)
    yield Case(
        "fake_quantize",
        partial(ops.fake_quantize, x, scale, zero_point),
        {"torch": partial(torch.fake_quantize_per_tensor_affine, x, 0.02, 3, -128, 127)},
        2 * size,
    )
    yield Case(
        "dequantize",
        partial(ops.dequantize, codes, scale, zero_point, dtype=x.dtype),
        {"torch": per_tensor().dequantize} if in_float32 else {},
        size + 1,
    )
    yield Case("choose_qparams", partial(ops.choose_qparams, x), {}, size)
    yield Case(
        "dynamic int8 per row",
        partial(ops.quantize_dynamic, x, "int8", None, -1),
        {"torch.compile": peers.compiled(peers.dynamic_int8_per_row, x)},
        size + 1,
    )
    int4 = partial(torchq.quantize, x, qtype="int4", block_size=128)
    int4_bytes = size + int4().nbytes / x.numel()
    yield Case(
        "dynamic packed int4, groups of 128",
        int4,
        {"torch.compile": peers.compiled(peers.dynamic_packed_int4, x, 128)},
        int4_bytes,
    )
    yield Case("dequantize packed int4", int4().dequantize, {}, int4_bytes)
    yield from formats(x)
    if in_float32:
        yield from relatives_of_quantize(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="least time spent on a case")
    parser.add_argument("--shape", type=int, nargs=2, default=SHAPE)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*deprecated")
    timed = partial(race, seconds=options.seconds, wait=torch.cuda.synchronize)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, shape {options.shape}")

    source = torch.randn(options.shape, device="cuda")
    copy = partial(torch.empty_like(source).copy_, source)
    for dtype in (torch.float32, torch.bfloat16):
        print(f"{dtype!s:<36}{'µs':>8}{'GB/s':>8}{'of copy':>9}  peer")
        for case in cases(source.to(dtype)):
            times = timed({"torchq": case.ours, **case.peers, "copy": copy})
            rates = {name: case.bytes_per_element * source.numel() / t for name, t in times.items()}
            ceiling = 2 * source.nbytes / times["copy"]
            print(
                f"{case.name:<36}{times['torchq'] * 1e6:>8.1f}{rates['torchq'] / 1e9:>8.0f}"
                f"{rates['torchq'] / ceiling:>9.1%}",
                *(f" {peer} {rates[peer] / ceiling:.0%}" for peer in case.peers),
                flush=True,
            )

    x, scale = torch.randn(1024, device="cuda"), torch.tensor(0.02, device="cuda")
    times = timed({"torchq": lambda: ops.quantize(x, scale), "relu": lambda: torch.relu(x)})
    ratio = times["torchq"] / times["relu"]
    print(f"1,024 elements: {times['torchq'] * 1e6:.1f} µs, {ratio:.2f}x as long as torch.relu")


if __name__ == "__main__":
    main()
