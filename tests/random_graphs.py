"""Models made of random expressions, and their comparison with a fused copy.

In an expression, {a} and {b} are earlier results. {w} is a constant of a's width, {matrix} one with
that many rows, and {layer} and {floating} are new linear layers. `x` and `mask` are the inputs.
"""

import itertools
import math
import random
import string
from dataclasses import replace

import torch
from support import reseed
from torch import nn
from torch.nn import functional as F

import torchq

WIDTH = 12
# No input is rounded after the first layer, so results agree to float32's precision.
FLOATING_INPUT = replace(torchq.Recipe.of("int8"), cpu_activations=None)


def expressions(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" ; ")]


# The engine runs each of these whole, on [batch, tokens, WIDTH].
ARITHMETIC = expressions("""
{a} + {b} ; 2 + {a} ; {a}.add({b}, alpha=0.5) ; torch.add(other={a}, input={b}, alpha=2)
{a} - {b} ; 1 - {a} ; torch.sub(other={a}, input={b}) ; torch.rsub({a}, {b}, alpha=3)
torch.subtract({a}, x2={w}) ; {a} * {b} ; -3 * {a} ; {a}.multiply({w}) ; {a} * True
{a} / 3 ; 2 / ({a}.abs() + 1) ; {a}.div({b}.abs() + 1, rounding_mode=None) ; -{a} ; {a}.negative()
{a} * {a}.shape[1] ** -0.5 ; {a} * mask[..., None] ; {a} + x ; {a} + x[:1] ; {a} - x[:, :1]
{a} + x[0] ; {a} * x.mean() ; {a} + {w}[0] ; {a} + torch.arange({a}.shape[-2])[:, None]
{a}.tanh().exp() ; ({a}.abs() + 1).log() ; ({a}.abs() + 1).sqrt() ; torch.rsqrt(input={a} ** 2 + 1)
{a}.erf() ; torch.special.erf({a}) ; torch.special.expit({a}) ; F.sigmoid({a}) ; F.silu({a})
F.hardswish({a}) ; F.hardsigmoid({a}) ; F.mish({a}) ; F.logsigmoid({a}) ; F.gelu({a})
F.gelu({a}, approximate="tanh") ; F.softplus({a}) ; F.softplus({a}, 2, 30) ; F.elu({a}, 0.7)
F.selu({a}) ; F.leaky_relu({a}, 0.2) ; F.prelu({a}, {w}[:1]) ; F.glu({a}) ; F.relu6({a} * 9)
{a}.relu() ; F.hardtanh({a}, -0.2, 0.3) ; {a}.clamp(-0.5) ; {a}.clip(max={b}) ; {a}.clamp(1, -1)
{a}.clamp_min(min=0.1) ; {a}.clamp_max({w}) ; torch.maximum({a}, {b}) ; torch.min({a}, {b})
{a}.max(other={w}) ; {a}.square() ; {a}.tanh() ** 5 ; {a}.pow(exponent=1) ; ({a}.abs() + 1) ** -2
({a}.abs() + 1) ** 0.5 ; ({a}.abs() + 1).reciprocal() ; torch.addcmul({a}, {b}, {w}, value=2)
{a}.addcmul(tensor2={b}, tensor1={a}) ; {a}.where({b} > 0.1, 2.0) ; torch.where({a} <= 0.1, 1, {b})
torch.where(other={a}, input={b}, condition={a} < {w}) ; {a}.masked_fill(mask[..., None], 3)
{a}.masked_fill(value=2, mask=({b} >= 0.1) & ~({a} > 0.3)) ; {a} * (({a} != 7) | ({b} == 7))
{a} > 0.2 ; {a}.relu().bool() ; ({a} > 0.1).long() * 3 - 1 ; ({a} > 0.1).float()
{a}.mul_(2) ; {a}.add_({w}) ; F.relu({a}, inplace=True) ; {a}.clamp_(max=0.5) ; {a}.sigmoid_()
{a}[..., 1:3].neg_() ; put({a}, (..., 0), 1.5)
put({a} * 2, (..., slice(0, None, 2)), {b}[..., 1::2])
({a} + 1).copy_({b}) ; ({a} + 1).fill_(value=2) ; {a}.clone().zero_() ; torch.ones_like({a})
torch.full_like({a}, 3) + {b} ; {a}.new_zeros(*{a}.shape[:-1], 5)
""")
SHAPING = expressions("""
{a}.clone() ; {a}.detach() ; {a}.contiguous() ; {a}.to(torch.float32, copy=True) ; {a}[..., 2:]
{a}[..., ::3] ; {a}[..., -1] ; {a}[:, None] ; {a}[..., None] ; {a}[:, : {a}.shape[1]]
{a}.narrow(-1, -4, 3) ; {a}.select(dim=-1, index=1) ; {a}.flatten(0, 1) ; {a}.flatten(-2)
{a}.reshape(-1, {a}.shape[-1]) ; {a}.reshape(shape=(*{a}.shape[:-1], 2, -1)) ; {a}.flatten()
{a}.unflatten(-1, (3, -1)) ; {a}.unflatten(-1, (2, -1)).transpose(1, 2) ; {a}.reshape_as(other={b})
{a}.unflatten(-1, (2, -1)).mT.flatten(-2) ; {a}.flatten(0, 1).reshape(x.shape[1], x.shape[0], -1)
{a}.unsqueeze(axis=1) ; {a}[:, None, ..., None].squeeze(axis=1) ; {a}[None, None].squeeze(0, 1)
{a}.mT ; {a}.movedim(-1, 0) ; {a}.swapaxes(-1, 1) ; {a}[..., None].expand(*{a}.shape, 2)
{a}[..., :1].expand_as({a}) ; {a}.flip(-1) ; {a}.roll(shifts=2, dims=-1) ; {a}.repeat(1, 1, 2)
{a}.repeat_interleave(2, dim=-1) ; {a}.index_select(-1, {w}.argsort()) ; {a}.chunk(2, axis=-1)[1]
{a}.split([1, {a}.shape[-1] - 1], -1)[1] ; {a}.tensor_split([2, 5], dim=-1)[1] ; {a}.unbind(-1)[1]
torch.cat([{a}[..., 99:], *{b}.split([0, {b}.shape[-1]], -1)], -1)
torch.cat([{a}, {b}], -1) ; torch.concatenate(({a}, x), axis=2) ; torch.stack([{a}, {b}], -1)
torch.stack(tensors=[{a}, {b}], dim=1) ; torch.cat([-{a}[..., 3:], {a}[..., :3]], -1)
torch.view_as_real(torch.view_as_complex(pairs({a})) * torch.view_as_complex(pairs(x[:1])))
""")
REDUCTIONS = expressions("""
{a}.sum(-1) ; torch.sum(input={a}, axis=-1, keepdims=True) ; {a}.mean([-1], True) ; {a}.mean(1)
{a}.sum(1, keepdim=True) ; {a} - {a}.mean((0, 1)) ; {a} * {a}.mean(1, keepdim=True).sigmoid()
{a}.pow(2).mean(-1, keepdim=True) ; ({a} * {a}).sum(-1) ; {a}.var(-1) ; {a}.var(-1, False, True)
({a} + {w}).std(dim=-1, correction=2) ; {a}.norm(dim=-1)
torch.linalg.vector_norm({a}, 2, -1, True)
{a}.norm(dim=1) ; {a}.square().mean(1)
F.normalize({a} + {w}, dim=-1) ; {a}.softmax(-1) ; F.softmax({a}, dim=-1) ; {a}.log_softmax(axis=-1)
F.layer_norm({a} + {w}, {w}.shape) ; F.layer_norm({a} + {w}, {w}.shape, {w}, {w}, 0.1)
F.rms_norm({a} + {w}, {w}.shape, {w}) ; F.group_norm({a}.mT, 2, eps=0.1)
F.batch_norm({a}.mT, {w}, {w}.abs() + 1, {w}) ; F.adaptive_avg_pool1d({a}.mT, 1)
{a}.amax(-1) ; {a}.amin([-1], True) ; {a}.max(-1).values ; {a}.min(dim=-1, keepdim=True)[0]
{layer}({a}).argmax(-1) ; {layer}({a}).argmin(axis=-1) ; {a}.topk(2).values
{layer}({a}).topk(3, axis=-1).indices * 2 + 1 ; {b}.gather(-1, ({a} + {w}).topk(2)[1])
torch.zeros_like({a}).scatter(-1, *({a} + {w}).topk(2)[::-1]) ; {matrix}[({a} + {w}).argmax(-1)]
{b}.scatter(dim=-1, index=({a} + {w}).topk(2)[1], value=0.5)
""")
LAYERS = expressions("""
{layer}({a}) ; {layer}({a}) + {a}[..., :1] ; {floating}({a}) ; {a} @ {matrix}
torch.einsum("...c,cd->...d", {a}, {matrix}) ; torch.einsum("b t c, d c -> b t d", {a}, {matrix}.T)
torch.einsum("bij,bjd->bid", torch.einsum("bid,bjd->bij", [{a}, {b}]).softmax(-1), {b})
F.scaled_dot_product_attention(heads({a}), heads({b}), heads({b}), is_causal=True)
(heads({a}) @ heads({b}).mT * 0.3).softmax(-1) @ heads({b})
({a} @ {b}.mT).masked_fill(~mask[:, None], -math.inf).softmax(-1) @ {b}
""")
IN_THE_ENGINE = ARITHMETIC + SHAPING + REDUCTIONS + LAYERS

