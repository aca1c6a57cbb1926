"""The functions in which transformers' recurrent layers loop over tokens, each as the engine's scan.

Each takes the arguments of the function that it is named for, as `extensions.EQUIVALENTS` says.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from torchq._library import native
from torchq._runtime.scans import scan

Found = tuple[Any, dict[str, Any]] | None


def _convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None,
    conv_state: Tensor | None = None, dilation: int = 1, **_: Any,
) -> Found:  # fmt: skip
    kept = weight.shape[-1] if conv_state is None else conv_state.shape[-1]
    if dilation != 1 or weight.ndim != 2 or not weight.shape[-1] - 1 <= kept <= native.MOST_TAPS:
        return None
    result, state = scan("short_convolution", [hidden_states.mT[:, :, None]], weight, conv_state)
    result = result[:, :, 0] if bias is None else result[:, :, 0] + bias
    result = result if activation is None else ACT2FN[activation](result)
    return result.mT.to(hidden_states.dtype), {} if state is None else {"conv_state": state}


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    output_final_state: bool, use_qk_l2norm_in_kernel: bool, **_: Any,
) -> Found:  # fmt: skip
    dtype, query, key = query.dtype, query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = (g if g.ndim == 4 else g[..., None]).float().exp()
    inputs = [query * query.shape[-1] ** -0.5, key, value, decay, beta[..., None]]
    result, state = scan("delta_rule", inputs, None, initial_state)
    return (result.to(dtype), state if output_final_state else None), {}


def _state_space(
    x: Tensor, step: Tensor, rates: Tensor, writing: Tensor, reading: Tensor, state: Tensor | None,
    skip: Tensor | None, bias: Tensor | None, softens: bool, limits: Any = None, gate: Tensor | None = None,
) -> tuple[Tensor, Any]:  # fmt: skip
    """`x` and `gate` are [sequences, tokens, heads, width], and `step` lacks the last of those."""
    step = step if bias is None else step + bias
    step = F.softplus(step) if softens else step
    step = step if limits is None else step.clamp(*limits)
    result, state = scan("state_space", [x, step[..., None], writing, reading], rates, state)
    result = result if skip is None else result + x * skip[:, None]
    return result if gate is None else result * F.silu(gate), state


def _mamba2_prompt(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    initial_states: Tensor | None, dt_softplus: bool, dt_limit: Any, return_final_states: bool, **_: Any,
) -> Found:  # fmt: skip
    found = _state_space(
        hidden_states, dt, A, B, C, initial_states, D, dt_bias, dt_softplus, dt_limit
    )
    return found if return_final_states else found[0], {}


def _mamba2_token(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, dt_softplus: bool, z: Tensor | None, **_: Any,
) -> Found:  # fmt: skip
    """Each head's step, rate, skip and bias come repeated for all of its channels."""
    skip, bias = (None if each is None else each[:, 0] for each in (D, dt_bias))
    x, writing, reading, gate = (
        None if each is None else each[:, None] for each in (hidden_states, B, C, z)
    )
    result, new = _state_space(
        x,
        dt[:, None, :, 0],
        A[:, 0, 0],
        writing,
        reading,
        state,
        skip,
        bias,
        dt_softplus,
        gate=gate,
    )  # type: ignore[arg-type]
    return result[:, 0].to(hidden_states.dtype), {"state": new.to(state.dtype)}


def _mamba_prompt(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, delta_softplus: bool, return_last_state: bool, **_: Any,
) -> Found:  # fmt: skip
    """Each channel is a head of its own, with a rate for each element of its state."""
    x, gate = hidden_states.mT[..., None], None if z is None else z.mT[..., None]
    writing, reading = B.mT[:, :, None], C.mT[:, :, None]
    result, state = _state_space(
        x, dt.mT, A, writing, reading, None, D, delta_bias, delta_softplus, gate=gate
    )
    result = result[..., 0].mT.to(x.dtype if D is None else torch.promote_types(x.dtype, D.dtype))
    return (result, state[:, :, 0]) if return_last_state else result, {}


def _mamba_token(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, dt_softplus: bool, z: Tensor | None, **_: Any,
) -> Found:  # fmt: skip
    x, gate = hidden_states[:, None, :, None], None if z is None else z[:, None, :, None]
    writing, reading = B[:, None, None], C[:, None, None]
    result, new = _state_space(
        x, dt[:, None], A, writing, reading, state, D, dt_bias, dt_softplus, gate=gate
    )
    return result[:, 0, :, 0].to(x.dtype), {"state": new.to(state.dtype)}


EQUIVALENTS = {
    **dict.fromkeys(["causal_conv1d_fn", "causal_conv1d_update"], _convolution),
    **dict.fromkeys(
        ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"], _delta_rule
    ),
    **dict.fromkeys(["chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"], _delta_rule),
    "mamba2_chunk_scan": _mamba2_prompt,
    "mamba2_selective_state_update": _mamba2_token,
    "mamba_selective_scan": _mamba_prompt,
    "mamba_selective_state_update": _mamba_token,
}
