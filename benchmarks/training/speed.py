"""The time that fake quantization adds to a training step, beside torch.ao's."""

import argparse
import copy
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.ao import quantization as ao

import torchq
from benchmarks.ops.cpu import machine
from benchmarks.timing import race

STATIC = torchq.Recipe(torchq.Weights("int8"), torchq.Activations(static="minmax"))


def convolutional() -> tuple[nn.Module, Tensor]:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10)), torch.randn(16, 3, 32, 32)


class Block(nn.Module):
    """Of plain linear layers, because torch.ao passes over nn.MultiheadAttention's projections."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        hidden = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer() -> tuple[nn.Module, Tensor]:
    return nn.Sequential(Block(256), Block(256)), torch.randn(8, 64, 256)


def by_torch(source: nn.Module) -> nn.Module:
    """Its default for x86: fused moving averages, on int8 weights and on each layer's output."""
    model = copy.deepcopy(source)
    starts = [i for i, layer in enumerate(model) if isinstance(layer, nn.Conv2d)]
    if starts:
        model = ao.fuse_modules_qat(model, [[str(i), str(i + 1), str(i + 2)] for i in starts])
    model.qconfig = ao.get_default_qat_qconfig("x86")
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.qconfig = None
    return ao.prepare_qat(model)


def in_torchs_places(source: nn.Module, rounds: bool) -> nn.Module:
    """torch.ao's model, with each of its fake quantizers exchanged for ours, or taken out."""
    model = by_torch(source)
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, ao.FakeQuantizeBase):
                options = {"qtype": "uint8", "symmetric": False}
                if name == "weight_fake_quant":
                    options = {"axis": 0, "example": module.weight}
                ours = torchq.nn.FakeQuantize(scales="average", **options)
                setattr(module, name, ours if rounds else nn.Identity())
    return model


def step_of(model: nn.Module, x: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=30, help="least time spent on a model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(machine())
    for build in (convolutional, transformer):
        source, x = build()
        recipes = {"int8": "int8", "int8, static": STATIC, "int4": "int4"}
        models = {"float": source, "torch.ao": by_torch(source)}
        models |= {n: torchq.prepare_qat(copy.deepcopy(source), r) for n, r in recipes.items()}
        models["in torch.ao's places"] = in_torchs_places(source, True)
        models["its folding alone"] = in_torchs_places(source, False)
        times = race({name: step_of(model, x) for name, model in models.items()}, options.seconds)
        plain = times.pop("float")
        print(f"{build.__name__}: a float step takes {plain * 1e3:.1f} ms")
        for name, seconds in times.items():
            share = (seconds - plain) / (times["torch.ao"] - plain)
            print(f"  {name:<22} adds {(seconds - plain) * 1e3:5.1f} ms, {share:.2f} of torch.ao's")


if __name__ == "__main__":
    main()