# These need torch, at least for some sizes. Many look like one that doesn't.
OTHERS = expressions("""
{a}.sin() ; {a}.cumsum(-1) ; {a}.sort(-1)[0] ; {a}.double().float() ; {a}.sum() ; {a}.amax()
({a} + 1).copy_(x.double()) ; torch.einsum("btc,bsc->bst", {a}, {b})
{a}[:, 0] ; {a}[0] ; {a}[:, -1:] ; {a}[:, 1:] ; {a}[:, :3] ; {a}[:2] ; {a}[..., :0]
{a}[..., [1, 0]]
{a}.transpose(0, 1) ; {a}.squeeze() ; {a}.squeeze(0) ; {a}.flip(1) ; {a}.roll(1) ; {a}.softmax(1)
{a}.amax(1) ; {a}.mean(0) ; {a}.mean((1, 2)) ; {a}.var() ; {a}.repeat(2, 1, 1) ; {a}.repeat(1, 1, 0)
torch.cat([{a}, {b}], 1) ; torch.cat([{a}, {b}]) ; torch.stack([{a}, {b}]) ; {a}.chunk(2, 1)[0]
{a}.tensor_split([5, 2], -1)[2] ; {a}[:, None] + {b}[:, :, None] ; {a} @ {b}.mT ; 2 ** {a}.tanh()
{a}.abs() ** 1.5 ; {a}[..., :1].expand(*{a}.shape[:-1], x.shape[1]) ; {a}.sum().softmax(0)
{a}.reshape({a}.shape[0], -1) ; {a}.new_zeros({a}.shape[0], 3) ; {a}.mT.mul_(2)
{a}.chunk(2, -1)[0].abs_()
put({a} * 2, (slice(None), 0), 1.0) ; put({a} * 2, ..., {b}[None]) ; F.pad({a}, (1, 2))
{matrix}[({a} + {w}).argmax(-1) - 3] ; ({a} + {w}).argmax(-1) * 100000001 ; ({a} > 0.1) & 2
put(({a} + {w}).topk(2)[1], (..., 0), 2.7) ; ({a} > 0.1).masked_fill({b} > 0.1, 5).float()
({a} > 0.1) + ({b} > 0.1) ; ({a} + {w}).topk(2)[1].masked_fill({b}[..., :2] > 0.1, 2.7)
{a}.topk(2, largest=False)[0] ; torch.zeros(4).view(2, 2) ; {w}.clone()[None] ; {w} * 2 ; x.clone()
torch.arange(9.0)[: x.shape[1]] ; {a} * torch.equal(input=x, other=x.abs()) ; torch.tanh(x={a})
""")
FOR_IMAGES = expressions("""
F.max_pool2d({a}, 3, 2, 1) ; F.adaptive_avg_pool2d({a}, 1) ; {a} * {a}.mean((2, 3), True).sigmoid()
{layer}({a}.movedim(1, -1)).movedim(-1, 1) ; F.group_norm({a}, 2, eps=0.1) ; {a}.flatten(2).mT
F.conv2d({a}, m.filters, padding=1, groups=12) ; F.prelu({a}, m.filters[:, 0, 0, 0])
{a}.softmax(1)
torch.cat([{a}, {b}], 1) ; {a}.chunk(2, 1)[1] ; {a}.permute(0, 2, 3, 1) ; {a}.mean(-1) ; {a}.mean(2)
F.avg_pool2d({a}, {a}.shape[2:]) ; {a} + m.filters[:, :, :1, 0] ; F.glu({a}, 1) ; {a}.sum((2, 3))
""")


