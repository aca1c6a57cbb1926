"""ResNet and MobileNetV2, written as torchvision writes them, with timm's pretrained weights."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn


def convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Residual(nn.Module):
    """Two convolutions, or three if the block is a bottleneck."""

    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if is_bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, width, 3)]
        if is_bottleneck:
            shapes = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        self.depth = len(shapes)
        for number, shape in enumerate(shapes, 1):
            self.add_module(f"conv{number}", convolution(*shape))
            self.add_module(f"bn{number}", nn.BatchNorm2d(shape[1]))
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride != 1 or inputs != self.outputs:
            shortcut = convolution(inputs, self.outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = x
        for number in range(1, self.depth + 1):
            out = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(out))
            if number < self.depth:
                out = self.relu(out)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, depths: list[int], is_bottleneck: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                stride = 2 if stage and not index else 1
                blocks.append(Residual(channels, 64 << stage, stride, is_bottleneck))
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(channels, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


def normalized(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = convolution(inputs, outputs, size, stride, groups)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.has_shortcut = stride == 1 and inputs == outputs
        self.conv = nn.Sequential(
            *([normalized(inputs, hidden, 1)] if expansion != 1 else []),
            normalized(hidden, hidden, 3, stride, groups=hidden),
            convolution(hidden, outputs, 1),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.has_shortcut else self.conv(x)


class MobileNetV2(nn.Module):
    # Each stage's expansion, channels, blocks and stride.
    STAGES = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )

    def __init__(self) -> None:
        super().__init__()
        layers, channels = [normalized(3, 32, 3, 2)], 32
        for expansion, outputs, blocks, stride in self.STAGES:
            for index in range(blocks):
                layers.append(
                    InvertedResidual(channels, outputs, 1 if index else stride, expansion)
                )
                channels = outputs
        self.features = nn.Sequential(*layers, normalized(channels, 1280, 1))
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, x: Tensor) -> Tensor:
        pooled = nn.functional.adaptive_avg_pool2d(self.features(x), (1, 1))
        return self.classifier(torch.flatten(pooled, 1))


def pretrained_tensors(name: str) -> dict[str, Tensor]:
    return load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))


def resnet(name: str, depths: list[int], is_bottleneck: bool) -> nn.Module:
    model = ResNet(depths, is_bottleneck)
    model.load_state_dict(pretrained_tensors(name))
    return model.eval()


def resnet18() -> nn.Module:
    return resnet("resnet18.a1_in1k", [2, 2, 2, 2], is_bottleneck=False)


def resnet50() -> nn.Module:
    return resnet("resnet50.a1_in1k", [3, 4, 6, 3], is_bottleneck=True)


def mobilenet_v2() -> nn.Module:
    """timm gives the same layers other names."""
    model = MobileNetV2()
    names = [
        ("conv_stem", "bn1"),
        ("blocks.0.0.conv_dw", "blocks.0.0.bn1"),
        ("blocks.0.0.conv_pw", "blocks.0.0.bn2"),
    ]
    for stage, (_, _, blocks, _) in list(enumerate(model.STAGES))[1:]:
        for block in (f"blocks.{stage}.{index}" for index in range(blocks)):
            names += [
                (f"{block}.conv_{role}", f"{block}.bn{n}")
                for n, role in enumerate(("pw", "dw", "pwl"), 1)
            ]
    prefixes = [prefix for pair in names for prefix in pair] + ["conv_head", "bn2", "classifier"]
    layers = [layer for layer in model.modules() if hasattr(layer, "weight")]
    tensors = pretrained_tensors("mobilenetv2_100.ra_in1k")
    for layer, prefix in zip(layers, prefixes, strict=True):
        layer.load_state_dict({name: tensors[f"{prefix}.{name}"] for name in layer.state_dict()})
    return model.eval()
