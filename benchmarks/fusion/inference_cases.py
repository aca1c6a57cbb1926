"""Whole models to serve, each as a module that takes tensors in order and returns one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import networks
from benchmarks.model_cases import CALIBRATION, JUDGED, for_images, windows

Inputs = tuple[Tensor, ...]


class FirstResult(torch.nn.Module):
    """Gives a transformers model a plain signature, which every exporter takes."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def divergence(actual: Tensor, expected: Tensor) -> float:
    p, q = expected.log_softmax(-1), actual.log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


@dataclass(frozen=True)
class Case:
    """`data` gives batches for a text of model_cases, and `timed` cuts the first to each shape.

    A convolutional network is quantized statically by the peers, and any other model dynamically.
    With `both_forms`, either may be the faster, so ONNX Runtime and torchq each run both.
    """

    load: Callable[[], torch.nn.Module]
    data: Callable[[str], list[Inputs]]
    timed: dict[str, Callable[[Tensor], Tensor]]
    error: Callable[[Tensor, Tensor], float]
    is_convolutional: bool = False
    both_forms: bool = False


def images(text: str) -> list[Inputs]:
    crops = torch.cat([batch["pixel_values"] for batch in for_images("", text, 0)])
    return [(batch,) for batch in crops.split(8)]


def sentences(name: str, text: str, length: int = 128) -> list[Inputs]:
    batches = windows(name, text, 2, 1024).view(2, -1, length)
    return [(tokens, torch.ones_like(tokens)) for tokens in batches]


def sound(text: str) -> Tensor:
    """Five seconds of gliding, fading tones. The repository holds no recording."""
    random = torch.Generator().manual_seed(len(text))
    time = torch.arange(80_000) / 16_000
    pitch, glide, beat = torch.rand(3, 40, 1, generator=random)
    tones = (2e4 * pitch**2 * time + 30 * (6 * glide * time).sin()).sin()
    wave = (tones * (20 * beat * time).sin().relu()).sum(0, keepdim=True)
    return wave / wave.std()


def spectrogram(text: str) -> list[Inputs]:
    extractor = transformers.WhisperFeatureExtractor()
    features = extractor(sound(text)[0] / 10, sampling_rate=16_000, return_tensors="pt")
    return [(features.input_features,)]


def pretrained(name: str, loader: Any = transformers.AutoModel) -> torch.nn.Module:
    model = loader.from_pretrained(name, dtype=torch.float32)
    return FirstResult(model.encoder if "whisper" in name else model).eval()


def untrained(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    """An image classifier with seeded random weights, whose activations keep a usual size.

    transformers' initial values make them vanish, and denormal floats are slow.
    """
    torch.manual_seed(0)
    model = FirstResult(transformers.AutoModelForImageClassification.from_config(config))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            module.reset_parameters()
    torch.optim.swa_utils.update_bn(images(CALIBRATION)[:1], model)
    return model.eval()


class Denoiser(torch.nn.Module):
    """One step of a model of diffusers, with seeded random weights and a fixed condition."""

    def __init__(self, name: str) -> None:
        import diffusers

        super().__init__()
        torch.manual_seed(0)
        if name == "unet":
            self.model = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
            condition = torch.randn(1, 77, 768)
        else:
            sizes = {"num_attention_heads": 6, "attention_head_dim": 64, "num_layers": 12}
            self.model, condition = diffusers.DiTTransformer2DModel(**sizes), torch.tensor([7])
        self.time, self.condition = map(torch.nn.Buffer, (torch.tensor([500]), condition))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, self.time, self.condition).sample


def denoiser(name: str, side: int) -> Case:
    def latents(text: str) -> list[Inputs]:
        random = torch.Generator().manual_seed(len(text))
        return [(torch.randn(1, 4, side, side, generator=random),)]

    return Case(partial(Denoiser, name), latents, ONE, relative_error)


def classifier(load: Callable[[], torch.nn.Module], error: Callable[..., float]) -> Case:
    return Case(load, lambda text: images(text)[:2], ONE_AND_EIGHT, error, both_forms=True)


def encoder(name: str) -> Case:
    shapes = {"1x16": lambda x: x[:1, :16], "1x128": lambda x: x[:1], "8x128": lambda x: x}
    return Case(partial(pretrained, name), partial(sentences, name), shapes, relative_error)


ONE = {"1": lambda x: x[:1]}
ONE_AND_EIGHT = ONE | {"8": lambda x: x}
MODERNBERT = "answerdotai/ModernBERT-base"
SWIN_T = "microsoft/swin-tiny-patch4-window7-224"
CONVNEXT_T = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=1.0)
EFFICIENTNET_B0 = transformers.EfficientNetConfig(
    num_labels=1000, image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
)
CASES = {
    "resnet-18": Case(networks.resnet18, images, ONE_AND_EIGHT, divergence, True),
    "resnet-50": Case(networks.resnet50, images, ONE_AND_EIGHT, divergence, True),
    "mobilenet-v2": Case(networks.mobilenet_v2, images, ONE_AND_EIGHT, divergence, True),
    "minilm": encoder("sentence-transformers/all-MiniLM-L6-v2"),
    "bert": encoder("google-bert/bert-base-uncased"),
    "vit": Case(
        partial(pretrained, "google/vit-base-patch16-224", transformers.ViTForImageClassification),
        lambda text: images(text)[:2],
        ONE,
        divergence,
    ),
    "whisper-tiny": Case(
        partial(pretrained, "openai/whisper-tiny"), spectrogram, ONE, relative_error
    ),
    "wav2vec2": Case(
        partial(pretrained, "facebook/wav2vec2-base-960h"),
        lambda text: [(sound(text),)],
        ONE,
        relative_error,
    ),
    "modernbert": Case(
        partial(pretrained, MODERNBERT),
        partial(sentences, MODERNBERT, length=512),
        {"4x128": lambda x: x[0].view(4, 128), "1x512": lambda x: x[:1]},
        relative_error,
    ),
    "convnext-t": classifier(partial(untrained, CONVNEXT_T), relative_error),
    "efficientnet-b0": classifier(partial(untrained, EFFICIENTNET_B0), relative_error),
    "swin-t": classifier(
        partial(pretrained, SWIN_T, transformers.SwinForImageClassification), divergence
    ),
    "sd-unet": denoiser("unet", 64),
    "dit-s": denoiser("dit", 32),
}
TEXTS = {"judged": JUDGED, "calibration": CALIBRATION}
