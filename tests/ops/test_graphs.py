"""The ops in TorchScript, torch.compile and torch.export."""

import io

import pytest
import torch
from support import assert_same_bits, bits_of, conversions, ops
from torch import nn
from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE


class Network(nn.Module):
    """Every public op, through each kind of overload."""

    def __init__(self):
        super().__init__()
        # torch.export.save had no name for the dtype of MX's scales in torch 2.11.
        self.format = "mxfp8" if torch.float8_e8m0fnu in _TORCH_TO_SERIALIZE_DTYPE else "nvfp4"
        self.weight = nn.Parameter(torch.randn(6))
        self.scale = nn.Parameter(torch.rand(6) * 0.02 + 0.01)
        self.zero_point = nn.Parameter(torch.randn(6) * 3)

    def forward(self, x):
        codes = torch.ops.torchq.quantize(x, self.scale, self.zero_point, axis=-1)
        x = torch.ops.torchq.dequantize(codes, self.scale, self.zero_point, "int8", -1)
        x = x * torch.ops.torchq.fake_quantize(self.weight, self.scale[0], 3, "int4")
        codes, scale, zero_point = torch.ops.torchq.quantize_dynamic(x, "uint4", None, [4], False)
        x = torch.ops.torchq.dequantize(codes, scale, zero_point, "uint4", None, [4])
        scale, zero_point = torch.ops.torchq.choose_qparams(x, block_size=[2, -1])
        x = torch.ops.torchq.fake_quantize(x, scale, zero_point, block_size=[2, -1])
        x = torch.ops.torchq.fake_quantize_offset(x, self.scale, self.weight, axis=1)
        codes = torch.ops.torchq.quantize(x, self.scale, None, "float8_e4m3fn", 1)
        x = torch.ops.torchq.dequantize(codes, self.scale, axis=1)
        codes, scale, tensor_scale = torch.ops.torchq.quantize_blocks(x, self.format)
        x = torch.ops.torchq.dequantize_blocks(codes, scale, tensor_scale, self.format)
        x = x + torch.ops.torchq.fake_quantize_blocks(x, "nvfp4")
        codes, low, high = torch.ops.torchq.quantize_range(x, -self.scale[0] * 9, self.scale[1] * 9)
        x = torch.ops.torchq.dequantize_range(codes, low, high)
        return torch.ops.torchq.dequantize(torch.ops.torchq.quantize(x, 0.001, 5), 0.001, 5)


def reloaded(library, program):
    file = io.BytesIO()
    library.save(program, file)
    file.seek(0)
    return library.load(file)


def exported(model, x):
    dynamic = {"x": {0: torch.export.Dim("rows", min=4)}}
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic)
    return reloaded(torch.export, program).module()


CONVERSIONS = {
    "script": lambda model, x: reloaded(torch.jit, torch.jit.script(model)),
    "trace": lambda model, x: reloaded(torch.jit, torch.jit.trace(model, x)),
    "export": exported,
    "compile": lambda model, x: torch.compile(model, fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("convert", conversions(CONVERSIONS))
def test_a_converted_model_trains_and_runs_as_the_original(device, convert, recording):
    model = Network().to(device)
    with torch.set_grad_enabled(recording):
        converted = convert(model, torch.randn(8, 6, device=device))
    # TorchScript optimizes a graph after its first runs.
    for rows in (9, 12, 12, 12):
        x = torch.randn(rows, 6, device=device, requires_grad=True)
        with torch.no_grad():
            assert_same_bits(converted(x), model(x))
        actual, expected = (
            torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()])
            for m in (converted, model)
        )
        torch.testing.assert_close(actual, expected)


