"""Trains a digit classifier through the ops, and exports it with integer weights."""

import argparse
import copy
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional

import torchq
from benchmarks.timing import race


class QuantizedLinear(nn.Module):
    """Int8 weights and uint8 inputs, both with learned scales.

    Scales are learned as logarithms, which keeps them positive.
    """

    def __init__(self, linear: nn.Linear, sample: Tensor) -> None:
        super().__init__()
        weight_scale, _ = torch.ops.torchq.choose_qparams(linear.weight, axis=0)
        input_scale, _ = torch.ops.torchq.choose_qparams(sample, "uint8", symmetric=False)
        self.weight, self.bias = linear.weight, linear.bias
        self.log_weight_scale = nn.Parameter(weight_scale.log())
        self.log_input_scale = nn.Parameter(input_scale.log())

    def forward(self, x: Tensor) -> Tensor:
        input_scale, weight_scale = self.log_input_scale.exp(), self.log_weight_scale.exp()
        codes = torch.ops.torchq.quantize(x, input_scale, qtype="uint8")
        x = torch.ops.torchq.dequantize(codes, input_scale)
        codes = self.weight
        if codes.is_floating_point():
            codes = torch.ops.torchq.quantize(codes, weight_scale, axis=0)
        weight = torch.ops.torchq.dequantize(codes, weight_scale, axis=0)
        return functional.linear(x, weight, self.bias)

    @torch.no_grad()
    def freeze(self) -> None:
        """Replaces the weights by their codes, which are integers when autograd isn't recording."""
        codes = torch.ops.torchq.quantize(self.weight, self.log_weight_scale.exp(), axis=0)
        self.weight = nn.Parameter(codes, requires_grad=False)


def split_digits() -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, random_state=0, stratify=labels)
    return [torch.from_numpy(part) for part in parts]


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(30):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def export_models(folder: Path) -> list[Path]:
    torch.manual_seed(0)
    images, _, labels, _ = split_digits()
    plain = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    quantized = copy.deepcopy(plain)
    train(plain, images, labels)
    with torch.no_grad():
        for index in (0, 2, 4):
            # The trained float model shows how large weights and activations will grow.
            layer = QuantizedLinear(plain[index], plain[:index](images))
            layer.weight, layer.bias = quantized[index].weight, quantized[index].bias
            quantized[index] = layer
    train(quantized, images, labels)
    for layer in quantized[::2]:
        layer.freeze()

    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / "float32.pt", folder / "int8.pt"]
    for model, path in zip((plain, quantized), paths, strict=True):
        torch.jit.script(model).save(path)
    return paths


@torch.no_grad()
def evaluate(paths: list[Path]) -> None:
    _, images, _, labels = split_digits()
    print(f"{'weights':<15}{'accuracy':>9}{'file':>10}")
    for path in paths:
        model = torch.jit.load(path)
        accuracy = (model(images).argmax(1) == labels).float().mean()
        dtype = model.state_dict()["0.weight"].dtype
        print(f"{dtype!s:<15}{accuracy:>9.1%}{path.stat().st_size / 1000:>7.0f} kB")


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
    print("Training on scikit-learn's digits, in float32 and through torchq's ops...", flush=True)
    paths = export_models(options.out)
    print(f"\nTorchScript files in {options.out}, loaded by a new process:", flush=True)
    subprocess.run([sys.executable, "-m", "examples.digits", "--evaluate", *paths], check=True)
    compare_speed()


if __name__ == "__main__":
    main()
