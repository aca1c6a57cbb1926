"""The ops' definitions in plain PyTorch: slow, and independent of the library."""

import math

import torch

QTYPES = [f"{kind}{bits}" for bits in (2, 3, 4, 5, 6, 7, 8, 16) for kind in ("int", "uint")]
QTYPES.append("int32")
PACKED_QTYPES = QTYPES[:12]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def bits_of(qtype):
    return int(qtype.removeprefix("u").removeprefix("int"))


def limits(qtype):
    levels = 2 ** bits_of(qtype)
    return (0, levels - 1) if qtype[0] == "u" else (-levels // 2, levels // 2 - 1)


def storage(qtype):
    return getattr(torch, f"{'uint' if qtype[0] == 'u' else 'int'}{max(8, bits_of(qtype))}")


def precision(*dtypes):
    return torch.float64 if torch.float64 in dtypes else torch.float32


def rounded(values, dtype):
    """To 16 bits by way of float32, which torch's own cast skips from 2.16."""
    return values.to(precision(dtype)).to(dtype)


def block_index(shape, axis=None, block_size=None):
    """The scale's shape, and for each element the flat index of its scale."""
    if block_size is not None:
        given = [block_size] if isinstance(block_size, int) else list(block_size)
        extents = [1] * (len(shape) - len(given)) + given
    else:
        extents = [
            1 if axis is not None and d == axis % len(shape) else -1 for d in range(len(shape))
        ]
    index, grid = torch.zeros((), dtype=torch.int64), []
    for size, extent in zip(shape, extents, strict=True):
        grid.append(1 if extent == -1 else -(-size // extent))
        along = torch.arange(size) // (max(size, 1) if extent == -1 else extent)
        index = index[..., None] * grid[-1] + along
    if block_size is None:
        grid = [] if axis is None else [shape[axis]]
    return tuple(grid), index


def spread(parameter, shape, **blocks):
    flat = parameter.flatten()
    return flat[0].expand(shape) if len(flat) == 1 else flat[block_index(shape, **blocks)[1]]


def zero_points(zero_point, qtype, shape, **blocks):
    if zero_point is None:
        return torch.zeros(shape, dtype=torch.float64)
    return spread(zero_point.double().round().clamp(*limits(qtype)), shape, **blocks)


def unclamped_codes(x, scale, zero_point, qtype, **blocks):
    dtype = precision(x.dtype)
    ratio = x.to(dtype) / spread(scale.to(dtype), x.shape, **blocks).contiguous()
    return ratio.round().double() + zero_points(zero_point, qtype, x.shape, **blocks)


def floating_codes(x, scale, zero_point=None, qtype="int8", **blocks):
    return unclamped_codes(x, scale, zero_point, qtype, **blocks).clamp(*limits(qtype)) + 0.0


def quantize(x, scale, zero_point=None, qtype="int8", **blocks):
    codes = floating_codes(x, scale, zero_point, qtype, **blocks)
    codes = codes.where(~codes.isnan(), zero_points(zero_point, qtype, x.shape, **blocks))
    return codes.long().to(storage(qtype))


def dequantize(q, scale, zero_point=None, qtype="int32", dtype=None, **blocks):
    dtype = dtype or scale.dtype
    wide = precision(dtype, scale.dtype)
    steps = q.double() - zero_points(zero_point, qtype, q.shape, **blocks)
    return rounded(steps.to(wide) * spread(scale.to(wide), q.shape, **blocks), dtype)


def fake_quantize(x, scale, zero_point=None, qtype="int8", **blocks):
    codes = floating_codes(x, scale, zero_point, qtype, **blocks)
    return dequantize(codes, scale.to(precision(x.dtype)), zero_point, qtype, x.dtype, **blocks)


def choose_qparams(x, qtype="int8", symmetric=True, **blocks):
    """For finite blocks, away from overflow and underflow."""
    shape, index = block_index(x.shape, **blocks)
    values = x.to(precision(x.dtype)).flatten()
    start = values.new_zeros(math.prod(shape))
    low, high = (start.scatter_reduce(0, index.flatten(), values, how) for how in ("amin", "amax"))
    qmin, qmax = limits(qtype)
    middle = (qmin + qmax + 1) // 2
    extent = torch.maximum(high, -low) if symmetric else high - low
    scale = extent / torch.full_like(extent, qmax - (middle if symmetric else qmin))
    scale = scale.where(extent != 0, 1)
    zero_point = (qmin - low / scale).double().round().clamp(qmin, qmax).long()
    if symmetric:
        zero_point.fill_(middle)
    return scale.reshape(shape), zero_point.to(storage(qtype)).reshape(shape)


def gradients(op, grad, operand, scale, zero_point, qtype, **blocks):
    """The table of straight-through gradients, in float64: for the input, scale and zero point.

    Each parameter's gradient comes with the sum of its terms' magnitudes, which bounds its error.
    """
    shape = operand.shape
    wide = precision(*((grad.dtype, scale.dtype) if op == "dequantize" else (operand.dtype,)))
    s = spread(scale.to(wide).double(), shape, **blocks)
    z = zero_points(zero_point, qtype, shape, **blocks)
    x, grad = operand.double(), grad.double()
    if op == "dequantize":
        terms, size = (s, x - z, -s), (x - z).abs()
    else:
        unclamped = unclamped_codes(operand, scale, zero_point, qtype, **blocks)
        q = unclamped.clamp(*limits(qtype))
        inside = (q == unclamped).double()
        if op == "quantize":
            terms, size = (inside / s, -inside * x / s**2, inside), inside * x.abs() / s**2
        else:
            terms, size = (inside, q - z - inside * x / s, (inside - 1) * s), (q - z).abs() + 1

    def total(term, parameter):
        index = block_index(shape, **blocks)[1].flatten() * (parameter.numel() > 1)
        sums = torch.zeros(parameter.numel(), dtype=torch.float64)
        return sums.index_add(0, index, term.flatten()).reshape(parameter.shape)

    zero_point = scale if zero_point is None else zero_point
    return (
        grad * terms[0],
        (total(grad * terms[1], scale), total(grad.abs() * size, scale)),
        (total(grad * terms[2], zero_point), total((grad * terms[2]).abs(), zero_point)),
    )


def pack(codes, qtype):
    bits = bits_of(qtype)
    rows = codes.reshape(codes.shape or (1,)).long()
    stream = ((rows[..., None] >> torch.arange(bits)) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 8))
    return (stream.unflatten(-1, (stream.shape[-1] // 8, 8)) << torch.arange(8)).sum(-1).byte()


def offset_codes(x, scale, offset, qtype, **blocks):
    """Floating, so that NaN stays NaN."""
    dtype = precision(x.dtype)
    shifted = x.to(dtype) - spread(offset.to(dtype), x.shape, **blocks)
    return floating_codes(shifted, scale, None, qtype, **blocks)


def offset_values(q, scale, offset, dtype, **blocks):
    wide = precision(dtype, scale.dtype)
    product = dequantize(q, scale, dtype=wide, **blocks)
    return rounded(product + spread(offset.to(wide), q.shape, **blocks), dtype)


def range_codes(x, low, high, qtype):
    """MXNet's formulas, saturated. The ends are float32 tensors."""
    x = x.float()
    if qtype == "uint8":
        steps = (x - low) * (torch.tensor(255.0) / (high - low))
        return (steps.double() + 0.5).clamp(0, 255).trunc().nan_to_num().byte()
    steps = x.abs() * (torch.tensor(127.0) / torch.maximum(low.abs(), high.abs()))
    return (x.sign() * (steps + 0.5).clamp(max=127).trunc()).nan_to_num().char()


def range_values(q, low, high):
    if q.dtype == torch.uint8:
        return q.float() * ((high - low) / 255) + low
    return q.float() * (torch.maximum(low.abs(), high.abs()) / 127)
