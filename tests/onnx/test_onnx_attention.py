"""Attention that is written out becomes one operator in a file, as it becomes one fused step."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from onnx_support import Session
from onnxscript import opset21
from random_graphs import FLOATING_INPUT
from support import needs
from tiny_networks import quantized
from torch import nn

import torchq

AUTO = torch.export.Dim.AUTO
LEAST = torch.finfo().min

# Each is the weights, from the scores `s`. The second row of `hidden` hides every key.
RECOGNIZED = [
    "s.softmax(-1)",
    "F.dropout(F.softmax(s / 3 + bias, 3, dtype=torch.float32), 0.1, False).type_as(v)",
    "(0.5 * (bias[0, 0] + s) + hidden[0, 0, 0]).softmax(-1)",
    "(s * m.temperature.exp() / torch.full([], 3.0)).softmax(-1)",
    "s.masked_fill(hidden, -1e4).softmax(-1)",
    "(s + bias).masked_fill(hidden, -torch.inf).softmax(-1)",
    "torch.where(~hidden[:, :, :1], s, LEAST).softmax(-1)",
    "(torch.where(hidden, LEAST, s) + bias).softmax(-1)",
    "torch.max(s + hidden * LEAST + hidden * LEAST, torch.tensor(LEAST)).softmax(-1)",
    "(s - s.max(-1, keepdim=True).values).softmax(-1)",
    "torch.einsum('bhid,bhjd->bhij', q, k).softmax(-1)",
]
LOOK_ALIKES = [
    "s.softmax(-2)",
    "s.softmax(-1) * 2",
    "(s * -0.5).softmax(-1)",
    "(3 / (s + 100)).softmax(-1)",
    "(s * bias.mean()).softmax(-1)",
    "(s * (1 + torch.rand([]) * 0)).softmax(-1)",
    "(s / s.shape[-1]).softmax(-1)",
    "torch.add(s, bias, alpha=2).softmax(-1)",
    "(s.tanh() * 5).softmax(-1)",
    "s.masked_fill(hidden, -1).softmax(-1)",
    "(s.masked_fill(hidden, -1e4) + bias).softmax(-1)",
    "s.half().float().softmax(-1)",
    "(q @ k[:, :1].mT).softmax(-1)",
]


class Spellings(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.lines, self.temperature = lines, nn.Parameter(torch.tensor([-0.5]))
        self.layers = nn.ModuleList(nn.Linear(32, 96) for _ in lines)
        self.eval()

    def forward(self, x, hidden, bias):
        results = []
        for line, layer in zip(self.lines, self.layers, strict=True):
            q, k, v = layer(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
            names = {"m": self, "q": q, "k": k, "v": v, "hidden": hidden, "bias": bias}
            results.append(eval(line, globals(), names | {"s": q @ k.mT}) @ v)
        return results


def inputs(batch, tokens):
    hidden = torch.rand(batch, 1, tokens, tokens) < 0.4
    hidden[:, :, 1] = True
    return torch.randn(batch, tokens, 32), hidden, torch.randn(batch, 2, tokens, tokens)


def session(model, example, folder, **options):
    torchq.onnx.export(model, example, folder / "model.onnx", "onnxruntime", **options)
    return Session(folder / "model.onnx")


@pytest.mark.parametrize("lines", [RECOGNIZED, LOOK_ALIKES], ids=["recognized", "look-alikes"])
def test_written_out_attention_in_a_file(lines, tmp_path):
    sizes = [dict.fromkeys(dims, AUTO) for dims in ([0, 1], [0, 2, 3], [0, 2, 3])]
    model, given = Spellings(lines), inputs(3, 7)
    run = session(model, inputs(4, 5), tmp_path, dynamic_shapes=sizes)
    assert run.operators["MultiHeadAttention"] == len(lines) * (lines is RECOGNIZED)
    actual, expected = (dict(zip(lines, each(*given), strict=True)) for each in (run, model))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)


def test_weights_that_are_returned_are_computed_once(tmp_path):
    class Returning(nn.Module):
        def forward(self, q, k):
            weights = (q @ k.mT).softmax(-1)
            return weights @ k, weights

    model, given = Returning().eval(), (torch.randn(2, 3, 4, 8), torch.randn(2, 3, 5, 8))
    run = session(model, given, tmp_path)
    assert (run.operators["Softmax"], run.operators["MultiHeadAttention"]) == (1, 0)
    torch.testing.assert_close(run(*given), list(model(*given)))


class Twice(nn.Module):
    def forward(self, q, k, bias):
        first = F.scaled_dot_product_attention(q, k, k, bias)
        return (first @ k.mT + bias).softmax(-1) @ k, first


@pytest.mark.parametrize("opset_version", [21, 23])
def test_attention_on_renamed_values_and_on_other_attention(opset_version, tmp_path):
    model, given = (
        Twice().eval(),
        (torch.randn(2, 3, 4, 8), torch.randn(2, 3, 5, 8), torch.randn(1, 5)),
    )
    names = {"input_names": ["k", "q", "mask"], "output_names": ["second", "first"]}
    run = session(model, given, tmp_path, opset_version=opset_version, **names)
    assert run.operators["MultiHeadAttention"] == 2
    torch.testing.assert_close(run(*given), list(model(*given)))


def test_a_callers_own_translation_is_kept(tmp_path):
    table = {torch.ops.aten.softmax.int: lambda x, dim: opset21.Sigmoid(x)}
    q, k, bias = given = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 5, 8), torch.randn(1, 5)
    second, first = session(Twice().eval(), given, tmp_path, custom_translation_table=table)(*given)
    torch.testing.assert_close(first, F.scaled_dot_product_attention(q, k, k, bias))
    torch.testing.assert_close(second, (first @ k.mT + bias).sigmoid() @ k)


@needs("transformers", "5.23")
def test_an_eager_model_of_transformers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=50, num_hidden_layers=2, attn_implementation="eager", **sizes)
    model = quantized(hf.BertModel(config), torchq.Recipe(torchq.Weights("int8")))

    def batch(rows, tokens):
        shown = torch.arange(tokens) < 2 + torch.arange(rows)[:, None]
        return torch.randint(50, (rows, tokens)), shown.long()

    run = session(model, batch(2, 5), tmp_path, dynamic_shapes=[{0: AUTO, 1: AUTO}] * 2)
    assert (run.operators["MultiHeadAttention"], run.operators["Transpose"]) == (2, 0)
    given = batch(3, 9)
    torch.testing.assert_close(run(*given)[0], model(*given)[0], atol=1e-4, rtol=0)


@torch.no_grad()
def test_fuse_recognizes_the_same():
    model = quantized(Spellings(lines := RECOGNIZED), FLOATING_INPUT)
    fused = torchq.fuse(model)
    for given in inputs(4, 5), inputs(3, 7):
        # The engine gives zeros, not NaN, for a query whose scores are all -inf.
        expected = [each.nan_to_num() for each in model(*given)]
        torch.testing.assert_close(fused(*given), expected, atol=1e-3, rtol=0)
    graph = fused.forward.graphs[0]
    kinds = [type(step.kind).__name__ for program in graph.programs for step in program]
    assert kinds.count("Attention") == len(lines)
