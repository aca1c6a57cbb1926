"""Models from prepare_qat, exported before they are converted and run by ONNX Runtime."""

from dataclasses import replace

import onnxruntime
import pytest
import torch
from tiny_models import Mixed, relative_error, tokens
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

BRAIN = Weights("int4", 32, scale_dtype=torch.bfloat16)
STATIC = replace(Recipe.of("int4"), cpu_activations=Activations(static="minmax"))
CASES = {
    "int8": {"recipe": "int8"},
    "int4": {"recipe": "int4"},
    "int2": {"recipe": "int2", "weight_scales": "data"},
    "static": {"recipe": STATIC, "weight_scales": "average"},
    "learned inputs": {"recipe": STATIC, "input_scales": "learned"},
    "bfloat16": {"recipe": Recipe(BRAIN, embeddings=replace(BRAIN, offsets=True))},
    "learned bfloat16": {"recipe": Recipe(replace(BRAIN, search=True), embeddings=BRAIN)},
}


def exported_output(model, example, x, path):
    rows = [{0: torch.export.Dim.DYNAMIC}]
    torchq.onnx.export(model.eval(), example, path, dynamic_shapes=rows)
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def test_a_prepared_embedding_gives_the_same_bits(tmp_path):
    table = torchq.prepare_qat(nn.Embedding(10, 70))
    assert exported_output(table, tokens(), tokens(5), tmp_path / "m.onnx").equal(table(tokens(5)))


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_prepared_layer_exports(case, tmp_path):
    model = torchq.prepare_qat(Mixed(), **CASES[case])
    model.train()(tokens(8))
    for name, parameter in model.named_parameters():
        if "quantizer" in name:
            parameter.data.normal_(std=0.02)
    model.narrow.weight_quantizer.freeze()
    actual = exported_output(model, tokens(), tokens(5), tmp_path / "model.onnx")
    # A last bit's difference in one layer can move the next layer's input by a step.
    assert relative_error(actual, model(tokens(5))) < 2e-3
