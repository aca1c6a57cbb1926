"""torchq.nn.FakeQuantize: its ranges, gradients and state."""

import copy
import math
import random

import pytest
import reference
import torch
from support import assert_same_bits, conversions, random_blocks, random_shape
from torch.utils.checkpoint import checkpoint

import torchq
from torchq.nn import FakeQuantize
from torchq.nn._ranges import block_range

FORMS = [
    {"qtype": "int4"},
    {"qtype": "uint4"},
    {"qtype": "uint3", "symmetric": False},
    {"qtype": "int8", "symmetric": False, "scale_dtype": torch.bfloat16},
    {"qtype": "int4", "offsets": True},
    {"qtype": "uint2", "offsets": True, "scale_dtype": torch.float16},
    {"qtype": "nf4", "scale_dtype": torch.float16},
    {"qtype": "float8_e4m3fn"},
]
each_form = pytest.mark.parametrize(
    "form", FORMS, ids=lambda form: "-".join(map(str, form.values()))
)
each_tracking = pytest.mark.parametrize("scales", ["data", "average", "learned"])


@pytest.mark.parametrize("seed", range(40))
def test_a_blocks_range_is_its_extremes_and_zero(device, seed):
    rng = random.Random(seed)
    shape = random_shape(rng, 5000)
    x = (torch.randn(shape) + rng.choice([0, 3, -3])) * rng.choice([0, 1e-20, 1, 1, 1e20])
    blocks = random_blocks(rng, len(shape))
    scale_shape, index = reference.block_index(shape, **blocks)
    ends = block_range(x.to(device), blocks.get("axis"), blocks.get("block_size"))
    for end, way in zip(ends, ("amin", "amax"), strict=True):
        exact = torch.zeros(math.prod(scale_shape)).scatter_reduce(
            0, index.flatten(), x.flatten(), way
        )
        torch.testing.assert_close(end.cpu().flatten(), exact, rtol=0, atol=4e-7 * x.abs().max())


@pytest.mark.parametrize(
    "options", [{}, {"qtype": "uint4", "axis": 1, "symmetric": False}, {"qtype": "nvfp4"}, FORMS[6]]
)
def test_scales_from_the_data_are_the_functions(device, options):
    x, module = torch.randn(5, 70, device=device), FakeQuantize(**options)
    assert_same_bits(module(x), torchq.fake_quantize(x, **options))
    assert_same_bits(module.quantize(x).dequantize(), module(x))
    assert not module.state_dict()


@each_form
@each_tracking
@pytest.mark.parametrize("blocks", [{}, {"axis": 0}, {"block_size": 16}])
def test_stored_codes_have_the_values_that_training_saw(device, form, scales, blocks):
    x = torch.randn(6, 40, device=device)
    module = FakeQuantize(**form, **blocks, scales=scales, example=x)
    step = 2 * x.abs().max() / {"uint2": 3, "uint3": 7}.get(form["qtype"], 6)
    assert 0 < (module(x) - x).abs().max() < 0.51 * step
    for parameter in module.parameters():
        parameter.data.normal_(std=0.02)
    assert_same_bits(module.quantize(2 * x).dequantize(), module.eval()(2 * x))


def test_the_average_moves_by_its_momentum_and_passes_over_bad_batches(device):
    module = FakeQuantize("uint8", symmetric=False, scales="average", momentum=0.25).to(device)
    bad = [[math.nan, 100.0], [1.0, -math.inf], [0.0], []]
    for batch in (*bad, [-4.0, 8.0], *bad, [-8.0, 4.0], *bad):
        module(torch.tensor(batch, device=device))
    assert [module.range.low.item(), module.range.high.item()] == pytest.approx([-5, 7])
    assert module(torch.tensor([math.nan], device=device)).isnan().all()


def test_until_it_has_a_range_it_takes_each_batchs_own():
    module, x = FakeQuantize(scales="average").eval(), torch.randn(100)
    torch.testing.assert_close(module(x), torchq.fake_quantize(x))
    assert not module.range.is_set()


