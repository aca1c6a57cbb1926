"""Pretrained models, each with data to judge it on and other data to calibrate it on."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import networks

Batch = dict[str, Tensor]


def prose(*texts: str) -> str:
    return " ".join(" ".join(texts).split())


JUDGED = prose(topics["objects"], topics["execmodel"], topics["types"])
CALIBRATION = prose(topics["formatstrings"], topics["compound"])


def off_topic() -> str:
    """scikit-learn's descriptions of its data sets."""
    pages = sorted(files("sklearn.datasets.descr").iterdir(), key=lambda page: page.name)
    return prose(*(page.read_text() for page in pages if page.name.endswith(".rst")))


def windows(name: str, text: str, count: int, size: int = 512) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return torch.tensor(tokens[: count * size]).view(count, 1, size)


def for_decoder(name: str, text: str, count: int) -> list[Batch]:
    return [{"input_ids": window} for window in windows(name, text, count)]


def for_encoder_and_decoder(name: str, text: str, count: int) -> list[Batch]:
    """The decoder continues what the encoder read."""
    halves = windows(name, text, 2 * count, 256)
    return [{"input_ids": h[:, :192], "labels": h[:, 192:].contiguous()} for h in halves]


def for_encoder(name: str, text: str, count: int) -> list[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sentences = [sentence for sentence in text.split(". ") if 40 < len(sentence) < 400]
    return [dict(tokenizer(sentence, return_tensors="pt")) for sentence in sentences[: 32 * count]]


def for_images(name: str, text: str, count: int) -> list[Batch]:
    """Random crops of scikit-image's photographs, or for calibration of scikit-learn's."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    judged = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    photos = judged if text is JUDGED else load_sample_images().images
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    random, batches = torch.Generator().manual_seed(0), []
    for i in range(64):
        photo = (torch.tensor(photos[i % len(photos)]) / 255 - mean) / deviation
        side = int(min(photo.shape[:2]) * (0.5 + torch.rand((), generator=random) / 2))
        top, left = (
            int(torch.randint(n - side + 1, (), generator=random)) for n in photo.shape[:2]
        )
        crop = photo[top : top + side, left : left + side].permute(2, 0, 1)[None]
        resized = torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True)
        batches.append({"pixel_values": resized.contiguous()})
    return batches


def divergence(actual: Any, expected: Any) -> Tensor:
    p, q = (output.logits.log_softmax(-1) for output in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).mean()


def cosine_distance(actual: Any, expected: Any) -> Tensor:
    pooled = (output.last_hidden_state.mean(1) for output in (actual, expected))
    return 1 - torch.cosine_similarity(*pooled).mean()


class TimmNetwork(torch.nn.Module):
    """One of `networks`, loaded and called as those of transformers are."""

    @staticmethod
    def from_pretrained(name: str, dtype: torch.dtype) -> "TimmNetwork":
        model = TimmNetwork()
        model.network = getattr(networks, name.removeprefix("timm/"))()
        return model.to(dtype).eval()

    def forward(self, pixel_values: Tensor) -> Any:
        return SimpleNamespace(logits=self.network(pixel_values))


@dataclass(frozen=True)
class Case:
    name: str
    loader: Any
    batches: Callable[[str, str, int], list[Batch]]
    distance: Callable[[Any, Any], Tensor] = divergence

    def load(self, dtype: torch.dtype = torch.float32) -> Any:
        return self.loader.from_pretrained(self.name, dtype=dtype)


CASES = {
    "smollm2": Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, for_decoder
    ),
    "smollm2-360m": Case(
        "HuggingFaceTB/SmolLM2-360M-Instruct", transformers.AutoModelForCausalLM, for_decoder
    ),
    "smollm2-1.7b": Case(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", transformers.AutoModelForCausalLM, for_decoder
    ),
    "gpt2": Case("openai-community/gpt2", transformers.AutoModelForCausalLM, for_decoder),
    "distilbert": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
        for_encoder,
    ),
    "minilm": Case(
        "sentence-transformers/all-MiniLM-L6-v2",
        transformers.AutoModel,
        for_encoder,
        cosine_distance,
    ),
    "flan-t5": Case(
        "google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, for_encoder_and_decoder
    ),
    "resnet-18": Case("timm/resnet18", TimmNetwork, for_images),
    "timm-resnet-50": Case("timm/resnet50", TimmNetwork, for_images),
    "mobilenet-v2": Case("timm/mobilenet_v2", TimmNetwork, for_images),
    "resnet-50": Case(
        "microsoft/resnet-50", transformers.AutoModelForImageClassification, for_images
    ),
}