def test_compiled_code_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(
        Network().to(device), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    compiled(torch.randn(9, 6, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (10, 33, 64):
            assert compiled(torch.randn(rows, 6, device=device)).shape == (rows, 6)


@pytest.mark.parametrize("recording", [True, False])
def test_a_decomposed_program_gives_the_same_values(device, recording):
    model, x = Network().to(device), torch.randn(8, 6, device=device)
    with torch.set_grad_enabled(recording):
        program = torch.export.export(model, (x,)).run_decompositions()
    assert_same_bits(program.module()(x), model(x))


@pytest.mark.torchscript
def test_scripted_codes_follow_the_mode():
    @torch.jit.script
    def function(x):
        return torch.ops.torchq.quantize(x, 0.1, block_size=None)

    x = torch.randn(4, requires_grad=True)
    for _ in range(4):
        assert (function(x).dtype, function(x.detach()).dtype) == (torch.float32, torch.int8)


def test_out_compiles(device):
    def function(x, scale, out):
        return ops.quantize(x, scale, out=out) + 1

    x, scale = torch.randn(9, device=device), torch.tensor(0.1, device=device)
    out = torch.zeros_like(x, dtype=torch.int8)
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(x, scale, out)
    assert_same_bits(out, ops.quantize(x, scale))
    assert_same_bits(result, out + 1)


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("blocks", [{}, {"axis": 1}, {"block_size": [2, 3]}], ids=str)
def test_opcheck(device, blocks, recording):
    x = torch.randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    codes, scale, zero_point = ops.quantize_dynamic(x, **blocks)
    if recording:
        x, codes, scale, zero_point = (
            t.float().requires_grad_() for t in (x, codes, scale, zero_point)
        )
    for op, operand in ((ops.quantize, x), (ops.dequantize, codes), (ops.fake_quantize, x)):
        torch.library.opcheck(op.default, (operand, scale, zero_point), blocks)
        torch.library.opcheck(op.int_zero_point, (operand, scale, 3), blocks)
        if not blocks:
            torch.library.opcheck(op.scalar, (operand, 0.1, 3))
        if not recording:
            out = torch.empty_like(op(operand, scale, **blocks))
            torch.library.opcheck(op.out, (operand, scale), {**blocks, "out": out})
    offset = scale.detach().requires_grad_(recording)
    torch.library.opcheck(ops.quantize_offset, (x, scale, offset), blocks)
    torch.library.opcheck(ops.dequantize_offset, (codes, scale, offset), blocks)
    torch.library.opcheck(ops.requantize, (codes, scale, zero_point, offset), blocks)
    if not blocks:
        torch.library.opcheck(ops.quantize_range, (x, scale, zero_point.float()))
        torch.library.opcheck(ops.dequantize_range, (codes, scale, zero_point.float()))
    for op in (ops.choose_qparams, ops.quantize_dynamic):
        torch.library.opcheck(op.default, (x,), blocks)


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("qtype", ["mxfp8", "mxfp4", "nvfp4"])
def test_opcheck_of_block_formats(device, qtype, recording):
    x = torch.randn(40, 3, device=device).t().requires_grad_(recording)
    # torch's check of the schema can't compare float8 tensors, so it gets their bits, and the leaf.
    codes, scale, tensor_scale = ops.quantize_blocks(x, qtype)
    codes = codes.detach().requires_grad_() if recording else bits_of(codes)
    torch.library.opcheck(ops.fake_quantize_blocks, (x, qtype))
    torch.library.opcheck(ops.dequantize_blocks, (codes, bits_of(scale), tensor_scale, qtype))
    torch.library.opcheck(ops._quantize_blocks, (x, None, qtype, True, False))
    others = "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(ops.quantize_blocks, (x, qtype), test_utils=others)


# opcheck's own test of this sums every output, and torch has no sum of float8 scales.
@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("qtype", ["mxfp8", "mxfp4", "nvfp4"])
def test_compiled_quantize_blocks_gives_the_eager_parts_and_gradient(device, qtype, recording):
    torch.compiler.reset()

    def eager(x):
        return torch.ops.torchq.quantize_blocks(x, qtype)

    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in (40, 3), (71, 5):
        x = torch.randn(shape, device=device).t().requires_grad_(recording)
        actual, expected = compiled(x), eager(x)
        for part, expected_part in zip(actual, expected, strict=True):
            assert_same_bits(part, expected_part)
        if recording:
            grad = torch.randn_like(x)
            assert_same_bits(
                *(torch.autograd.grad(parts[0], x, grad)[0] for parts in (actual, expected))
            )


class Table(nn.Module):
    def __init__(self, qtype):
        super().__init__()
        self.qtype = qtype
        parts = ops.quantize_blocks(torch.randn(4, 64), qtype)
        for name, part in zip(("codes", "scale", "tensor_scale"), parts, strict=True):
            self.register_buffer(name, part)

    def forward(self):
        return torch.ops.torchq.dequantize_blocks(
            self.codes, self.scale, self.tensor_scale, self.qtype
        )


@pytest.mark.parametrize("qtype", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.torchscript
def test_a_scripted_module_stores_a_block_format(qtype):
    table = Table(qtype)
    assert_same_bits(reloaded(torch.jit, torch.jit.script(table))(), table())


def test_opcheck_of_packed_storage(device):
    x, scheme = torch.randn(3, 11, device=device), ("int3", None, [4])
    packed, *parameters = ops._quantize_dynamic(x, *scheme, False, True)
    torch.library.opcheck(ops._quantize_dynamic, (x, *scheme, False, True))
    torch.library.opcheck(ops._quantize_packed, (x, *parameters, *scheme, False, None, True))
    torch.library.opcheck(
        ops._dequantize_packed, (packed, *parameters, *scheme, False, None, x.shape, x.dtype)
    )
    torch.library.opcheck(ops._unpack, (packed, "int3", x.shape))
    torch.library.opcheck(ops._pack, (ops._unpack(packed, "int3", x.shape), "int3"))
