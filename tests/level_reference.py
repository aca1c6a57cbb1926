"""The types that aren't integers, by searching their lists of levels."""

import math

import reference
import torch

ELEMENT_TYPES = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1", "nf4"]
# Each block format's element type and block size.
BLOCK_FORMATS = {
    "mxfp8": ("float8_e4m3fn", 32),
    "mxfp4": ("float4_e2m1", 32),
    "nvfp4": ("float4_e2m1", 16),
}
QTYPES = [*ELEMENT_TYPES, *BLOCK_FORMATS]

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_NF4 = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
LEVELS = {
    "float8_e4m3fn": torch.arange(256).byte().view(torch.float8_e4m3fn).float(),
    "float8_e5m2": torch.arange(256).byte().view(torch.float8_e5m2).float(),
    "float4_e2m1": torch.cat([_E2M1, -_E2M1]),
    "nf4": torch.tensor(_NF4),
}


def storage(qtype):
    return getattr(torch, qtype) if qtype.startswith("float8") else torch.uint8


def finite_levels(qtype):
    """In ascending order, with one zero."""
    return (LEVELS[qtype][LEVELS[qtype].isfinite()] + 0.0).unique()


def largest(qtype):
    return finite_levels(qtype)[-1].item()


def nearest(ratio, qtype):
    """The codes' bits."""
    number = ratio.double().nan_to_num(0, math.inf, -math.inf).contiguous()
    grid = finite_levels(qtype)
    if qtype == "nf4":
        return torch.bucketize(number, ((grid[1:] + grid[:-1]) / 2).double()).byte()
    grid = grid[grid >= 0].double()
    middles = (grid[1:] + grid[:-1]) / 2
    down, up = (torch.bucketize(number.abs(), middles, right=side) for side in (False, True))
    codes = down.where(down % 2 == 0, up) + number.signbit() * (len(LEVELS[qtype]) // 2)
    return codes.masked_fill(ratio.isnan(), 0x7F if qtype.startswith("float8") else 0).byte()


def levels_of(ratio, qtype):
    return LEVELS[qtype][nearest(ratio, qtype).long()].to(ratio.dtype).where(~ratio.isnan(), ratio)


def inside(ratio, qtype):
    """Whether a grid that went on beyond the largest level would round the same."""
    below, top = finite_levels(qtype)[-2:].tolist()
    if qtype == "nf4":
        return ratio.abs() <= top
    tie = top + (top - below) / 2
    return ratio.abs() <= tie if qtype == "float8_e4m3fn" else ratio.abs() < tie


def spread(scale, x, **blocks):
    return reference.spread(scale.to(reference.precision(x.dtype)), x.shape, **blocks).contiguous()


def magnitudes(x, **blocks):
    shape, index = reference.block_index(x.shape, **blocks)
    values = x.to(reference.precision(x.dtype)).abs().flatten()
    start = values.new_zeros(math.prod(shape))
    return start.scatter_reduce(0, index.flatten(), values, "amax").reshape(shape)


def divided(tensor, number):
    """torch would multiply by a number's reciprocal."""
    return tensor / torch.full_like(tensor, number)


def block_format(x, qtype, tensor_scale=None):
    """Each element's ratio and scale, the scales' bytes, and the tensor scale."""
    element, block = BLOCK_FORMATS[qtype]
    blocks = {"block_size": block} if x.ndim else {}
    x = x.to(reference.precision(x.dtype))
    most = magnitudes(x, **blocks)
    if qtype == "nvfp4":
        if tensor_scale is None:
            whole = magnitudes(x.nan_to_num(0, 0, 0))
            tensor_scale = divided(whole, 448 * 6).where(whole > 0, 1)
        wanted = (divided(most, 6) / tensor_scale.expand_as(most).contiguous()).clamp(min=2**-6)
        bits = nearest(wanted, "float8_e4m3fn").masked_fill(~most.isfinite(), 0x7F)
        own = LEVELS["float8_e4m3fn"][bits.long()]
    else:
        tensor_scale = x.new_ones(())
        exponent = most.frexp().exponent - 1 - math.floor(math.log2(largest(element)))
        exponent = exponent.clamp(-127, 127).masked_fill(most == 0, -127)
        bits = (exponent + 127).masked_fill(~most.isfinite(), 255).byte()
        own = (2.0 ** exponent.double()).masked_fill(bits == 255, math.nan)
    own = spread(own, x, **blocks)
    multiplier = (1 / tensor_scale).expand_as(own).contiguous() / own
    return x * multiplier, own * tensor_scale, bits, tensor_scale
