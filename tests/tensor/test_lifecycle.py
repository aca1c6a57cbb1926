"""A QTensor in modules, files and other processes."""

import copy
import io
import pickle
from pathlib import Path

import level_reference
import pytest
import torch
from support import ON_CUDA, assert_holds, assert_same_bits
from torch import nn
from torch.utils.data import DataLoader

import torchq
from torchq import QTensor

SAVED = Path(__file__).with_name("saved")


def samples():
    """What the files in saved/ hold."""
    x = torch.arange(-12.0, 12).reshape(4, 6) / 7
    return {
        "per tensor": torchq.quantize(x, 0.25, 3, "uint8"),
        "per channel": torchq.quantize(x.bfloat16(), qtype="int16", axis=1, symmetric=False),
        "packed": torchq.quantize(x, qtype="int3", block_size=4, scale_dtype=torch.half).t(),
        "offset": nn.Parameter(torchq.quantize(x, 0.25, qtype="uint4", offset=-1.6)),
        **{name: torchq.quantize(x, qtype=name) for name in level_reference.QTYPES},
    }


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def assert_same(actual, expected):
    assert isinstance(actual, QTensor)
    assert repr(actual.quantizer) == repr(expected.quantizer)
    assert isinstance(actual, nn.Parameter) == isinstance(expected, nn.Parameter)
    assert (actual.requires_grad, actual.nbytes) == (expected.requires_grad, expected.nbytes)
    assert_same_bits(actual.int_repr(), expected.int_repr())
    assert_same_bits(actual.dequantize(), expected.dequantize())


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "torch.save": lambda t: torch.load(saved(t)),
    # From 2.16, torch reads its old format only with weights_only=False.
    "old torch.save": lambda t: torch.load(
        saved(t, _use_new_zipfile_serialization=False), weights_only=torch.__version__ < "2.16"
    ),
}


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("name", samples())
def test_a_copy_is_equal_independent_and_still_quantized(name, duplicate):
    original = samples()[name]
    twin = duplicate(original)
    assert_same(twin, original)
    twin.detach().copy_(torch.zeros(()))
    assert_same(original, samples()[name])


def test_every_released_format_opens():
    for name, tensor in torch.load(SAVED / "format1.pt").items():
        assert_same(tensor, samples()[name])


def test_a_quantizer_that_the_first_release_pickled_opens():
    x = torch.arange(8.0).view(2, 4)
    with torch.serialization.safe_globals([torchq.Quantizer]):
        quantizer = torch.load(SAVED / "quantizer1.pt")
    assert_same(quantizer.quantize(x), torchq.quantize(x, axis=0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2.*upgrade"),
        ({"format": None}, "format is None"),
        ({"size": (6, 4000)}, "shape"),
        ({"size": (-6, 4)}, "damaged"),
        ({"size": "big"}, "damaged"),
        ({"qtype": "int5"}, "codes must be"),
        ({"qtype": "int99"}, "unknown qtype"),
        ({"block_size": (0, 1)}, "block_size"),
        ({"packed_dim": 7}, "packed_dim"),
        ({"packed_dim": 0.0}, "damaged"),
        ({"dtype": torch.int8}, "damaged"),
        ({"codes": torch.zeros(1).byte()}, "codes must be"),
        ({"codes": None}, "codes is not"),
        ({"scale": torch.ones(2, 3)}, "scale must have shape"),
        ({"tensor_scale": torch.ones(())}, "tensor_scale is for nvfp4"),
        ({"qtype": "mxfp4"}, "scale must be torch.uint8"),
        ({"qtype": "nf4", "zero_point": torch.ones(()).byte()}, "nf4 takes no zero_point"),
        ({"zero_point": torch.ones(2, 4)}, "zero_point must be"),
    ],
)
def test_damaged_state_is_refused_by_name(change, message):
    rebuild, (state, *rest) = samples()["packed"].__reduce_ex__(2)

    class Damaged:
        def __reduce__(self):
            return rebuild, ({**state, **change}, *rest)

    with pytest.raises(ValueError, match=message):
        torch.load(saved(Damaged()))


