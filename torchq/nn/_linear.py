"""The quantized linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchq._calibration.weights import quantize_weights
from torchq._library import native
from torchq._recipes import Activations, Recipe
from torchq._tensor.qtensor import QTensor
from torchq.nn._matrix import Matrix, as_matrix, keeping_dtype


class Linear(torch.nn.Linear):
    """``input @ weight.T + bias``, on the stored codes. The input and the bias have gradients.

    Args:
        weight: A row for each output, or the `matrix` of a layer to tie this one to.
        cpu_activations, cuda_activations: How the input is quantized on that device, if at all.
        input_scale: A calibrated scale for the whole input, in place of one chosen for each block.

    >>> weight = torchq.quantize(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), scale=0.5)
    >>> torchq.nn.Linear(weight)(torch.tensor([1.0, 10.0]))
    tensor([21., 43.])
    """

    input_scale: Tensor | None

    def __init__(
        self,
        weight: QTensor | Matrix,
        bias: Tensor | None = None,
        *,
        cpu_activations: Activations | None = None,
        cuda_activations: Activations | None = None,
        input_scale: Tensor | float | None = None,
    ) -> None:
        # It is an nn.Linear so that libraries such as PEFT know it, but has no float weight.
        torch.nn.Module.__init__(self)
        self.matrix = as_matrix(weight)
        self.out_features, self.in_features = self.matrix.rows, self.matrix.columns
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_parameter("bias", bias)
        if input_scale is None and any(a and a.static for a in (cpu_activations, cuda_activations)):
            raise ValueError(
                "torchq: static activations need an input_scale, which quantize_model calibrates"
            )
        if input_scale is not None:
            if cpu_activations is None and cuda_activations is None:
                raise ValueError("torchq: input_scale needs cpu_activations or cuda_activations")
            input_scale = torch.as_tensor(input_scale).detach().reshape(())
            input_scale = input_scale.to(self.matrix.codes.device, torch.float32, copy=True)
        self.register_buffer("input_scale", input_scale)
        self._on_cpu = plain_activations(cpu_activations, input_scale is not None)
        self._on_cuda = plain_activations(cuda_activations, input_scale is not None)

    @staticmethod
    def from_float(layer: torch.nn.Linear, recipe: Recipe | str = "int8") -> "Linear":
        """A new layer, which shares the bias."""
        recipe = Recipe.of(recipe)
        return Linear(
            quantize_weights(layer.weight, recipe.weights),
            layer.bias,
            cpu_activations=recipe.cpu_activations,
            cuda_activations=recipe.cuda_activations,
        )

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.matrix.forward()

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            direct: Tensor | None = self._call_directly(input)
            if direct is not None:
                return direct
        matrix = self.matrix
        qtype, block_size, min_rows = self._on_cuda if input.is_cuda else self._on_cpu
        output: Tensor = torch.ops.torchq.linear(
            input,
            matrix.codes,
            matrix.scale,
            matrix.zero_point,
            matrix.qtype,
            matrix.axis,
            matrix.block_size,
            self.bias,
            matrix.offset,
            matrix.tensor_scale,
            None if qtype == "" else qtype,
            block_size,
            None if qtype == "" else self.input_scale,
            min_rows,
        )
        return output

    def _call_directly(self, input: Any) -> Any:
        """Each look-up through torch.ops or Module.__getattr__ costs as much as many weights."""
        if is_dynamo_compiling() or type(input) is not Tensor or "bias" not in self._parameters:
            return None
        matrix: Any = self._modules["matrix"]
        return native.linear(
            input,
            matrix._buffers,
            matrix.qtype,
            matrix.axis,
            matrix.block_size,
            self._parameters["bias"],
            self._on_cuda if input.is_cuda else self._on_cpu,
            self._buffers["input_scale"],
        )

    def extra_repr(self) -> str:
        details = [f"bias={self.bias is not None}"]
        for device, (qtype, size, _) in (("cpu", self._on_cpu), ("cuda", self._on_cuda)):
            blocks = "per row" if size == -1 else f"in blocks of {size}"
            blocks = blocks if self.input_scale is None else "calibrated"
            details += [f"{device}_activations={qtype} {blocks}"] * bool(qtype)
        return ", ".join(details)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            kept = tensor is self._buffers["input_scale"]
            return keeping_dtype(fn, tensor) if kept else fn(tensor)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]


class TransposedLinear(Linear):
    """A Linear whose `weight` reads with a column for each output, as in transformers' Conv1D."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.matrix.forward().t()


def plain_activations(activations: Activations | None, is_static: bool) -> tuple[str, int, int]:
    """In types that TorchScript can hold."""
    if activations is None:
        return "", -1, 0
    return activations.qtype, -1 if is_static else activations.block_size, activations.min_rows
