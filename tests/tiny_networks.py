"""Small convolutional networks and encoders, with the patterns of real ones."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import torchq


def normalized(inputs, outputs, size, stride=1, groups=1):
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias, std=0.3)
    norm.running_mean.normal_(std=0.1), norm.running_var.uniform_(0.2, 1)
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, norm)


class Network(nn.Module):
    """A stem, a residual block with a strided shortcut, a plain one, and an inverted one."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normalized(3, 24, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.first, self.second = normalized(24, 40, 3, 2), normalized(40, 40, 3)
        self.shortcut, self.third = normalized(24, 40, 1, 2), normalized(40, 40, 3)
        widen, each = normalized(40, 80, 1), normalized(80, 80, 3, groups=80)
        self.inverted = nn.Sequential(
            widen, nn.ReLU6(True), each, nn.ReLU6(), normalized(80, 40, 1)
        )
        self.last, self.dropout, self.head = normalized(40, 32, 1), nn.Dropout(), nn.Linear(32, 10)

    def forward(self, x):
        x = self.stem(x)
        y = self.second(self.first(x).relu_())
        y += self.shortcut(x)
        x = y.relu_()
        x = (self.third(x) + x).relu()
        x = self.last(x + self.inverted(x)).relu()
        return self.head(self.dropout(x.mean((2, 3))))


class PooledBranch(nn.Module):
    """Adds a value to what comes of its pool, which has none of its low values."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        y = self.first(x)
        return self.second(nn.functional.max_pool2d(y, 3, 1, 1)) + y


class Attention(nn.Module):
    def __init__(self, width, heads, is_causal=False):
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, memory=None, mask=None):
        def split(rows):
            return rows.view(*rows.shape[:2], self.heads, -1).transpose(1, 2)

        memory = x if memory is None else memory
        q, k, v = split(self.q(x)), split(self.k(memory)), split(self.v(memory))
        heads = scaled_dot_product_attention(q, k, v, mask, is_causal=self.is_causal)
        return self.out(heads.transpose(1, 2).reshape(x.shape))


def images(batch=2, height=48, width=40):
    return torch.randn(batch, 3, height, width)


def quantized(model, recipe, *example):
    batches = [example] if torchq.Recipe.of(recipe)._static else None
    return torchq.quantize_model(model.eval(), recipe, calibration=batches)
