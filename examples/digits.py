"""Trains a digit classifier with 2-bit weights, exports it, and times the ops."""

import argparse
import copy
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

import torchq
from benchmarks.timing import race
from examples.digits_task import accuracy, network, split_digits, train


def export_models(folder: Path) -> list[Path]:
    torch.manual_seed(0)
    images, _, labels, _ = split_digits()
    train(plain := network(), images, labels)
    quantized = torchq.prepare_qat(copy.deepcopy(plain), "int2")
    train(quantized, images, labels, epochs=10)
    torchq.convert(quantized)

    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / "float32.pt", folder / "int2.pt"]
    for model, path in zip((plain, quantized), paths, strict=True):
        torch.jit.script(model).save(path)
    return paths


def evaluate(paths: list[Path]) -> None:
    _, images, _, labels = split_digits()
    print(f"{'weights':<15}{'accuracy':>9}{'file':>10}")
    for path in paths:
        score = accuracy(torch.jit.load(path), images, labels)
        print(f"{path.stem:<15}{score:>9.1%}{path.stat().st_size / 1000:>7.0f} kB")


def compare_speed() -> None:
    ops, x = torch.ops.torchq, torch.randn(4096, 4096)
    scale, zero_point = torch.tensor(0.02), torch.tensor(0)
    codes, theirs = (
        ops.quantize(x, scale),
        partial(torch.quantize_per_tensor, x, 0.02, 0, torch.qint8),
    )
    contests = {
        "quantize": (partial(ops.quantize, x, scale), theirs),
        "dequantize": (partial(ops.dequantize, codes, scale), theirs().dequantize),
        "fake_quantize": (
            partial(ops.fake_quantize, x, scale, zero_point),
            partial(torch.fake_quantize_per_tensor_affine, x, 0.02, 0, -128, 127),
        ),
    }
    print(f"\n4096x4096 float32, {torchq.cpu_isa()} kernels, {torch.get_num_threads()} threads")
    print(f"{'':<15}{'torchq':>9}{'torch':>10}")
    for name, contenders in contests.items():
        ours, peer = race(dict(zip(("torchq", "torch"), contenders, strict=True)), 0.3).values()
        print(f"{name:<15}{ours * 1e3:>6.1f} ms{peer * 1e3:>7.1f} ms{peer / ours:>7.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/digits"), help="folder for models")
    parser.add_argument("--evaluate", type=Path, nargs="+", help="only score these saved models")
    options = parser.parse_args()
    if not hasattr(torch.jit, "script"):
        sys.exit(f"torch {torch.__version__} has no TorchScript; `make demo` installs one that has")
    warnings.filterwarnings("ignore", ".*deprecated")
    if options.evaluate:
        return evaluate(options.evaluate)
    print(
        "Training on scikit-learn's digits, in float32 and then with 2-bit weights...", flush=True
    )
    paths = export_models(options.out)
    print(f"\nTorchScript files in {options.out}, loaded by a new process:", flush=True)
    subprocess.run([sys.executable, "-m", "examples.digits", "--evaluate", *paths], check=True)
    compare_speed()


if __name__ == "__main__":
    main()
