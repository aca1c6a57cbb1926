"""Run this to make its file anew. That needs auto-round 0.16.1, which is large to install.

It packs a 64x64 layer in each variant of GPTQ and AWQ, and keeps a digest of what its own reader
makes of that in float16.
"""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import save_file

PATH = Path(__file__).parent / "storage/formats/packed_layers.safetensors"


def digest(weight):
    """Adding zero makes both zeros alike."""
    return hashlib.sha256((weight.half() + 0.0).contiguous().numpy().tobytes()).hexdigest()


def gptq(version, bits, size, *, symmetric=False, scattered=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    module = qlinear_torch_zp if version == 1 else qlinear_torch
    layer, linear = module.QuantLinear(bits, size, 64, 64, False), torch.nn.Linear(64, 64, False)
    layer.device = "cpu"
    scales = ((1 + torch.rand(64, 64 // size)) / 4 / 2**bits).half().float()
    zeros = torch.randint(2 - version, 2**bits, scales.shape)
    layer.pack(linear, scales, torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros)
    order = torch.randperm(64) if scattered else torch.arange(64)
    layer.register_buffer("g_idx", (order // size).int())
    return layer.state_dict(), layer(torch.eye(64)).T


def awq():
    from auto_round.export.export_to_awq import utils

    scales, zeros = ((1 + torch.rand(2, 64)) / 64).half().float(), torch.randint(16, (2, 64))
    layer = utils.WQLinear_GEMM.from_linear(
        torch.nn.Linear(64, 64, False), 4, 32, False, scales, zeros
    )
    return layer.state_dict(), utils.dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales, 4, 32
    ).T


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = {f"v{v}-{bits}": gptq(v, bits, 32) for v in (1, 2) for bits in range(2, 9)}
    layers["v1-4-symmetric"] = gptq(1, 4, 32, symmetric=True)
    layers["v1-4-rows"] = gptq(1, 4, 64)
    layers |= {f"v1-4-scattered{n}": gptq(1, 4, 32, scattered=True) for n in ("", "-again")}
    layers["awq-4"] = awq()
    tensors = {
        f"{n}.{role}": x.contiguous() for n, (own, _) in layers.items() for role, x in own.items()
    }
    save_file(tensors, PATH, {name: digest(weight) for name, (_, weight) in layers.items()})
