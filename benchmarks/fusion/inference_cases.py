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
    """`data` gives batches for a text of model_cases, and `timed` cuts the first to each shape."""

    load: Callable[[], torch.nn.Module]
    data: Callable[[str], list[Inputs]]
    timed: dict[str, Callable[[Tensor], Tensor]]
    error: Callable[[Tensor, Tensor], float]
    is_convolutional: bool = False


def images(text: str) -> list[Inputs]:
    crops = torch.cat([batch["pixel_values"] for batch in for_images("", text, 0)])
    return [(batch,) for batch in crops.split(8)]


def sentences(name: str, text: str) -> list[Inputs]:
    batches = windows(name, text, 16, 128).view(2, 8, 128)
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


def encoder(name: str) -> Case:
    shapes = {"1x16": lambda x: x[:1, :16], "1x128": lambda x: x[:1], "8x128": lambda x: x}
    return Case(partial(pretrained, name), partial(sentences, name), shapes, relative_error)


ONE = {"1": lambda x: x[:1]}
ONE_AND_EIGHT = ONE | {"8": lambda x: x}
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
}
TEXTS = {"judged": JUDGED, "calibration": CALIBRATION}