@pytest.mark.parametrize("offsets", [False, True])
def test_learned_scales_have_the_lsq_gradients(offsets):
    x = torch.randn(200, dtype=torch.float64)
    module, grad = FakeQuantize("uint3", offsets=offsets, scales="learned", example=x), x.cos()
    x = (1.5 * x).requires_grad_()
    actual = torch.autograd.grad(module(x), [x, *module.parameters()], grad)
    stored = module.quantize(x).quantizer
    scale = stored.scale.requires_grad_()
    shift = {"offset": stored.offset.requires_grad_()} if offsets else {"zero_point": 4}
    y = torchq.fake_quantize(x, scale, qtype="uint3", **shift)
    for_x, for_scale, *for_offset = torch.autograd.grad(
        y, [x, scale, stored.offset][: 2 + offsets], grad
    )
    # The gain stretches the range about its centre, and the shift counts in half ranges.
    expected = [(for_scale - 3.5 * sum(for_offset)) * scale, *(g * 3.5 * scale for g in for_offset)]
    torch.testing.assert_close(actual, (for_x, *(module._pace * e.reshape(1) for e in expected)))


@each_form
def test_learning_finds_a_better_range_and_no_step_makes_a_scale_negative(form):
    x = torch.randn(4000)
    module = FakeQuantize(**form, scales="learned", example=x / 8)
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.01), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((module(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.4 * losses[0]
    module.log_gain.data.fill_(-1e4)
    assert module.quantize(x).scale > 0 and module(x).isfinite().all()


@each_form
def test_a_block_of_zeros_stays_zero_and_can_grow(form):
    x = torch.zeros(2, 32)
    x[0].normal_()
    module = FakeQuantize(**form, axis=0, scales="learned", example=x)
    assert not module(x)[1].any() and module(x.flip(0))[1].max() > 1


@pytest.mark.parametrize("scales", ["average", "learned"])
def test_freezing_holds_the_range_and_is_part_of_the_state(scales):
    x = torch.randn(50, requires_grad=True)
    module, resumed = (FakeQuantize("int4", scales=scales) for _ in range(2))
    for parameter in module.parameters():
        parameter.data.fill_(0.03)
    first = module(x)
    module.freeze()
    resumed.load_state_dict(module.state_dict())
    for each in (module, resumed):
        each(100 * x).sum().backward()
        for parameter in each.parameters():
            assert parameter.grad == 0
            parameter.data += 1  # as an optimizer's momentum would
        assert_same_bits(each(x), first)
    resumed.freeze(False)
    torch.testing.assert_close(resumed(x), first)
    resumed(100 * x).sum().backward()
    assert resumed.log_gain.grad != 0 if scales == "learned" else resumed.range.high > 1.5 * x.max()


def test_a_cast_leaves_the_range_in_float32():
    module = FakeQuantize(scales="average", momentum=0.001, example=torch.ones(1)).bfloat16()
    assert module(torch.full([1], 2.0, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert module.range.high.item() == pytest.approx(1.001)


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def checkpointed(module, reentrant=False):
    return lambda x: checkpoint(module, x, use_reentrant=reentrant)


WRAPPERS = {
    "script": lambda module: torch.jit.script(module),
    "compile": compiled,
    "checkpoint": checkpointed,
    "reentrant": lambda module: checkpointed(module, True),
}


@each_tracking
@pytest.mark.parametrize("wrap", conversions(WRAPPERS))
@pytest.mark.parametrize("form", [FORMS[0], FORMS[5]])
def test_a_wrapped_module_trains_as_the_plain_one(scales, wrap, form):
    plain = FakeQuantize(**form, scales=scales, momentum=0.5)
    wrapped = wrap(inner := copy.deepcopy(plain))
    for size in (1, 3, math.nan, 2):
        x, results = (size * torch.randn(30)).requires_grad_(), []
        for call, module in ((wrapped, inner), (plain, plain)):
            x.grad = None
            module.zero_grad()
            (y := call(x)).backward(torch.arange(30.0))
            results.append((y, x.grad, module.state_dict(), [p.grad for p in module.parameters()]))
        torch.testing.assert_close(*results, equal_nan=True)


def test_a_checkpoint_inside_compiled_code_moves_the_average_once():
    module = FakeQuantize(scales="average", momentum=0.5, example=torch.ones(1))
    compiled(checkpointed(module))(torch.full([1], 3.0, requires_grad=True)).backward()
    assert module.range.high.item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": "lsq"}, "data, average, learned"),
        ({"momentum": 0}, "momentum"),
        ({"scales": "average", "axis": 0}, "need an example"),
        ({"scales": "learned", "example": torch.tensor([math.inf])}, "NaN or an infinity"),
        ({"scales": "learned", "qtype": "mxfp4"}, "from the data"),
        ({"qtype": "nf4", "symmetric": False}, "only integer"),
        ({"qtype": "nf4", "offsets": True}, "only integer"),
        ({"scales": "average", "axis": 0, "example": torch.ones(3)}, r"\[2\] blocks"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        FakeQuantize(**options)(torch.ones(2))