def put(tensor, index, value):
    tensor[index] = value
    return tensor


NAMES = {"torch": torch, "F": F, "math": math, "put": put}
NAMES["heads"] = lambda x: x.unflatten(-1, (2, -1)).transpose(1, 2)
NAMES["pairs"] = lambda x: x.unflatten(-1, (-1, 2))


def quantized_layer(layer, recipe=FLOATING_INPUT):
    return torchq.quantize_model(nn.Sequential(layer), recipe, progress=False)[0]


class Expressions(nn.Module):
    """Computes t0 and t1 from its input by quantized layers, and t2 and so on by its `lines`."""

    def __init__(self, takes_images=False, recipe=FLOATING_INPUT):
        super().__init__()
        self.takes_images, self.lines, self.outputs = takes_images, [], [-1]
        self.filters = nn.Parameter(torch.randn(WIDTH, 1, 3, 3) / 3)
        for name in ("first", "second"):
            if takes_images:
                layer = quantized_layer(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), "int8")
            else:
                layer = quantized_layer(nn.Linear(WIDTH, WIDTH), recipe)
            self.add_module(name, layer)
        self.eval()

    def inputs(self, batch, length):
        shape = (batch, WIDTH, length, 4) if self.takes_images else (batch, length, WIDTH)
        return torch.randn(shape), (torch.rand(batch, length) < 0.7) | (torch.arange(length) == 0)

    def append(self, expression, a="t0", b="t1", width=WIDTH, outputs=WIDTH):
        if "movedim(1, -1)" in expression:
            width = WIDTH
        makers = {
            "w": lambda: nn.Parameter(torch.randn(width)),
            "matrix": lambda: nn.Parameter(torch.randn(width, 5) / 3),
            "layer": lambda: quantized_layer(nn.Linear(width, outputs)),
            "floating": lambda: nn.Linear(width, outputs).eval(),
        }
        names = {name: f"{name}{len(self.lines)}" for name in makers}
        for name in sorted(makers.keys() & {x[1] for x in string.Formatter().parse(expression)}):
            setattr(self, names[name], makers[name]())
        self.lines.append(expression.format(a=a, b=b, **{k: f"m.{v}" for k, v in names.items()}))
        return self

    def results(self, x, mask):
        found = {"t0": self.first(x), "t1": self.second(x)}
        for line in self.lines:
            found[f"t{len(found)}"] = eval(line, NAMES, found | {"m": self, "x": x, "mask": mask})
        return list(found.values())

    def forward(self, x, mask):
        results = self.results(x, mask)
        return [results[i] for i in self.outputs]


