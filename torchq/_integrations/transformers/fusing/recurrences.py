"""The functions in which transformers' recurrent layers loop over tokens, as the engine's scans.

Each takes the arguments of the function that it is named for, as `extensions.EQUIVALENTS` says.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.cache_utils import LinearAttentionLayer

from torchq._library import native
from torchq._runtime.scans import scan

Found = tuple[Any, list[tuple[Tensor, Tensor]]] | None


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state: Tensor | None = None,
    dilation: int = 1,
    **_: Any,
) -> Found:
    taps = weight.shape[-1]
    kept = taps if conv_state is None else conv_state.shape[-1]
    if dilation != 1 or weight.ndim != 2 or not taps - 1 <= kept <= native.MOST_TAPS:
        return None
    result, state = scan("short_convolution", [hidden_states.mT[:, :, None]], weight, conv_state)
    result = result[:, :, 0] if bias is None else result[:, :, 0] + bias
    result = result if activation is None else ACT2FN[activation](result)
    return result.mT.to(hidden_states.dtype), [] if conv_state is None else [(conv_state, state)]


def _cached_convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None,
    state_idx: int,
    kwargs: dict[str, Any],
    **_: Any,
) -> Found:
    """For several tokens, the model would join them to the state, and so leave the engine."""
    layer = None if cache is None else cache.layers[layer_idx]
    if layer is None or layer.record_past or "dilation" in kwargs:
        return None
    if not layer.is_conv_states_initialized[state_idx]:
        options = {"state_idx": state_idx, "conv_kernel_size": conv1d.kernel_size[0]}
        LinearAttentionLayer.lazy_initialization(layer, conv_states=hidden_states, **options)
    state, count = layer.conv_states[state_idx], layer.cumulative_length_linear
    found = _convolution(hidden_states, conv1d.weight.squeeze(1), conv1d.bias, activation, state)
    if found is not None and state_idx == 0:
        found[1].append((count, count + hidden_states.shape[-1]))
    return found


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    **_: Any,
) -> Found:
    dtype, query, key = query.dtype, query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = (g if g.ndim == 4 else g[..., None]).float().exp()
    inputs = [query * query.shape[-1] ** -0.5, key, value, decay, beta[..., None]]
    result, state = scan("delta_rule", inputs, None, initial_state)
    return (result.to(dtype), state if output_final_state else None), []


def _step(raw: Tensor, bias: Tensor | None, softens: bool) -> Tensor:
    step = raw if bias is None else raw + bias
    return F.softplus(step) if softens else step


def _finished(result: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    """Adds each head's share of its input to a state space's result, and gates that."""
    result = result if skip is None else result + x * skip[:, None]
    return result if gate is None else result * F.silu(gate)


def _mamba2_prompt(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: Any,
    return_final_states: bool,
    **_: Any,
) -> Found:
    step = _step(dt, dt_bias, dt_softplus)
    step = step if dt_limit is None else step.clamp(*dt_limit)
    result, state = scan("state_space", [hidden_states, step[..., None], B, C], A, initial_states)
    result = _finished(result, hidden_states, D, None)
    return (result, state) if return_final_states else result, []


def _mamba2_token(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
    **_: Any,
) -> Found:
    """Each head's step, rate, skip and bias come repeated for all of its channels."""
    skip, bias = (None if each is None else each[:, 0] for each in (D, dt_bias))
    x, step = hidden_states[:, None], _step(dt[:, None, :, 0], bias, dt_softplus)
    inputs = [x, step[..., None], B[:, None], C[:, None]]
    result, new = scan("state_space", inputs, A[:, 0, 0], state)
    result = _finished(result, x, skip, None if z is None else z[:, None])
    return result[:, 0].to(x.dtype), [(state, new.to(state.dtype))]


def _mamba_prompt(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    return_last_state: bool,
    **_: Any,
) -> Found:
    """Each channel is a head of its own, with a rate for each element of its state."""
    x, step = hidden_states.mT[..., None], _step(dt.mT, delta_bias, delta_softplus)
    inputs = [x, step[..., None], B.mT[:, :, None], C.mT[:, :, None]]
    result, state = scan("state_space", inputs, A, None)
    result = _finished(result, x, D, None if z is None else z.mT[..., None])
    result = result[..., 0].mT.to(x.dtype if D is None else torch.promote_types(x.dtype, D.dtype))
    return (result, state[:, :, 0]) if return_last_state else result, []


def _mamba_token(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
    **_: Any,
) -> Found:
    x, step = hidden_states[:, None, :, None], _step(dt[:, None], dt_bias, dt_softplus)
    inputs = [x, step[..., None], B[:, None, None], C[:, None, None]]
    result, new = scan("state_space", inputs, A, state)
    result = _finished(result, x, D, None if z is None else z[:, None, :, None])
    return result[:, 0, :, 0].to(x.dtype), [(state, new.to(state.dtype))]


EQUIVALENTS: dict[str, Callable[..., Found]] = {
    "causal_conv1d_forward": _cached_convolution,
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_update": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_prompt,
    "mamba2_selective_state_update": _mamba2_token,
    "mamba_selective_scan": _mamba_prompt,
    "mamba_selective_state_update": _mamba_token,
}
