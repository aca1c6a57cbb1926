"""Linear layers, which multiply their input by the stored codes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchq._linear_op import InputScheme, describe_blocks, linear
from torchq._recipes import Activations, Recipe, input_scheme_of
from torchq._rounding.weights import quantize_weights
from torchq._tensor.qtensor import QTensor
from torchq.nn._kinds.kind import LayerKind
from torchq.nn._layers import QuantizedLayer, published_as, rounded_input
from torchq.nn._matrix import Matrix, as_matrix
from torchq.nn._prepared import FakeQuantizedLayer
from torchq.nn._read_only import read_only


@published_as("torchq.nn.Linear")
class Linear(QuantizedLayer, torch.nn.Linear):
    """Computes ``input @ weight.T + bias`` on the stored codes.

    The input and the bias have gradients, so adapters can train beside the layer.

    Args:
        weight: A row for each output, or the `matrix` of a layer to tie this one to.
        bias: One number for each output, or None.
        cpu_activations: How the input is rounded on the CPU. With None, it stays floating.
        cuda_activations: The same, on a GPU.
        input_scale: A calibrated scale for the whole input, in place of one chosen for each block.

    Examples:
        >>> weight = torchq.quantize(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), scale=0.5)
        >>> torchq.nn.Linear(weight)(torch.tensor([1.0, 10.0]))
        tensor([21., 43.])
    """

    input_scale: Tensor | None
    _cpu_input: InputScheme | None
    _cuda_input: InputScheme | None

    @torch.inference_mode(False)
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
        if bias is not None and bias.is_inference():
            bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        elif bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_parameter("bias", bias)
        if input_scale is None and any(a and a.static for a in (cpu_activations, cuda_activations)):
            raise ValueError(
                "torchq: static activations need an input_scale, which quantize_model calibrates"
            )
        if input_scale is not None:
            if cpu_activations is None and cuda_activations is None:
                raise ValueError("torchq: input_scale needs cpu_activations or cuda_activations")
            input_scale = self.matrix._as_input_scale(input_scale)
        self.register_buffer("input_scale", input_scale)
        self._cpu_input = input_scheme_of(cpu_activations, is_static=input_scale is not None)
        self._cuda_input = input_scheme_of(cuda_activations, is_static=input_scale is not None)

    @staticmethod
    def from_float(layer: torch.nn.Linear, recipe: Recipe | str = "int8") -> "Linear":
        """Makes a new quantized layer, which shares the float layer's bias."""
        recipe = Recipe.of(recipe)
        return Linear(
            quantize_weights(layer.weight, recipe.weights),
            layer.bias,
            cpu_activations=recipe.cpu_activations,
            cuda_activations=recipe.cuda_activations,
        )

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._weight()

    def _weight(self) -> Tensor:
        """A layer from GPTQ may have an `input_order`, which says what input each column meets."""
        if hasattr(self, "input_order"):
            order: Tensor = self.input_order  # type: ignore[assignment]
            return read_only(self.matrix.values().index_select(1, order.argsort()))
        return read_only(self.matrix.forward())

    def forward(self, input: Tensor) -> Tensor:
        scheme = self._cuda_input if input.is_cuda else self._cpu_input
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
            if "bias" in self._parameters and "input_order" not in self._buffers:
                # Three calls of Module.__getattr__ would take as long as a small product.
                matrix: Matrix = self._modules["matrix"]  # type: ignore[assignment]
                bias, input_scale = self._parameters["bias"], self._buffers["input_scale"]
                return matrix._multiply(input, bias, scheme, input_scale)
        if hasattr(self, "input_order"):  # noqa: SIM102  TorchScript needs this test alone
            # The product reports an input of the wrong size.
            if input.size(-1) == self.matrix.columns:
                input = input.index_select(-1, self.input_order)  # type: ignore[arg-type]
        return self.matrix._multiply(input, self.bias, scheme, self.input_scale)

    def extra_repr(self) -> str:
        details = [f"bias={self.bias is not None}"]
        for device, scheme in (("cpu", self._cpu_input), ("cuda", self._cuda_input)):
            if scheme is not None:
                blocks = describe_blocks(scheme) if self.input_scale is None else "calibrated"
                details.append(f"{device}_activations={scheme.qtype} {blocks}")
        return ", ".join(details)


@published_as("torchq.nn.TransposedLinear")
class TransposedLinear(Linear):
    """A `Linear` whose `weight` reads with a column for each output, as GPT-2's layers have it.

    It takes the arguments of `Linear`.

    Examples:
        >>> torchq.nn.TransposedLinear(torchq.quantize(torch.randn(8, 64))).weight.shape
        torch.Size([64, 8])
    """

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return read_only(self._weight().t())


class _PreparedProduct(FakeQuantizedLayer):
    """Rounds its input and its weights. `input_quantizer` keeps a static range, or is None."""

    _cpu_input: InputScheme | None
    _cuda_input: InputScheme | None

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        scheme = self._cuda_input if x.is_cuda else self._cpu_input
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
            if scheme is not None and self._is_evaluating(x):
                return self._as_converted(x, weight, scheme)
        # Even where this device leaves its input floating, the other needs the range.
        static = None if self.input_quantizer is None else self.input_quantizer(x, weight)
        return F.linear(rounded_input(x, scheme, static), self.weight_quantizer(weight), self.bias)

    def _is_evaluating(self, x: Tensor) -> bool:
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        if torch.jit.is_tracing() or type(x) is not Tensor or x.is_meta:
            return False
        static = self.input_quantizer
        return static is None or bool(static.range._has_started or static.range.is_set())

    def _as_converted(self, x: Tensor, weight: Tensor, scheme: InputScheme) -> Tensor:
        """Runs the kernel that the converted layer will run, to give the very same bits.

        A last bit's difference can move the next input by a step, which depth amplifies.
        """
        stored = self.weight_quantizer.quantize(weight.contiguous())._stored
        input_scale = self.input_quantizer and self.input_quantizer._stored_for(x).scale.float()
        qtype, axis, block_size = stored.scheme
        matrix = stored.all_parts, stored.size[1], qtype, axis, block_size
        return linear(x, *matrix, self.bias, scheme, input_scale)


@published_as("torchq.nn.qat.Linear")
class PreparedLinear(_PreparedProduct, torch.nn.Linear):
    """A ``torch.nn.Linear`` that trains with rounded weights."""

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self._float_weight())


@published_as("torchq.nn.qat.TransposedLinear")
class PreparedTransposedLinear(_PreparedProduct):
    """transformers' ``Conv1D``, which trains with rounded weights."""

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self._float_weight().t())

    def _rounded_weight(self, name: str) -> Tensor:
        return self.weight_quantizer(self._float_weight().t()).t()  # type: ignore[no-any-return]


class LinearKind(LayerKind):
    float_class = torch.nn.Linear
    quantized_class = Linear
    prepared_class = PreparedLinear
    rounds_inputs = reorders_inputs = is_positionwise = takes_every_qtype = True

    def channel_dim(self, layer: Any) -> int:
        return -1