def random_model(seed):
    """Keeps those random expressions that are valid at two sizes."""
    rng = random.Random(seed)
    reseed(seed)
    model = Expressions(seed % 4 == 3, "int8" if seed % 4 == 1 else FLOATING_INPUT)
    groups = [ARITHMETIC, ARITHMETIC, SHAPING, REDUCTIONS, LAYERS, OTHERS][: rng.choice([5, 6])]
    groups += [FOR_IMAGES] * 4 * model.takes_images
    trials = model.inputs(3, 5), model.inputs(2, 7)
    results, count = [model.results(*each) for each in trials], rng.randint(4, 14)
    while len(model.lines) < count:
        usable = [
            i
            for i, (first, second) in enumerate(zip(*results, strict=True))
            if first.is_floating_point() and 0 < first.numel() < 5000 and first.ndim
            if 0 not in first.stride()
            if not any(shares_memory(first, each) for each in (*trials[0], *model.parameters()))
        ]
        a, b = rng.choice(usable[-2:] + usable[-1:] * 2 + usable[:2]), rng.choice(usable)
        expression, width = rng.choice(rng.choice(groups)), results[0][a].shape[-1]
        model.append(expression, f"t{a}", f"t{b}", width, rng.choice([WIDTH, WIDTH, 6, 20]))
        try:
            results = [model.results(*each) for each in trials]
        except (RuntimeError, IndexError, ValueError, TypeError):
            model.lines.pop()
    model.outputs = [*rng.sample(range(count + 1), rng.randint(1, 4)), -1]
    return model


def shares_memory(first, second):
    pointers = {each.untyped_storage().data_ptr() for each in (first, second)}
    return len(pointers) == 1 and first.numel() > 0


def assert_close(actual, expected, bound=1e-4):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    finite = expected[expected.isfinite()].float().abs()
    size = max(float(finite.max()), 1) if finite.numel() and expected.is_floating_point() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound * size, equal_nan=True)


def assert_same_call(fused, model, inputs):
    """Compares the results of a valid call, and what each of them shares its memory with."""
    try:
        expected = model(*inputs)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return
    given = [each.clone() for each in inputs]
    earlier, actual = fused(*given), fused(*given)
    assert fused.forward.cause is None, fused.forward.cause
    for ours, theirs in zip([*actual, *given], [*expected, *inputs], strict=True):
        assert_close(ours, theirs)
        # Sizes of 1 can make a tensor contiguous by chance.
        assert ours.is_contiguous() or not theirs.is_contiguous() or min(inputs[1].shape) < 2
    ours = [*actual, *given, *earlier, *model.parameters()]
    theirs = [*expected, *inputs, *model(*inputs), *model.parameters()]
    for i, j in itertools.product(range(len(actual)), range(len(ours))):
        assert shares_memory(theirs[i], theirs[j]) or not shares_memory(ours[i], ours[j]), (i, j)


def left_to_torch(fused):
    """Returns the ops whose inputs the engine computed, or that it failed to understand."""
    left = [each for graph in fused.forward.graphs for each in graph.left]
    return [(op, reason) for op, _, reason in left if reason != "torch computes its inputs"]
