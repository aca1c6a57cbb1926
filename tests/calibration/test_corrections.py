"""What calibration does beyond GPTQ: drift, means, gradients and refitting."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from tiny_models import relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchq
from torchq import Recipe, Weights
from torchq._calibration import fast_products
from torchq._calibration.sensitivity import probe
from torchq._rounding import corrections, gptq, refitting, weights
from torchq._rounding.refitting import refitted
from torchq._rounding.scale_search import choose_parameters

INT4 = replace(Recipe.of("int4"), cpu_activations=None)


def stack(depth, width=64, bias=False):
    return nn.Sequential(*(nn.Linear(width, width, bias=bias) for _ in range(depth)))


def calibrated(source, batches, recipe=INT4, **options):
    return torchq.quantize_model(copy.deepcopy(source), recipe, calibration=batches, **options)


def error_of(source, x, recipe=INT4):
    """Calibrates on one half of the rows, and judges on the other."""
    seen, unseen = x.chunk(2)
    return relative_error(calibrated(source, seen.chunk(4), recipe)(unseen), source(unseen))


def test_a_layer_makes_up_for_the_errors_of_those_before_it(monkeypatch):
    source, x = stack(6), torch.randn(4000, 64)
    fitted = error_of(source, x)
    monkeypatch.setattr(corrections, "_DRIFT_SHARE", 0)
    assert fitted < 0.93 * error_of(source, x)


def test_rows_make_up_for_each_other_where_the_result_mixes_them(monkeypatch):
    source, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), torch.randn(4000, 64)

    def error():
        return relative_error(calibrated(source, [x[:2000]], skip="1")(x[2000:]), source(x[2000:]))

    in_turns = error()
    monkeypatch.setattr(corrections, "_TURNS", 1)
    assert in_turns < 0.8 * error()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: [nn.Linear(64, 16)], (64,)),
        (lambda: [nn.Linear(64, 16, bias=False), nn.BatchNorm1d(16)], (64,)),
        (lambda: [nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16)], (16, 5, 5)),
        (lambda: [nn.ConvTranspose1d(32, 16, 3, stride=2)], (32, 5)),
    ],
)
@torch.no_grad()
def test_each_output_keeps_its_mean(build, shape):
    source, x = nn.Sequential(*build()).eval(), torch.randn(200, *shape) + 1
    model = copy.deepcopy(source)
    earlier = model.state_dict()
    torchq.quantize_model(model, Recipe(Weights("int4")), calibration=x.chunk(2))
    errors = (model(x) - source(x)).transpose(0, 1).flatten(1)
    assert errors.mean(1).abs().max() < 1e-4 * errors.std()
    torch.testing.assert_close(earlier, source.state_dict(), rtol=0, atol=0)


def one_loud_half(x):
    return torch.cat([300 * x[:500].abs(), x[500:]])


ODD_SAMPLES = {
    "eight loud rows": lambda x: 3000 * x[:8],
    "one loud row": lambda x: 3000 * x[:1],
    "many loud rows": lambda x: 3000 * x[:200],
    "eight loud rows, many times": lambda x: 3000 * x[:8].repeat(100, 1),
    "loud rows along one line": lambda x: 3000 * x[:8, :1] * x[8],
    "a loud half with a mean": one_loud_half,
}


@pytest.mark.parametrize("sample", ODD_SAMPLES)
@pytest.mark.parametrize("has_norm", [False, True])
@torch.no_grad()
def test_a_correction_counts_only_as_far_as_the_sample_supports_it(sample, has_norm):
    layers = nn.Linear(256, 64, bias=not has_norm), *[nn.BatchNorm1d(64)] * has_norm
    source, (seen, unseen) = nn.Sequential(*layers).half().eval(), torch.randn(2, 1000, 256).half()
    blind, fitted = (
        relative_error(calibrated(source, batches, "int4")(unseen).float(), source(unseen).float())
        for batches in (None, [ODD_SAMPLES[sample](seen)])
    )
    assert fitted < 1.3 * blind


@pytest.mark.parametrize("rows", [2, 8])
@torch.no_grad()
def test_a_few_rows_do_little_harm_through_drift_and_gradients(rows):
    source, x = stack(4, bias=True), torch.randn(500, 64)
    blind, fitted = (
        relative_error(calibrated(source, batches)(x), source(x))
        for batches in (None, [1000 * torch.randn(rows, 64)])
    )
    assert fitted < 1.3 * blind


def test_a_few_images_are_not_trusted_to_show_the_drift(monkeypatch):
    source, x = nn.Sequential(*(nn.Conv2d(32, 32, 3) for _ in range(2))), torch.randn(4, 32, 9, 9)
    expected = calibrated(source, [x]).state_dict()
    monkeypatch.setattr(corrections, "_DRIFT_SHARE", 1)
    torch.testing.assert_close(calibrated(source, [x]).state_dict(), expected, rtol=0, atol=0)


def test_a_bias_that_layers_share_is_left_alone():
    source = stack(2, bias=True)
    source[1].bias = source[0].bias
    model = calibrated(source, [torch.randn(99, 64) + 1])
    assert model[0].bias is model[1].bias and torch.equal(model[0].bias, source[0].bias)


@pytest.mark.parametrize("stored", [Weights("uint3", 32, offsets=True), Weights("nf4", 32)])
def test_refitting_is_least_squares_and_polishing_helps_every_row(stored, monkeypatch):
    w, x = torch.randn(5, 80).double(), torch.randn(300, 80).double() @ torch.randn(80, 80).double()
    first, scheme = choose_parameters(w, stored), weights.scheme_of(stored)
    rounded = weights.quantize_weights(w, stored).dequantize()
    # Conjugate gradients are exact after a step for each of a row's parameters.
    monkeypatch.setattr(refitting, "_STEPS", 6)
    better, values = refitted(w, rounded, first, scheme, curvature := gptq.Curvature(x.T @ x))
    blocks = nn.functional.one_hot(torch.arange(80) // 32).double()
    for row, before, after in zip(w, rounded, values, strict=True):
        basis = torch.cat([blocks * before[:, None], blocks][: 1 + stored.offsets], 1)
        best = basis @ torch.linalg.lstsq(x @ basis, x @ row).solution
        assert (after - best).norm() < 0.01 * (before - best).norm()
    polished = gptq.polished(w, values, better, scheme, curvature, None)
    before, after = (((w - each) @ x.T).norm(dim=1) for each in (values, polished))
    assert (after < before).all()


@pytest.mark.parametrize("size", [1, 256, 600])
def test_elimination_in_place_gives_the_hessian_back(size):
    x = torch.randn(2 * size, size).double() * torch.logspace(-4, 4, size)[torch.randperm(size)]
    order, shares, costs = gptq.Factorization.of(x.T @ x)
    assert torch.equal(shares, shares.triu()) and (shares.diagonal() == 1).all()
    unit = x[:, order] / (norms := x[:, order].norm(dim=0))
    torch.testing.assert_close(shares * costs @ shares.T / norms.outer(norms), unit.T @ unit)


def test_the_probe_of_logits_gives_their_fisher_information():
    logits = torch.tensor([0.0, 1, 2, -1]).repeat(40_000, 1).requires_grad_()
    probe({"logits": logits}, None, seed=0).backward()
    p = logits[0].detach().softmax(0)
    found = logits.grad.T @ logits.grad / len(logits)
    torch.testing.assert_close(found, p.diag() - p.outer(p), rtol=0, atol=0.003)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("error:torchq")
def test_where_16_bit_products_are_slow_calibration_makes_none(dtype, monkeypatch):
    source = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).to(dtype).eval()
    x, seen = (torch.randn(40, 16, 4) @ torch.randn(4, 64)).to(dtype), set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in op.name() or "flash_attention" in op.name():
                seen.add(args[0].dtype)
            return op(*args, **kwargs or {})

    monkeypatch.setattr(fast_products, "has_slow_cpu_products", lambda given: given == dtype)
    with Watching():
        model = calibrated(source, x.chunk(2), max_bytes=22_000)
    assert seen == {torch.float32} and model(x).dtype == dtype
    assert relative_error(model(x), source(x)) < 0.02


class Tied(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.table, self.head = nn.Embedding(200, 64), nn.Linear(64, 200, bias=False)
        self.register_buffer("mixing", torch.randn(64, 4) @ torch.randn(4, 64) / 100)
        if is_tied:
            self.head.weight = self.table.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens):
        return self.head(self.table(tokens) @ self.mixing)


@pytest.mark.parametrize("is_tied", [False, True])
def test_tables_and_heads_are_calibrated_for_tokens_that_were_not_seen(is_tied):
    source, recipe = Tied(is_tied), replace(INT4, embeddings=INT4.weights)
    seen, unseen = torch.randint(100, (2000,)), torch.arange(100, 200)
    blind, fitted = (
        relative_error(calibrated(source, batches, recipe)(unseen), source(unseen))
        for batches in (None, [seen])
    )
    assert fitted < 0.6 * blind


class Awkward(nn.Module):
    """Each manner is one that a replay must cope with."""

    def __init__(self, manner):
        super().__init__()
        self.manner, self.layers = manner, stack(3, bias=True)

    def forward(self, x):
        first, second, third = self.layers
        if self.manner == "repeats":
            return third(second(second(first(x))))
        if self.manner == "branches":
            return third((first if len(x) % 2 else second)(x))
        if self.manner == "keeps a state":
            self.saved = first(x)
            return third(second(x) + self.saved)
        if self.manner == "writes":
            return third(second(first(x[None]).relu_()).add_(x))[0]
        if self.manner == "has threads":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.layers, x).result()
        if self.manner == "checkpoints":
            return checkpoint(self.layers, x, use_reentrant=True)
        if self.manner == "is compiled":
            return torch.compile(self.layers, backend="eager")(x)
        mode = torch.inference_mode if self.manner == "infers" else torch.no_grad
        with mode():
            return self.layers(x).clone()


MANNERS = ["repeats", "branches", "keeps a state", "writes", "infers", "has no gradient"]
MANNERS += ["has threads", "checkpoints", "is compiled"]


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.filterwarnings("error:torchq", "ignore:None of the inputs")
def test_every_manner_of_calling_layers_is_calibrated(manner):
    source, x = Awkward(manner), torch.randn(1001, 6) @ torch.randn(6, 64)
    model = calibrated(source, x[:501].split([200, 301]))
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert torch.func.jvp(torch.exp, (torch.zeros(()),), (torch.ones(()),))[1] == 1
    assert not any(x.is_inference() for x in model.buffers())
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    blind = calibrated(source, None)
    for unseen in (x[501:], x[502:]):
        errors = [relative_error(each(unseen), source(unseen)) for each in (model, blind)]
        assert errors[0] < 0.6 * errors[1]


def test_after_an_interruption_the_model_runs_and_a_second_call_finishes(monkeypatch):
    source, x = stack(4, bias=True).train(), torch.randn(64, 64)
    model, turns = copy.deepcopy(source), weights.round_in_turns

    def interrupt(*arguments):
        if isinstance(model[1], torchq.nn.Linear):
            raise KeyboardInterrupt
        return turns(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(weights, "round_in_turns", interrupt)
        torchq.quantize_model(model, INT4, calibration=x.chunk(2))
    assert torch.is_grad_enabled() and all(module.training for module in model.modules())
    assert type(model[2]) is nn.Linear and model[2].weight.requires_grad
    torchq.quantize_model(model, INT4, calibration=[x])
    assert isinstance(model[3], torchq.nn.Linear) and relative_error(model(x), source(x)) < 0.1


@pytest.mark.parametrize("recipe", ["int4", "rot4"])
@pytest.mark.parametrize("max_bytes", [None, 110_000])
@torch.no_grad()
def test_wide_layers_are_calibrated_under_autocast_too(recipe, max_bytes):
    source, x = stack(2, 300), torch.randn(2000, 30) @ torch.randn(30, 300)
    blind, plain = (calibrated(source, batches, recipe) for batches in (None, [x[:1000]]))
    with torch.autocast("cpu"):
        cast = calibrated(source, [x[:1000]], recipe, max_bytes=max_bytes)
    errors = [relative_error(each(x[1000:]), source(x[1000:])) for each in (blind, plain, cast)]
    assert max(errors[1:]) < 0.6 * errors[0]


@torch.no_grad()
def test_much_text_of_one_subject_costs_little_on_another():
    model = nn.Sequential(nn.Embedding(400, 128), nn.Linear(128, 256))
    own, other = torch.randint(24, (16, 1024)), torch.arange(24, 400)
    errors = []
    for batches in (None, own.split(1)):
        rounded = torchq.quantize_model(copy.deepcopy(model), "int4", calibration=batches, skip="0")
        errors.append([(rounded(x) - model(x)).square().mean() for x in (own, other)])
    (plain_own, plain_other), (own_error, other_error) = errors
    assert own_error < 0.5 * plain_own and other_error < 1.2 * plain_other


@torch.no_grad()
def test_a_massive_token_costs_the_others_little():
    model = nn.Sequential(nn.Embedding(400, 512), nn.Linear(512, 256))
    model[0].weight[0].mul_(8)[5] = 1e5
    batches, errors = torch.randint(1, 400, (16, 512)), []
    for first in (1, 0):
        batches[:, 0] = first
        rounded = torchq.quantize_model(
            copy.deepcopy(model), "int4", calibration=batches.split(1), skip="0"
        )
        errors.append((rounded(x := torch.arange(1, 400)) - model(x)).square().mean())
    assert errors[1] < 1.2 * errors[0]
