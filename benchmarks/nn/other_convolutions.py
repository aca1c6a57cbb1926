"""3-D and transposed convolutions beside the float layers that they were made from."""

import argparse
import copy
from functools import partial

import torch
from torch.nn import Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d

import torchq
from benchmarks.ops.cpu import machine
from benchmarks.timing import race

# Each case's layer, and the shapes of its inputs.
CASES = {
    "video stem": (
        partial(Conv3d, 3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)),
        [(1, 3, 8, 112, 112)],
    ),
    "video 64": (partial(Conv3d, 64, 64, 3, padding=1), [(1, 64, 4, 14, 14), (1, 64, 8, 56, 56)]),
    "video 512": (partial(Conv3d, 512, 512, 3, padding=1), [(1, 512, 2, 7, 7), (4, 512, 4, 7, 7)]),
    "video depthwise": (partial(Conv3d, 96, 96, 3, padding=1, groups=96), [(1, 96, 8, 28, 28)]),
    "ViT patches": (
        partial(Conv3d, 3, 768, (2, 16, 16), (2, 16, 16)),
        [(1, 3, 2, 64, 64), (1, 3, 16, 224, 224)],
    ),
    "Qwen-VL patches": (
        partial(Conv3d, 3, 1280, (2, 14, 14), (2, 14, 14), bias=False),
        [(16, 3, 2, 14, 14), (1024, 3, 2, 14, 14)],
    ),
    "U-Net 1024": (partial(ConvTranspose2d, 1024, 512, 2, 2), [(1, 1024, 4, 4), (1, 1024, 32, 32)]),
    "U-Net 128": (partial(ConvTranspose2d, 128, 64, 2, 2), [(1, 128, 16, 16), (1, 128, 256, 256)]),
    "U-Net 3-D": (
        partial(ConvTranspose3d, 128, 64, 2, 2),
        [(1, 128, 4, 4, 4), (1, 128, 24, 24, 24)],
    ),
    "SAM 256": (partial(ConvTranspose2d, 256, 64, 2, 2), [(1, 256, 64, 64)]),
    "SAM 64": (partial(ConvTranspose2d, 64, 32, 2, 2), [(1, 64, 128, 128)]),
    "DCGAN first": (partial(ConvTranspose2d, 100, 512, 4), [(1, 100, 1, 1), (64, 100, 1, 1)]),
    "DCGAN 512": (partial(ConvTranspose2d, 512, 256, 4, 2, 1), [(1, 512, 4, 4), (64, 512, 4, 4)]),
    "DCGAN 128": (
        partial(ConvTranspose2d, 128, 64, 4, 2, 1),
        [(1, 128, 16, 16), (64, 128, 16, 16)],
    ),
    "DCGAN last": (partial(ConvTranspose2d, 64, 3, 4, 2, 1), [(1, 64, 32, 32), (64, 64, 32, 32)]),
    "HiFi-GAN 512": (partial(ConvTranspose1d, 512, 256, 16, 8, 4), [(1, 512, 8), (1, 512, 400)]),
    "HiFi-GAN 64": (partial(ConvTranspose1d, 64, 32, 4, 2, 1), [(1, 64, 1024), (1, 64, 51200)]),
    "EnCodec 256": (partial(ConvTranspose1d, 256, 128, 10, 5), [(1, 256, 8), (1, 256, 3000)]),
    "waveform": (partial(ConvTranspose1d, 512, 1, 16, 8), [(1, 512, 100), (1, 512, 4000)]),
}


def measure(name: str, options: argparse.Namespace) -> None:
    make, shapes = CASES[name]
    layers = {"float": make()}
    for recipe in options.recipes:
        layers[recipe] = torchq.quantize_model(copy.deepcopy(layers["float"]), recipe)
    for shape in shapes:
        x = torch.randn(shape)
        if options.channels_last:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        times = race({who: partial(layer, x) for who, layer in layers.items()}, options.seconds)
        ratios = "".join(f"{times['float'] / times[recipe]:>8.2f}x" for recipe in options.recipes)
        size = "x".join(map(str, shape))
        print(f"{name:<17}{size:<17}{times['float'] * 1e6:>10.0f}{ratios}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="least time spent on a case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--recipes", nargs="+", default=["int8", "int4", "nf4"])
    parser.add_argument("--channels-last", action="store_true", help="lay the inputs out so")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    print(machine())
    print(f"{'':<17}{'input':<17}{'float µs':>10}" + "".join(f"{r:>9}" for r in options.recipes))
    for name in CASES:
        if options.only in name:
            measure(name, options)


if __name__ == "__main__":
    main()
