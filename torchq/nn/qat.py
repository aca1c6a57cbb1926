"""What :func:`torchq.prepare_qat` makes of each layer.

`weight` is still the float parameter. `weight_quantizer` rounds it, with a row for each output.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchq.nn._fake_quantize import FakeQuantize, gathered

__all__ = ["Conv1d", "Conv2d", "Embedding", "Linear", "TransposedLinear"]


class _Prepared(torch.nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.weight: Any
        self.bias: Any
        self._norm_place: tuple[torch.nn.Module, str]
        self._folds: bool
        self.input_quantizer: Any
        self._conv_forward: Any
        self.weight_quantizer: FakeQuantize
        raise TypeError("torchq: to get a layer for training, give torch's to torchq.prepare_qat")


class _Product(_Prepared):
    """`input_quantizer` has a static range, or is None."""

    _on_cpu: tuple[str, int, int]
    _on_cuda: tuple[str, int, int]

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        qtype, block_size, min_rows = self._on_cuda if x.is_cuda else self._on_cpu
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
            if qtype != "" and self._is_evaluating(x):
                return self._as_converted(x, weight, qtype, block_size, min_rows)
        rounds = qtype != "" and (min_rows <= 1 or x.numel() >= min_rows * x.size(-1))
        if self.input_quantizer is not None:
            # Even where this device leaves its input floating, the other needs the range.
            rounded = self.input_quantizer(x)
            x = rounded if rounds else x
        elif rounds:
            scale = torch.ops.torchq.choose_qparams(x.detach(), qtype, None, [block_size])[0]
            x = torch.ops.torchq._fake_quantize(
                x, scale, None, qtype, None, [block_size], False, None, x.dtype, False
            )
        return F.linear(x, self.weight_quantizer(weight), self.bias)

    def _is_evaluating(self, x: Tensor) -> bool:
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        if torch.jit.is_tracing() or type(x) is not Tensor or x.is_meta:
            return False
        static = self.input_quantizer
        return static is None or bool(static.range._has_started or static.range.is_set())

    def _as_converted(
        self, x: Tensor, weight: Tensor, qtype: str, block_size: int, min_rows: int
    ) -> Tensor:
        """A last bit's difference can move the next input by a step, which depth amplifies."""
        stored = self.weight_quantizer.quantize(weight.contiguous())._stored
        scale, zero_point, offset, tensor_scale = stored.parameters
        static = self.input_quantizer and self.input_quantizer._stored_for(x).scale.float()
        weights = stored.codes, scale, zero_point, *stored.scheme
        output: Tensor = torch.ops.torchq.linear.default(
            x, *weights, self.bias, offset, tensor_scale, qtype, block_size, static, min_rows
        )
        return output


class Linear(_Product, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.weight)


class TransposedLinear(_Product):
    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.weight.t())


class Embedding(_Prepared, torch.nn.Embedding):
    # Whether a row's values don't depend on the others, so that only those in use are rounded.
    _by_rows: bool

    def forward(self, input: Tensor) -> Tensor:
        table = self.weight if self._by_rows else self.weight_quantizer(self.weight)
        rows = F.embedding(
            input,
            table,
            self.padding_idx,
            scale_grad_by_freq=self.scale_grad_by_freq,
            sparse=self.sparse and self._by_rows,
        )
        if self._by_rows:
            rows = self.weight_quantizer(rows.reshape(-1, self.embedding_dim)).view_as(rows)
        return rows


class _Convolution(_Prepared):
    """A batch norm that `convert` will fold in stays where it is, and trains as it did."""

    def forward(self, input: Tensor) -> Tensor:
        matrix = self.weight.flatten(1)
        if self._folds and not self.weight_quantizer.offsets:
            early = self._early_factor()
            matrix = (self.weight_quantizer(matrix * early) / early).to(matrix.dtype)
        else:
            matrix = self.weight_quantizer(matrix)
        output: Tensor = self._conv_forward(input, matrix.view_as(self.weight), self.bias)
        return output

    def __prepare_scriptable__(self) -> "_Convolution":
        """TorchScript can't refer to a module that belongs to another, but can to its tensors."""
        self._scripted_norm = self._read_norm() if self._folds else (self.weight, self.weight, 0.0)
        return self

    def _norm(self) -> Any:
        parent, role = self._norm_place
        return parent._modules[role]

    def _read_norm(self) -> tuple[Tensor, Tensor, float]:
        norm = self._norm()
        gain = torch.ones_like(norm.running_var) if norm.weight is None else gathered(norm.weight)
        return gain, norm.running_var, float(norm.eps)

    def _factor(self) -> Tensor:
        """What folding multiplies each filter by."""
        if torch.jit.is_scripting():
            gain, variance, eps = self._scripted_norm
        else:
            gain, variance, eps = self._read_norm()
        factor = gain.detach() * (variance.to(torch.float32) + eps).rsqrt()
        return factor[:, None].to(self.weight.device)

    def _early_factor(self) -> Tensor:
        """The part of it that changes the codes, and so must come before rounding.

        The rest goes into the scales afterwards, so ranges need not chase the running variance.
        """
        factor = self._factor()
        if self.weight_quantizer._is_block_format:
            return factor.masked_fill(factor == 0, 1.0)
        ones = torch.ones_like(factor)
        return ones.copysign(factor) if self.weight_quantizer.symmetric else ones


class Conv1d(_Convolution, torch.nn.Conv1d):
    pass


class Conv2d(_Convolution, torch.nn.Conv2d):
    pass
