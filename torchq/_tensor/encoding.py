"""Turns values, or bare codes, into what a QTensor stores."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import QType, find_qtype
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme
from torchq._tensor.stored import Stored


def precision_of(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which values of this dtype are quantized."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def choose(
    x: Tensor,
    scheme: Scheme,
    symmetric: bool,
    scale_dtype: torch.dtype | None = None,
    tensor_scale: Tensor | None = None,
) -> Parameters:
    """Chooses each block's parameters from its range in x."""
    if find_qtype(scheme.qtype).block:
        return _choose_blocks(x, scheme, tensor_scale, encodes=False)[1]
    scale, zero_point = ops.choose_qparams.default(x, *scheme, symmetric)
    if scale_dtype is not None:
        shift = None if symmetric else zero_point
        scale = _rounded_scale(scale, scale_dtype, find_qtype(scheme.qtype), x.dtype, shift)
    return _chosen(scale, zero_point, scheme, symmetric)


def encode(
    x: Tensor, parameters: Parameters, scheme: Scheme, check: bool, seed: Tensor | None = None
) -> Stored:
    """Quantizes x by the given parameters.

    `check` says whether to check their values first. A `seed` makes the rounding stochastic.
    """
    qtype, packed_dim = find_qtype(scheme.qtype), _packed_dim(x, scheme)
    operands = parameters.operands(scheme, seed)
    if packed_dim is None:
        codes = ops._quantize.default(x, *operands, qtype.storage, check)
    else:
        codes = ops._quantize_packed.default(x, *operands, check)
    kept = _stored_copy(parameters, scheme, x.device, x.dtype)
    return Stored(codes, kept, scheme, tuple(x.shape), x.dtype, packed_dim)


def encode_dynamic(
    x: Tensor, scheme: Scheme, symmetric: bool, tensor_scale: Tensor | None = None
) -> Stored:
    """Chooses the parameters from x and quantizes it, in one pass."""
    qtype, packed_dim = find_qtype(scheme.qtype), _packed_dim(x, scheme)
    if qtype.block:
        codes, parameters = _choose_blocks(x, scheme, tensor_scale, encodes=True)
        if tensor_scale is not None:
            parameters = _stored_copy(parameters, scheme, x.device, x.dtype)
    else:
        codes, scale, zero_point = ops._quantize_dynamic.default(
            x, *scheme, symmetric, packed_dim is not None
        )
        parameters = _chosen(scale, zero_point, scheme, symmetric)
        if qtype.float8:
            codes = codes.view(qtype.storage)
    return Stored(codes, parameters, scheme, tuple(x.shape), x.dtype, packed_dim)


def adopt(codes: Tensor, parameters: Parameters, scheme: Scheme, dtype: torch.dtype) -> Stored:
    """Checks and stores a caller's codes, one for each element. Only packing copies them."""
    qtype = find_qtype(scheme.qtype)
    if codes.dtype == qtype.float8:
        codes = codes.detach().view(qtype.storage)
    if codes.dtype != qtype.storage:
        expected = qtype.float8 or qtype.storage
        raise TypeError(f"torchq: {qtype.name} codes are {expected}, but got {codes.dtype}")
    if qtype.packed and not codes.is_meta and ((codes < qtype.qmin) | (codes > qtype.qmax)).any():
        raise ValueError(
            f"torchq: {qtype.name} codes must be from {qtype.qmin} to {qtype.qmax}, "
            "one for each element as int_repr() gives them"
        )
    check_shapes(parameters, scheme, tuple(codes.shape), dtype)
    # Quantizing zeros per channel, on the CPU, makes the native op check every parameter's value.
    flat = parameters.map(lambda p: p.new_ones(p.numel(), device="cpu") if p.is_meta else p.cpu())
    flat = flat.map(torch.flatten)
    # A block that wasn't finite has a NaN scale, which is no mistake.
    spoiled = flat.scale.view(qtype.scale_dtype).float() if qtype.block else flat.scale
    flat = flat._replace(scale=flat.scale.masked_fill(spoiled.isnan(), 1))
    zeros = torch.zeros(flat.scale.shape, dtype=dtype, device="cpu")
    per_channel = Scheme(qtype.name, axis=0, block_size=None)
    ops._quantize.default(zeros, *flat.operands(per_channel), qtype.storage, check=True)
    kept = _stored_copy(parameters, scheme, codes.device, dtype)
    return Stored(codes, kept, scheme, tuple(codes.shape), dtype, None).with_codes(codes)


def requantize(source: Stored, parameters: Parameters, scheme: Scheme) -> Stored:
    """Quantizes stored codes anew. It skips decoding them where the native op can do both steps."""
    old = source.parameters
    if (
        source.qtype.is_integer
        and find_qtype(scheme.qtype).is_integer
        and old.offset is None
        and parameters.offset is None
        and source.dtype == precision_of(old.scale.dtype) == torch.float32
        and (source.scheme.per_tensor or scheme.per_tensor or source.scheme[1:] == scheme[1:])
    ):
        check_shapes(parameters, scheme, source.size, source.dtype)
        blocks = (source.scheme if scheme.per_tensor else scheme)[1:]
        codes = ops.requantize.default(
            source.unpack(),
            old.scale,
            old.zero_point,
            parameters.scale,
            parameters.zero_point,
            scheme.qtype,
            *blocks,
        )
        kept = _stored_copy(parameters, scheme, codes.device, source.dtype)
        return replace(source, parameters=kept, scheme=scheme).with_codes(codes)
    return encode(source.decode(), parameters, scheme, check=True)