def test_map_location_moves_every_part():
    loaded = torch.load(saved(samples()["per channel"]), map_location="meta")
    assert loaded.is_meta and loaded.codes.is_meta and loaded.zero_point.is_meta


def layer():
    linear = nn.Linear(6, 4)
    linear.weight = nn.Parameter(torchq.quantize(linear.weight.detach(), qtype="int4", axis=0))
    return linear


def test_a_parameter_gets_gradients_and_loads_a_state_dict():
    first, second, x = layer(), layer(), torch.randn(3, 6)
    first(x).sum().backward()
    torch.testing.assert_close(first.weight.grad, x.sum(0).expand(4, 6))
    assert_same_bits(copy.deepcopy(first)(x), first(x))
    for assign in (False, True):
        second.load_state_dict(torch.load(saved(first.state_dict())), assign=assign)
        assert_same(second.weight, first.weight)
    with pytest.raises(RuntimeError, match="read-only"):
        torch.optim.SGD(first.parameters()).step()


def test_assigning_data_takes_the_new_codes():
    linear, other = layer(), torchq.quantize(torch.randn(5, 6))
    linear.weight.data = other
    assert_holds(linear.weight, other.dequantize())


CASTS = [
    lambda t: t.half(),
    lambda t: t.to(torch.half),
    lambda t: t.to("cpu", torch.half),
    lambda t: t.to(dtype=torch.half, non_blocking=True),
    lambda t: t.to(torch.ones(1).half()),
    lambda t: t.type(torch.half),
    lambda t: t.double().bfloat16().float().cpu().half(),
]


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_casts_change_the_dtype_and_keep_codes_and_scales(cast, mode):
    linear = layer()
    before = linear.weight.detach().clone()
    with mode():
        results = cast(before), cast(linear).weight
    for result in results:
        assert (type(result), result.dtype) == (QTensor, torch.half)
        assert_same_bits(result.int_repr(), before.int_repr())
        assert_same_bits(result.scale, before.scale)
        assert_holds(result.detach(), before.dequantize().half())
    assert_same_bits(before.int(), before.dequantize().int())


def test_moving_takes_every_part(device):
    for target in (device, "meta"):
        for moved in (samples()["per channel"].to(target), layer().to(target).weight):
            parts = moved, moved.codes, moved.scale, moved.zero_point
            assert {part.device.type for part in parts} == {target}


@pytest.mark.skipif(not ON_CUDA, reason="needs a GPU")
def test_pinning_for_cuda():
    pinned = samples()["per channel"].pin_memory()
    assert pinned.is_pinned() and pinned.scale.is_pinned()
    assert_same(pinned.cuda(non_blocking=True).cpu(), pinned)


def overwrite(tensor):
    tensor.copy_(torch.ones(()))


def test_shared_memory_carries_a_write_from_another_process():
    assert layer().share_memory().weight.is_shared()
    qt = samples()["per tensor"].share_memory_()
    process = torch.multiprocessing.get_context("fork").Process(target=overwrite, args=(qt,))
    process.start()
    process.join()
    assert_holds(qt, torch.ones(4, 6))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_gives_quantized_batches(workers):
    items = [torchq.quantize(torch.randn(3, 5) * (n + 1), qtype="int4") for n in range(4)]
    (batch,) = DataLoader(items, batch_size=4, num_workers=workers)
    assert batch.q_per_channel_axis() == 0
    assert_holds(batch, torch.stack([item.dequantize() for item in items]))


def test_reading_its_memory_directly_raises():
    qt, plain = torchq.quantize(torch.ones(4, 6)), torch.ones(4, 6)
    plain.data = qt
    for read in (qt.data_ptr, plain.sum):
        with pytest.raises(RuntimeError, match="no floating values in memory"):
            read()


@pytest.mark.torchscript
def test_a_scripted_module_that_holds_one_runs_but_is_not_saved():
    scripted = torch.jit.script(layer())
    assert scripted(torch.ones(6)).shape == (4,)
    with pytest.raises(RuntimeError, match="no floating values in memory"):
        torch.jit.save(scripted, io.BytesIO())
