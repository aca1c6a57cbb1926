"""Recurrent layers. The input's product covers all steps at once, and one op loops over them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchq._linear_op import InputScheme
from torchq._torch_internals import recurrent_parameter_names, watch_recurrent_parameters
from torchq.nn._kinds.kind import Call, LayerKind
from torchq.nn._layers import (
    QuantizedLayer,
    made_in_place,
    published_as,
)
from torchq.nn._matrix import Operands, multiply
from torchq.nn._prepared import FakeQuantizedLayer
from torchq.nn._recurrence import inputs_of_weights, recur, scheme_of_state


class _Recurrent(torch.nn.Module):
    """Takes each form of input and state that torch's layers do, and gives `_layers` just one."""

    # TorchScript chooses between these by the type of the input.
    __overloads__ = {"forward": ["_forward_packed", "_forward_tensor"]}  # noqa: RUF012

    _cpu_input: InputScheme | None
    _cuda_input: InputScheme | None
    _flat_weights: list[Tensor]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Declared here, because TorchScript would take a class's annotations for its attributes.
        self.mode: str
        self.bias: Any
        self.batch_first: bool
        self.bidirectional: bool
        self.dropout: float
        self.hidden_size: int
        self.num_layers: int
        self.proj_size: int
        self.input_size: int
        self._update_flat_weights: Any
        self._forward_packed: Any
        self._forward_tensor: Any
        super().__init__(*args, **kwargs)

    def forward(self, input: Any, hx: Any = None) -> Any:
        self._update_flat_weights()
        is_packed = isinstance(input, PackedSequence)
        return (self._forward_packed if is_packed else self._forward_tensor)(input, hx)

    def _layers(
        self, x: Tensor, batch_sizes: Tensor | None, states: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Takes [steps, batch, features] or packed rows, and the hidden and any cell state."""
        raise NotImplementedError

    def _on_tensor(self, x: Tensor, given: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if x.dim() != 2 and x.dim() != 3:
            raise ValueError(f"torchq: the input must have 2 or 3 dimensions, but has {x.dim()}")
        if x.dim() == 2:
            states = [state[:, None] for state in self._states(x, given, [])]
            output, states = self._layers(x[:, None], None, states)
            return output[:, 0], [state[:, 0] for state in states]
        x = x.transpose(0, 1) if self.batch_first else x
        output, states = self._layers(x, None, self._states(x, given, [x.size(1)]))
        return output.transpose(0, 1) if self.batch_first else output, states

    def _on_packed(
        self, packed: PackedSequence, given: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        x, batch_sizes, order, inverse = packed
        states = self._states(x, given, [int(batch_sizes[0])])
        output, states = self._layers(x, batch_sizes, _reordered(states, order))
        return PackedSequence(output, batch_sizes, order, inverse), _reordered(states, inverse)

    def _states(self, x: Tensor, given: list[Tensor], batch: list[int]) -> list[Tensor]:
        """Checks the input and the initial states, or makes states of zeros."""
        if x.size(-1) != self.input_size:
            raise RuntimeError(
                f"torchq: the input must have {self.input_size} features, but has {x.size(-1)}"
            )
        count = self.num_layers * (2 if self.bidirectional else 1)
        widths = [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]
        states: list[Tensor] = []
        for index in range(2 if self.mode == "LSTM" else 1):
            shape = [count] + batch + [widths[index]]  # noqa: RUF005  for TorchScript
            states.append(given[index] if len(given) > 0 else x.new_zeros(shape))
            if list(states[index].shape) != shape:
                raise RuntimeError(
                    f"torchq: an initial state must have shape {shape}, but has "
                    f"{list(states[index].shape)}"
                )
        return states


def _reordered(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    if order is None:
        return states
    return [state.index_select(1, order) for state in states]


class _WithOneState(_Recurrent):
    @torch.jit.export
    def _forward_tensor(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, states = self._on_tensor(input, [] if hx is None else [hx])
        return output, states[0]

    @torch.jit.export
    def _forward_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        output, states = self._on_packed(input, [] if hx is None else [hx])
        return output, states[0]


class _WithTwoStates(_Recurrent):
    @torch.jit.export
    def _forward_tensor(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, states = self._on_tensor(input, [] if hx is None else [hx[0], hx[1]])
        return output, (states[0], states[1])

    @torch.jit.export
    def _forward_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        output, states = self._on_packed(input, [] if hx is None else [hx[0], hx[1]])
        return output, (states[0], states[1])


class _QuantizedRecurrent(_Recurrent, QuantizedLayer):
    """torch's own list `_flat_weights` holds just the biases, which TorchScript reads from it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise made_in_place(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("weight_") and (matrix := self._modules.get(f"{name}_matrix")):
            return matrix.forward()
        return super().__getattr__(name)

    def flatten_parameters(self) -> None:
        """Does nothing, since there are no float weights for cuDNN to gather."""

    def _matrices(self) -> list[Operands]:
        if not torch.jit.is_scripting():
            children: Any = self._modules
            return [children[f"{name}_matrix"]._operands() for name in _weight_names(self)]
        matrices: list[Operands] = []
        for matrix in self.children():
            matrices.append(matrix._operands())  # type: ignore[operator]
        return matrices

    def _layers(
        self, x: Tensor, batch_sizes: Tensor | None, states: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        scheme = self._cuda_input if x.is_cuda else self._cpu_input
        matrices, biases = self._matrices(), self._flat_weights
        directions, in_each = 2 if self.bidirectional else 1, 3 if self.proj_size > 0 else 2
        hiddens: list[Tensor] = []
        cells: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training:
                x = F.dropout(x, self.dropout)
            outputs: list[Tensor] = []
            for index in range(layer * directions, (layer + 1) * directions):
                first = index * in_each
                output, hidden, cell = recur(
                    multiply(x, matrices[first], biases[2 * index] if self.bias else None, scheme),
                    batch_sizes,
                    states[0][index],
                    states[1][index] if len(states) > 1 else None,
                    self.mode,
                    index % directions == 1,
                    matrices[first + 1],
                    biases[2 * index + 1] if self.bias else None,
                    scheme,
                    matrices[first + 2] if in_each == 3 else None,
                )
                outputs.append(output)
                hiddens.append(hidden)
                cells.append(cell)
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
            scheme = scheme_of_state(scheme)
        return x, [torch.stack(each) for each in [hiddens, cells][: len(states)]]


@published_as("torchq.nn.RNN")
class RNN(_QuantizedRecurrent, _WithOneState, torch.nn.RNN):  # type: ignore[misc]
    """A quantized ``torch.nn.RNN``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.RNN(32, 16))
        >>> layer(torch.randn(5, 2, 32))[0].shape
        torch.Size([5, 2, 16])
    """


@published_as("torchq.nn.GRU")
class GRU(_QuantizedRecurrent, _WithOneState, torch.nn.GRU):  # type: ignore[misc]
    """A quantized ``torch.nn.GRU``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.GRU(32, 16))
        >>> layer(torch.randn(5, 2, 32))[0].shape
        torch.Size([5, 2, 16])
    """


@published_as("torchq.nn.LSTM")
class LSTM(_QuantizedRecurrent, _WithTwoStates, torch.nn.LSTM):  # type: ignore[misc]
    """A quantized ``torch.nn.LSTM``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.LSTM(32, 16))
        >>> layer(torch.randn(5, 2, 32))[0].shape
        torch.Size([5, 2, 16])
    """


class _PreparedRecurrent(_Recurrent, FakeQuantizedLayer):
    """Rounds its weights but not its inputs, so that it can train on torch's fused loop."""

    def _rounded_parameters(self) -> list[Tensor]:
        parameters = list(self._flat_weights)
        places: list[int] = []
        for index, parameter in enumerate(parameters):
            if parameter.dim() == 2:
                places.append(index)
        if not torch.jit.is_scripting():
            for index, name in zip(places, _weight_names(self), strict=True):
                parameters[index] = getattr(self, f"{name}_quantizer")(parameters[index])
            return parameters
        for quantizer in self.children():
            index = places.pop(0)
            parameters[index] = quantizer(parameters[index])
        return parameters

    def _layers(
        self, x: Tensor, batch_sizes: Tensor | None, states: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        weights = self._rounded_parameters()
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if self.mode == "LSTM":
            if batch_sizes is None:
                output, hidden, cell = torch.lstm(x, states, weights, *options, False)
            else:
                output, hidden, cell = torch.lstm(x, batch_sizes, states, weights, *options)
            return output, [hidden, cell]
        # TorchScript can't hold a function in a variable.
        if batch_sizes is None:
            if self.mode == "GRU":
                output, hidden = torch.gru(x, states[0], weights, *options, False)
            elif self.mode == "RNN_TANH":
                output, hidden = torch.rnn_tanh(x, states[0], weights, *options, False)
            else:
                output, hidden = torch.rnn_relu(x, states[0], weights, *options, False)
        elif self.mode == "GRU":
            output, hidden = torch.gru(x, batch_sizes, states[0], weights, *options)
        elif self.mode == "RNN_TANH":
            output, hidden = torch.rnn_tanh(x, batch_sizes, states[0], weights, *options)
        else:
            output, hidden = torch.rnn_relu(x, batch_sizes, states[0], weights, *options)
        return output, [hidden]


@published_as("torchq.nn.qat.RNN")
class PreparedRNN(_PreparedRecurrent, _WithOneState, torch.nn.RNN):  # type: ignore[misc]
    """A ``torch.nn.RNN`` that trains with rounded weights."""


@published_as("torchq.nn.qat.GRU")
class PreparedGRU(_PreparedRecurrent, _WithOneState, torch.nn.GRU):  # type: ignore[misc]
    """A ``torch.nn.GRU`` that trains with rounded weights."""


@published_as("torchq.nn.qat.LSTM")
class PreparedLSTM(_PreparedRecurrent, _WithTwoStates, torch.nn.LSTM):  # type: ignore[misc]
    """A ``torch.nn.LSTM`` that trains with rounded weights."""


def _weight_names(layer: Any) -> list[str]:
    return [name for name in recurrent_parameter_names(layer) if name.startswith("weight")]


class _RecurrentKind(LayerKind):
    """Each direction of each layer has a matrix for its input, its state and any projection."""

    rounds_inputs = calibrates_with_weights = True
    takes_static_scales = has_onnx_form = False

    def weight_names(self, layer: Any) -> list[str]:
        return _weight_names(layer)

    def parameter_order(self, layer: Any) -> list[str]:
        return recurrent_parameter_names(layer)

    def input_rows(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        if not call.findings:
            call.findings.update(_inputs_of_all_weights(layer, call))
        yield call.findings[name]

    def finish_quantizing(self, layer: Any) -> None:
        names = recurrent_parameter_names(layer)
        watch_recurrent_parameters(layer, [name for name in names if name.startswith("bias")])

    def finish_restoring(self, layer: Any) -> None:
        watch_recurrent_parameters(layer, recurrent_parameter_names(layer))

    def suit_to_onnx(self, layer: Any) -> None:
        # torch would write a file that no runtime can run.
        if layer.proj_size:
            raise NotImplementedError("torchq: ONNX has no LSTM with a proj_size")


def _inputs_of_all_weights(layer: Any, call: Call) -> dict[str, Tensor]:
    """Runs a float layer's call again, a step at a time, to see the states between its layers."""
    x, given = call.input, call.argument(1, "hx")
    states = [] if given is None else [given] if isinstance(given, Tensor) else list(given)
    if isinstance(x, PackedSequence):
        steps = x.data.split(x.batch_sizes.tolist())
        states = _reordered(states, x.sorted_indices)
    else:
        x = x.transpose(0, 1) if layer.batch_first and x.dim() == 3 else x
        steps = x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1]).unbind()
    found: dict[str, Tensor] = {}
    directions = ["", "_reverse"][: 1 + layer.bidirectional]
    for depth in range(layer.num_layers):
        outputs = []
        for index, direction in enumerate(directions, depth * len(directions)):
            initial = [state[index].reshape(-1, state.shape[-1]) for state in states]
            suffix, order = f"_l{depth}{direction}", -1 if direction else 1
            output, rows = inputs_of_weights(layer, suffix, steps[::order], initial)
            outputs.append(output[::order])
            found |= rows
        steps = tuple(torch.cat(both, 1) for both in zip(*outputs, strict=True))
    return found


class RNNKind(_RecurrentKind):
    float_class = torch.nn.RNN
    quantized_class = RNN
    prepared_class = PreparedRNN


class GRUKind(_RecurrentKind):
    float_class = torch.nn.GRU
    quantized_class = GRU
    prepared_class = PreparedGRU


class LSTMKind(_RecurrentKind):
    float_class = torch.nn.LSTM
    quantized_class = LSTM
    prepared_class = PreparedLSTM