def check_shapes(
    parameters: Parameters, scheme: Scheme, size: tuple[int, ...], dtype: torch.dtype
) -> None:
    """Runs the native checks of shapes and dtypes. They run on meta tensors, so read no memory."""
    operands = parameters.map(lambda parameter: parameter.to("meta")).operands(scheme)
    ops._fake_quantize.default(
        torch.empty(size, dtype=dtype, device="meta"), *operands, dtype, check=False
    )


def _packed_dim(x: Tensor, scheme: Scheme) -> int | None:
    return x.ndim - 1 if x.ndim and find_qtype(scheme.qtype).packed else None


def round_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up to a value that the 16-bit `dtype` holds, so that a scale still covers its block.

    The result keeps the scale's own dtype, because ONNX Runtime has few operators for bfloat16.
    """
    near = scale.to(dtype)
    above = near.nextafter(scale.new_full((), math.inf).to(dtype)).to(scale.dtype)
    near = near.to(scale.dtype)
    return above.where(near < scale, near)


def _rounded_scale(
    exact: Tensor, dtype: torch.dtype, qtype: QType, decoded: torch.dtype, zero_point: Tensor | None
) -> Tensor:
    """Rounds a scale up to `dtype`, or down if an outermost code would then overflow `decoded`."""
    scale = round_up(exact, dtype).clamp(max=torch.finfo(dtype).max)
    zero = exact.new_zeros(()).to(dtype)
    if zero_point is not None:
        middle = zero_point.to(exact.dtype)
        ends = scale * torch.maximum(middle - qtype.qmin, qtype.qmax - middle)
        below = scale.to(dtype).nextafter(zero).to(exact.dtype)
        return below.where(ends.to(decoded).isinf() & (scale > exact), scale).to(dtype)
    # One step down can bring an integer type's extra negative code into use, so there are two.
    for _ in range(2):
        steps: Tensor | float = qtype.top
        if qtype.is_integer:
            steps = (exact / scale * float(qtype.top)).round().clamp(max=qtype.top + 1)
        below = scale.to(dtype).nextafter(zero).to(exact.dtype)
        scale = below.where((scale * steps).to(decoded).isinf(), scale)
    return scale.to(dtype)


def _choose_blocks(
    x: Tensor, scheme: Scheme, tensor_scale: Tensor | None, encodes: bool
) -> tuple[Tensor, Parameters]:
    """Returns a block format's codes and parameters. The codes are valid only if it `encodes`."""
    if tensor_scale is None and find_qtype(scheme.qtype).has_tensor_scale:
        tensor_scale = ops.choose_qparams.default(x, "_nvfp4_tensor")[0]
    packed = _packed_dim(x, scheme) is not None
    codes, scale = ops._quantize_blocks.default(x, tensor_scale, scheme.qtype, encodes, packed)
    return codes, Parameters(scale, None, None, tensor_scale)


def _chosen(scale: Tensor, zero_point: Tensor, scheme: Scheme, symmetric: bool) -> Parameters:
    """Keeps no more of the chosen zero points than is needed, since symmetric ones are equal."""
    qtype = find_qtype(scheme.qtype)
    if not symmetric:
        return Parameters(scale, zero_point)
    if qtype.qmin or not qtype.is_integer:
        return Parameters(scale)
    return Parameters(scale, zero_point.new_full((), 2 ** (qtype.bits - 1)))


def _stored_copy(
    given: Parameters, scheme: Scheme, device: torch.device, dtype: torch.dtype
) -> Parameters:
    """Copies parameters into their stored dtypes, so that later writes to them change nothing."""
    qtype = find_qtype(scheme.qtype)
    scale, zero_point, offset, tensor_scale = given
    if not qtype.is_integer:
        zero_point = None
    if zero_point is not None and zero_point.is_floating_point():
        zero_point = zero_point.double().round().clamp(qtype.qmin, qtype.qmax)

    def keep(parameter: Tensor, kept_dtype: torch.dtype | None = None) -> Tensor:
        if scheme.per_tensor or parameter.shape != scale.shape:
            parameter = parameter.reshape(())
        if kept_dtype is None:
            kept_dtype = parameter.dtype if parameter.itemsize <= 2 else precision_of(dtype)
        if parameter.is_cpu and device.type != "cpu" and not parameter.ndim:
            # A copy would wait for the device, which a CUDA graph forbids. Filling doesn't.
            kept = torch.empty((), dtype=kept_dtype, device=device)
            return kept.fill_(parameter.detach().to(kept_dtype))
        return parameter.detach().to(device, kept_dtype, copy=True)

    return Parameters(
        keep(scale),
        None if zero_point is None else keep(zero_point, qtype.storage),
        None if offset is None else keep(offset),
        None if tensor_scale is None else keep(tensor_scale, precision_of(dtype)),
    )
