"""A kind of layer with two matrices gets everything from its record alone.

The kind is the example in docs/architecture.md, so that the page can't fall behind.
"""

import copy
import re
from pathlib import Path

import pytest
import torch
from support import assert_same_bits
from tiny_models import RECIPES, relative_error, rewrite_checkpoint
from torch import nn

import torchq
from torchq._cli.main import main
from torchq.nn._kinds import KINDS

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
(EXAMPLE,) = re.findall(r"## Adding a kind of layer.*?```python\n(.*?)```", PAGE, re.DOTALL)


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.twin = (KINDS[-1].float_class(96, 64, 64) for _ in range(2))
        self.twin.right = self.cell.right
        self.out = nn.Linear(64, 4)

    def forward(self, x):
        return self.out(self.twin(x, y=self.cell(x, self.cell(x, x[:, :64].sign()))))


@pytest.fixture(autouse=True)
def registered():
    exec(EXAMPLE, names := {"__name__": __name__})
    KINDS.append(names["BlendKind"]())
    yield
    KINDS.pop()


@pytest.mark.parametrize(("recipe", "error"), [("int8", 0.02), ("nf4", 0.2), ("static", 0.04)])
def test_it_is_quantized_reported_saved_and_restored(recipe, error, tmp_path, capsys):
    source, x, path = Loop(), torch.randn(32, 96), tmp_path / "model.safetensors"
    model = torchq.quantize_model(copy.deepcopy(source), RECIPES[recipe], calibration=[x])
    assert [name for name, p in model.named_parameters() if p.ndim > 1] == []
    assert model.twin.right_matrix is model.cell.right_matrix
    assert model.twin.left_matrix is not model.cell.left_matrix

    report = torchq.report(model, source, x)
    assert report.bytes_before == sum(p.nbytes for p in source.parameters())
    assert all(0 < row.weight_error < error and row.output_error > 0 for row in report.rows)
    assert report.output_error < error

    torchq.save(model, path)
    with torch.device("meta"):
        empty = Loop()
    assert_same_bits(torchq.load(empty, path)(x), model(x))
    assert empty.twin.right_matrix is empty.cell.right_matrix
    main(["inspect", str(path)])
    assert re.search(r"twin.right +Blend .* tied to cell.right", capsys.readouterr().out)

    torchq.dequantize_model(model)
    assert list(dict(model.named_parameters())) == list(dict(source.named_parameters()))
    assert type(model.cell) is type(source.cell) and relative_error(model(x), source(x)) < error


def test_each_matrix_is_calibrated_on_its_own_input():
    x = 50 * torch.randn(32, 96)
    cell = torchq.quantize_model(Loop(), RECIPES["static"], calibration=[x]).cell
    assert float(cell.left_input_scale) == pytest.approx(x.abs().max() / 127)
    assert float(cell.right_input_scale) == pytest.approx(1 / 127)


def test_it_trains_and_converts():
    model, x = torchq.prepare_qat(Loop(), "nf4"), torch.randn(8, 96)
    model(x).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    expected = model.eval()(x)
    assert relative_error(torchq.convert(model)(x), expected) < 1e-5


def test_a_checkpoint_that_lacks_one_of_a_layers_matrices_is_refused(tmp_path):
    torchq.save(torchq.quantize_model(Loop()), path := tmp_path / "model")

    def misname(tensors, fields):
        fields["layers"]["gone.left"] = fields["layers"].pop("twin.left")

    rewrite_checkpoint(path, misname)
    with pytest.raises(ValueError, match="another model"):
        torchq.load(Loop(), path)
