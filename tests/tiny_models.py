"""Small models, with every kind of layer that quantize_model covers."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

QUANTIZED = torchq.nn.Linear, torchq.nn.Embedding, torchq.nn.Conv1d, torchq.nn.Conv2d
PRESETS = ["int8", "int4", "int2", "fp8", "nf4", "mxfp8", "mxfp4", "nvfp4"]
RECIPES = {name: name for name in PRESETS} | {
    "static": Recipe(Weights("uint8"), Activations(static="minmax"))
}


class LanguageModel(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding = nn.Embedding(50, 64, padding_idx=0)
        self.blocks = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
        self.head = nn.Linear(64, 50, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        else:
            self.get_output_embeddings = lambda: self.head

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


class Mixed(nn.Module):
    """The saved checkpoints are of this model at its default width, so it must not change."""

    def __init__(self, width=16):
        super().__init__()
        self.embedding = nn.Embedding(10, width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.line = nn.Conv1d(width, 2 * width, 5, padding=2)
        self.plane = nn.Conv2d(2, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.narrow = nn.Linear(4 * width, width)
        self.head = nn.Linear(width, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("gain", torch.linspace(1, 2, width), persistent=False)
        self.eval()

    def forward(self, tokens):
        x = self.embedding(tokens) * self.gain
        x = x + self.attention(x, x, x, need_weights=False)[0]
        planes = self.line(x.transpose(1, 2)).unflatten(1, (2, -1))
        return self.head(self.narrow(self.norm(self.plane(planes)).flatten(1, 2).transpose(1, 2)))


def tokens(rows=2, device="cpu"):
    return (torch.arange(rows * 7, device=device) * 3 % 10).view(rows, 7)


def quantized_mixed(recipe, width=16):
    if recipe == "folded":
        return torchq.convert(torchq.prepare_qat(Mixed(width), "int4"))
    batches = [tokens(8)] if recipe == "static" else None
    return torchq.quantize_model(Mixed(width), RECIPES[recipe], calibration=batches)


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, QUANTIZED)]


def snapshot(model):
    """Equal only if the model has the same classes, tensor objects and values."""
    tensors = [*model.parameters(), *model.buffers()]
    values = [(id(t), t.dtype, None if t.is_meta else t.tolist()) for t in tensors]
    return [(name, type(m), m.training) for name, m in model.named_modules()], values


def relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def rewrite_checkpoint(path, change):
    """Lets `change` edit the file's tensors and the fields of its metadata.

    It is written without checksums, as format 2 was, so that other checks must find the change.
    """
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()["torchq"])
    fields["format"] = 2
    del fields["checksum"], fields["checksums"]
    change(tensors, fields)
    save_file(tensors, path, {"torchq": json.dumps(fields)})
