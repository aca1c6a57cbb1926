"""Recurrent cells, each of which is one step of a recurrent layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchq._linear_op import InputScheme
from torchq.nn._kinds.kind import Call, LayerKind
from torchq.nn._layers import QuantizedLayer, made_in_place, published_as
from torchq.nn._matrix import Matrix
from torchq.nn._prepared import FakeQuantizedLayer
from torchq.nn._recurrence import recur


class _Cell(torch.nn.Module):
    """Gives `_step` a batch and its states, whether or not the caller has."""

    _cpu_input: InputScheme | None
    _cuda_input: InputScheme | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Declared here, because TorchScript would take a class's annotations for its attributes.
        self.input_size: int
        self.hidden_size: int
        self.nonlinearity: str
        self.bias_ih: Any
        self.bias_hh: Any
        super().__init__(*args, **kwargs)

    def _step(self, x: Tensor, states: list[Tensor], mode: str) -> list[Tensor]:
        raise NotImplementedError

    def _run(self, x: Tensor, given: list[Tensor], mode: str) -> list[Tensor]:
        if x.dim() != 1 and x.dim() != 2:
            raise ValueError(f"torchq: the input must have 1 or 2 dimensions, but has {x.dim()}")
        if x.size(-1) != self.input_size:
            raise RuntimeError(
                f"torchq: the input must have {self.input_size} features, but has {x.size(-1)}"
            )
        if len(given) == 0:
            zeros = x.new_zeros(list(x.shape[:-1]) + [self.hidden_size])  # noqa: RUF005  for TorchScript
            given = [zeros, zeros] if mode == "LSTM" else [zeros]
        if x.dim() == 2:
            return self._step(x, given, mode)
        return [each[0] for each in self._step(x[None], [state[None] for state in given], mode)]


class _RNNCell(_Cell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._run(input, [] if hx is None else [hx], f"RNN_{self.nonlinearity.upper()}")[0]


class _GRUCell(_Cell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._run(input, [] if hx is None else [hx], "GRU")[0]


class _LSTMCell(_Cell):
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        states = self._run(input, [] if hx is None else [hx[0], hx[1]], "LSTM")
        return states[0], states[1]


class _QuantizedCell(_Cell, QuantizedLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.weight_ih_matrix: Matrix
        self.weight_hh_matrix: Matrix
        raise made_in_place(self)

    @property
    def weight_ih(self) -> Tensor:
        return self.weight_ih_matrix.forward()

    @property
    def weight_hh(self) -> Tensor:
        return self.weight_hh_matrix.forward()

    def _step(self, x: Tensor, states: list[Tensor], mode: str) -> list[Tensor]:
        scheme = self._cuda_input if x.is_cuda else self._cpu_input
        from_input = self.weight_ih_matrix._multiply(x[None], self.bias_ih, scheme)
        weights, cell = self.weight_hh_matrix._operands(), states[1] if mode == "LSTM" else None
        results = recur(
            from_input, None, states[0], cell, mode, False, weights, self.bias_hh, scheme
        )
        return [results[1], results[2]][: len(states)]


@published_as("torchq.nn.RNNCell")
class RNNCell(_QuantizedCell, _RNNCell, torch.nn.RNNCell):  # type: ignore[override]
    """A quantized ``torch.nn.RNNCell``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.RNNCell(32, 16))
        >>> layer(torch.randn(2, 32)).shape
        torch.Size([2, 16])
    """


@published_as("torchq.nn.GRUCell")
class GRUCell(_QuantizedCell, _GRUCell, torch.nn.GRUCell):  # type: ignore[override]
    """A quantized ``torch.nn.GRUCell``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.GRUCell(32, 16))
        >>> layer(torch.randn(2, 32)).shape
        torch.Size([2, 16])
    """


@published_as("torchq.nn.LSTMCell")
class LSTMCell(_QuantizedCell, _LSTMCell, torch.nn.LSTMCell):  # type: ignore[override]
    """A quantized ``torch.nn.LSTMCell``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.LSTMCell(32, 16))
        >>> layer(torch.randn(2, 32))[0].shape
        torch.Size([2, 16])
    """


class _PreparedCell(_Cell, FakeQuantizedLayer):
    """Rounds its weights but not its inputs, as a prepared recurrent layer does."""

    def _step(self: Any, x: Tensor, states: list[Tensor], mode: str) -> list[Tensor]:
        if torch.jit.is_scripting():
            first = self.weight_ih_quantizer(self.weight_ih)
            weights = first, self.weight_hh_quantizer(self.weight_hh)
        else:
            weights = self._rounded_weight("weight_ih"), self._rounded_weight("weight_hh")
        if mode == "LSTM":
            return list(torch.lstm_cell(x, states, *weights, self.bias_ih, self.bias_hh))
        if mode == "GRU":
            return [torch.gru_cell(x, states[0], *weights, self.bias_ih, self.bias_hh)]
        if mode == "RNN_TANH":
            return [torch.rnn_tanh_cell(x, states[0], *weights, self.bias_ih, self.bias_hh)]
        return [torch.rnn_relu_cell(x, states[0], *weights, self.bias_ih, self.bias_hh)]


@published_as("torchq.nn.qat.RNNCell")
class PreparedRNNCell(_PreparedCell, _RNNCell, torch.nn.RNNCell):
    """A ``torch.nn.RNNCell`` that trains with rounded weights."""


@published_as("torchq.nn.qat.GRUCell")
class PreparedGRUCell(_PreparedCell, _GRUCell, torch.nn.GRUCell):
    """A ``torch.nn.GRUCell`` that trains with rounded weights."""


@published_as("torchq.nn.qat.LSTMCell")
class PreparedLSTMCell(_PreparedCell, _LSTMCell, torch.nn.LSTMCell):
    """A ``torch.nn.LSTMCell`` that trains with rounded weights."""


class _CellKind(LayerKind):
    rounds_inputs = True
    takes_static_scales = has_onnx_form = False

    def weight_names(self, layer: Any) -> list[str]:
        return ["weight_ih", "weight_hh"]

    def input_rows(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        rows = call.input if name == "weight_ih" else call.argument(1, "hx")
        if rows is None:
            rows = call.input.new_zeros(layer.hidden_size)
        rows = rows if isinstance(rows, Tensor) else rows[0]
        yield rows.reshape(-1, rows.shape[-1])


class RNNCellKind(_CellKind):
    float_class = torch.nn.RNNCell
    quantized_class = RNNCell
    prepared_class = PreparedRNNCell


class GRUCellKind(_CellKind):
    float_class = torch.nn.GRUCell
    quantized_class = GRUCell
    prepared_class = PreparedGRUCell


class LSTMCellKind(_CellKind):
    float_class = torch.nn.LSTMCell
    quantized_class = LSTMCell
    prepared_class = PreparedLSTMCell
