"""From values, or from bare codes, to what a QTensor stores."""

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
    return torch.float64 if dtype == torch.float64 else torch.float32


def choose(
    x: Tensor,
    scheme: Scheme,
    symmetric: bool,
    scale_dtype: torch.dtype | None = None,
    tensor_scale: Tensor | None = None,
) -> Parameters:
    if find_qtype(scheme.qtype).block:
        return _choose_blocks(x, scheme, tensor_scale, encodes=False)[1]
    scale, zero_point = ops.choose_qparams.default(x, *scheme, symmetric)
    if scale_dtype is not None:
        scale = _rounded_scale(scale, scale_dtype, find_qtype(scheme.qtype), x.dtype, symmetric)
    return _chosen(scale, zero_point, scheme, symmetric)


def encode(
    x: Tensor, parameters: Parameters, scheme: Scheme, check: bool, seed: Tensor | None = None
) -> Stored:
    qtype, packed_dim = find_qtype(scheme.qtype), _packed_dim(x, scheme)
    operands = parameters.operands(scheme, seed)
    if packed_dim is None:
        codes = ops._quantize.default(x, *operands, qtype.storage, check)
    else:
        codes = ops._quantize_packed.default(x, *operands, check)
    kept = _kept(parameters, scheme, x.device, x.dtype)
    return Stored(codes, kept, scheme, tuple(x.shape), x.dtype, packed_dim)


def encode_dynamic(
    x: Tensor, scheme: Scheme, symmetric: bool, tensor_scale: Tensor | None = None
) -> Stored:
    qtype, packed_dim = find_qtype(scheme.qtype), _packed_dim(x, scheme)
    if qtype.block:
        codes, parameters = _choose_blocks(x, scheme, tensor_scale, encodes=True)
        if tensor_scale is not None:
            parameters = _kept(parameters, scheme, x.device, x.dtype)
    else:
        codes, scale, zero_point = ops._quantize_dynamic.default(
            x, *scheme, symmetric, packed_dim is not None
        )
        parameters = _chosen(scale, zero_point, scheme, symmetric)
        if qtype.float8:
            codes = codes.view(qtype.storage)
    return Stored(codes, parameters, scheme, tuple(x.shape), x.dtype, packed_dim)


def adopt(codes: Tensor, parameters: Parameters, scheme: Scheme, dtype: torch.dtype) -> Stored:
    """Takes one code for each element, and keeps their memory unless they have to be packed."""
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
    # Per channel and on the CPU, quantizing checks every parameter's value.
    flat = parameters.map(lambda p: p.new_ones(p.numel(), device="cpu") if p.is_meta else p.cpu())
    flat = flat.map(torch.flatten)
    # A block that wasn't finite has a NaN scale, which is no mistake.
    spoiled = flat.scale.view(qtype.scale_dtype).float() if qtype.block else flat.scale
    flat = flat._replace(scale=flat.scale.masked_fill(spoiled.isnan(), 1))
    zeros = torch.zeros(flat.scale.shape, dtype=dtype, device="cpu")
    ops._quantize.default(zeros, *flat.operands(Scheme(qtype.name, 0, None)), qtype.storage, True)
    kept = _kept(parameters, scheme, codes.device, dtype)
    return Stored(codes, kept, scheme, tuple(codes.shape), dtype, None).with_codes(codes)


def requantize(source: Stored, parameters: Parameters, scheme: Scheme) -> Stored:
    """In one pass, where the native op applies."""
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
            source.unpack(), *old[:2], *parameters[:2], scheme.qtype, *blocks
        )
        kept = _kept(parameters, scheme, codes.device, source.dtype)
        return replace(source, parameters=kept, scheme=scheme).with_codes(codes)
    return encode(source.decode(), parameters, scheme, True)


def check_shapes(
    parameters: Parameters, scheme: Scheme, size: tuple[int, ...], dtype: torch.dtype
) -> None:
    """The native checks of shapes and dtypes, which read no memory."""
    operands = parameters.map(lambda parameter: parameter.to("meta")).operands(scheme)
    ops._fake_quantize.default(
        torch.empty(size, dtype=dtype, device="meta"), *operands, dtype, False
    )


def _packed_dim(x: Tensor, scheme: Scheme) -> int | None:
    return x.ndim - 1 if x.ndim and find_qtype(scheme.qtype).packed else None


def _rounded_scale(
    exact: Tensor, dtype: torch.dtype, qtype: QType, values: torch.dtype, symmetric: bool
) -> Tensor:
    """Rounded up, so that the range still covers the block, unless its end would overflow."""
    near = exact.to(dtype)
    above = near.nextafter(near.new_full((), math.inf))
    scale = torch.where(near < exact, above, near).clamp(max=torch.finfo(dtype).max)
    # One step down brings an integer type's extra negative code within reach, hence a second.
    for _ in range(2 * symmetric):
        wide, steps = scale.to(exact.dtype), torch.full_like(exact, qtype.top)
        if qtype.is_integer:
            steps = (exact / wide * steps).round().clamp(max=qtype.top + 1)
        scale = scale.where(~(steps * wide).to(values).isinf(), scale.nextafter(near.new_zeros(())))
    return scale


def _choose_blocks(
    x: Tensor, scheme: Scheme, tensor_scale: Tensor | None, encodes: bool
) -> tuple[Tensor, Parameters]:
    if tensor_scale is None and find_qtype(scheme.qtype).has_tensor_scale:
        tensor_scale = ops.choose_qparams.default(x, "_nvfp4_tensor")[0]
    packed = _packed_dim(x, scheme) is not None
    codes, scale = ops._quantize_blocks.default(x, tensor_scale, scheme.qtype, encodes, packed)
    return codes, Parameters(scale, None, None, tensor_scale)


def _chosen(scale: Tensor, zero_point: Tensor, scheme: Scheme, symmetric: bool) -> Parameters:
    qtype = find_qtype(scheme.qtype)
    if not symmetric:
        return Parameters(scale, zero_point)
    if qtype.qmin or not qtype.is_integer:
        return Parameters(scale)
    return Parameters(scale, zero_point.new_full((), 2 ** (qtype.bits - 1)))


def _kept(
    given: Parameters, scheme: Scheme, device: torch.device, dtype: torch.dtype
) -> Parameters:
    """Copies, so that an optimizer's next step doesn't change the values."""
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
        return parameter.detach().to(device, kept_dtype, copy=True)

    return Parameters(
        keep(scale),
        None if zero_point is None else keep(zero_point, qtype.storage),
        None if offset is None else keep(offset),
        None if tensor_scale is None else keep(tensor_scale, precision_of(dtype)),
    )
