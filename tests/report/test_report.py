"""What report says of a model, and the forms that it takes."""

import copy
import html.parser

import pytest
import torch
from tiny_models import LanguageModel, Mixed, quantized_names, relative_error, snapshot, tokens
from torch import nn

import torchq


def by_name(report):
    return {row.name: row for row in report.rows}


def test_bytes_are_those_of_the_models_with_ties_counted_once():
    source = LanguageModel()
    model = torchq.quantize_model(copy.deepcopy(source), "int4")
    report = torchq.report(model)
    assert report.bytes_before == sum(p.nbytes for p in source.parameters())
    assert report.bytes_after == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    head = by_name(report)["head"]
    assert (head.tied_to, head.bytes_after, head.scheme) == ("embedding", 0, "int8 in blocks of 32")


def test_every_skipped_layer_has_its_reason():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * x @ self.weight.T

    layers = {
        "it has its own forward": Doubling(4, 4),
        "it shares its weight with 0, where it has its own forward": nn.Embedding(4, 4),
        "its weight is computed": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        "max_norm rewrites its weight": nn.Embedding(4, 4, max_norm=1),
        "its weight is not initialized yet": nn.LazyLinear(4),
        "its weight is torch.complex64": nn.Linear(4, 4, dtype=torch.complex64),
        "no recipe covers Bilinear": nn.Bilinear(4, 4, 4),
        "not selected": nn.Linear(4, 4),
        None: nn.Linear(4, 4),
    }
    model = nn.Sequential(*layers.values(), nn.ReLU())
    model[1].weight = model[0].weight
    report = torchq.report(torchq.quantize_model(model, skip="7"))
    assert [row.reason for row in report.rows] == list(layers)
    assert by_name(report)["2"].bytes_after == 4 * (16 + 4)


def test_errors_are_each_layers_own(device):
    source, x = LanguageModel().to(device), tokens(device=device)
    model = torchq.quantize_model(copy.deepcopy(source), "int4", overrides={"blocks.2": "int2"})
    report = torchq.report(model, source, x)
    hidden, (ours, theirs) = source.blocks[:2](source.embedding(x)), (model.blocks, source.blocks)
    (worst,) = report.worst(1)
    assert worst.name == "blocks.2"
    assert [worst.weight_error, worst.output_error, report.output_error] == pytest.approx(
        [
            relative_error(ours[2].weight, theirs[2].weight),
            relative_error(ours[2](hidden), theirs[2](hidden)),
            relative_error(model(x), source(x)),
        ],
        rel=1e-4,
    )


@pytest.mark.parametrize("inputs", [tokens(), (tokens(),), {"tokens": tokens()}, [tokens()] * 2])
def test_measuring_covers_every_layer_and_changes_neither_model(inputs):
    source = Mixed().train()
    model = torchq.quantize_model(copy.deepcopy(source))
    before = snapshot(source), snapshot(model)
    rows = torchq.report(model, source, inputs).worst(100)
    assert {row.name for row in rows} == set(quantized_names(model))
    assert all(0 < row.output_error < 0.02 for row in rows)
    assert (snapshot(source), snapshot(model)) == before


def test_a_name_stays_text_in_each_form():
    name = "<b>$\\x$&amp;\x1b[2J"
    source = nn.ModuleDict({name: nn.Linear(8, 8)})
    report = torchq.report(torchq.quantize_model(copy.deepcopy(source)), source)
    assert "\x1b" not in str(report) and str(report).splitlines()[1].startswith(name[:12])

    page, texts = html.parser.HTMLParser(), []
    page.handle_data = texts.append
    page.feed(report._repr_html_())
    assert name in texts

    from matplotlib.figure import Figure

    axes = Figure().subplots()
    report.plot(axes=axes)
    (label,), (bar,) = axes.get_yticklabels(), axes.patches
    assert (label.get_text(), label.get_parse_math()) == (name, False)
    assert bar.get_width() == 100 * report.rows[0].weight_error


def test_a_reference_that_does_not_fit_is_refused():
    model = torchq.quantize_model(LanguageModel())
    for call, message in [
        (lambda: torchq.report(model, model), "copy the model first"),
        (lambda: torchq.report(model, Mixed()), "no layer 'embedding' of the same kind and size"),
        (lambda: torchq.report(model, inputs=tokens()), "need a reference"),
        (lambda: torchq.report(model).worst(), "need a reference"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


class Classifier(torch.nn.Linear):
    def forward(self, x, attention_mask):
        return {"logits": super().forward(x)}


def test_logits_give_the_divergence_and_the_agreement_without_padding():
    source, x, mask = Classifier(64, 9), 4 * torch.randn(8, 20, 64), torch.rand(8, 20) < 0.6
    model = torchq.quantize_model(copy.deepcopy(source), "int2")
    q, p = (m(x, mask)["logits"][mask].detach().log_softmax(1) for m in (model, source))
    found = torchq.report(model, source, (x, mask))
    assert found.divergence == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-4)
    assert found.agreement == pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean()))
    assert f"top-1 agreement {found.agreement:.1%}" in found.brief()


def test_a_plain_result_is_logits_only_if_the_caller_says_so():
    source, x = torch.nn.Linear(64, 9), torch.randn(20, 64)
    model = torchq.quantize_model(copy.deepcopy(source), "int2")
    assert torchq.report(model, source, x).divergence is None
    assert torchq.report(model, source, x, logits=True).divergence > 0


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        self.head = nn.Linear(64, 9)

    def forward(self, text, image=None):
        return {"logits": self.head(text if image is None else text + self.tower(image))}


def test_each_form_names_the_layers_that_the_inputs_did_not_run():
    from matplotlib.figure import Figure

    source, x = Seeing(), torch.randn(20, 64)
    model = torchq.quantize_model(copy.deepcopy(source), "int2", skip="head")
    blind = torchq.report(model, source, x)
    worst = max(relative_error(model.tower[n].weight, source.tower[n].weight) for n in (0, 1))
    told = f"t run 2 of the quantized layers, whose weights are up to {worst:.2%} off: tower"
    assert blind.divergence == 0
    assert str(blind).endswith(told) and blind.brief().endswith(told)
    assert told in blind._repr_html_() and str(blind).count("not run") == 2
    assert "didn't run 2" in blind.plot(axes=Figure().subplots()).get_title()
    for whole in (torchq.report(model, source, (x, x)), torchq.report(model, source)):
        assert " run" not in str(whole)
