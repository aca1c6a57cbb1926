"""Arithmetic and activations, each as a few of the engine's row ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import Node, TensorInfo
from torchq._models.batch_norms import factor_and_shift
from torchq._runtime.bounds import check_exact
from torchq._runtime.chains import External
from torchq._runtime.lines import Size, UnsupportedError
from torchq._runtime.lowering import Lowering, rule
from torchq._runtime.views import View


def _spellings(table: dict[str, str]) -> dict[str, str]:
    return {name: op for op, names in table.items() for name in names.split()}


_UNARY = _spellings(
    {
        "Abs": "abs absolute",
        "Exp": "exp",
        "Log": "log",
        "Sqrt": "sqrt",
        "Rsqrt": "rsqrt",
        "Erf": "erf special_erf",
        "Tanh": "tanh",
        "Sigmoid": "sigmoid special_expit",
        "Silu": "silu",
        "Hardswish": "hardswish",
    }
)
_COMPARISONS = _spellings(
    {"Equal": "eq ne not_equal", "Less": "lt less gt greater", "LessEqual": "le ge"}
)
_LOGICAL = _spellings({"Mul": "and logical_and", "Max": "or logical_or"})
_BINARY = _spellings(
    {
        "Add": "add radd",
        "Sub": "sub subtract rsub",
        "Mul": "mul multiply rmul",
        "Div": "div divide truediv true_divide rdiv rtruediv",
        "Max": "maximum",
        "Min": "minimum",
    }
)
_BINARY |= _COMPARISONS | _LOGICAL
_REVERSED = "rsub", "rdiv", "rtruediv", "gt", "greater", "ge"
_NEGATIONS = "invert", "logical_not"
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_MOST_EXPONENT = 8

# Applies a row op to nodes, numbers and the results of earlier ones.
Apply = Callable[..., View]
Formula = Callable[[Lowering, Node, Apply], View | None]


def formula(*ops: str) -> Callable[[Formula], Formula]:
    """Registers a rule that applies where an operand is in the engine, or a layer needs it."""

    def register(function: Formula) -> Formula:
        @rule(*ops)
        def lower(low: Lowering, node: Node) -> View | None:
            tensors = [each for each in node.inputs() if type(each.example) is TensorInfo]
            outside = [each for each in tensors if low.view(each) is None]
            is_floating = getattr(node.example, "dtype", None) in low.product_dtypes
            is_wanted = len(outside) < len(tensors) or (is_floating and node in low.seeds)
            if type(node.example) is not TensorInfo or not is_wanted:
                return None
            if not is_floating:
                _check_dtypes(low, node, tensors, outside)

            def apply(op: str, *operands: Any) -> View:
                given = (x if isinstance(x, View | External) else low.operand(x) for x in operands)
                return low.rows.map(op, *given)

            result = function(low, node, apply)
            if result is not None and node.example.dtype == torch.int64:
                check_exact(result)
            return result

        return function

    return register


def _check_dtypes(low: Lowering, node: Node, tensors: list[Node], outside: list[Node]) -> None:
    """Makes sure that an op whose result isn't floating gives the same when done in floats."""
    dtype = node.example.dtype
    if node.op in _COMPARISONS:
        dtypes = {each.example.dtype for each in outside} - low.product_dtypes - {torch.bool}
        if dtypes:
            raise UnsupportedError(f"it compares in {dtypes.pop()}")
    if dtype not in (torch.bool, torch.int64):
        raise UnsupportedError(f"it computes in {dtype}")
    if dtype == torch.bool and node.op not in (*_COMPARISONS, *_LOGICAL, *_NEGATIONS):
        raise UnsupportedError("it does arithmetic on truth values")


def _check_truth_values(*given: Any) -> None:
    examples = (getattr(each, "example", None) for each in given)
    if not all(type(each) is TensorInfo and each.dtype == torch.bool for each in examples):
        raise UnsupportedError("its operands are not all truth values")


@formula(*_UNARY)
def _unary(low: Lowering, node: Node, apply: Apply) -> View:
    return apply(_UNARY[node.op], node.args[0])


@formula(*_BINARY)
def _binary(low: Lowering, node: Node, apply: Apply) -> View:
    if len(node.args) > 2 or node.kwargs.get("rounding_mode"):
        raise UnsupportedError("it rounds its quotient, or takes alpha by position")
    first, second = node.args[0], node.argument(1, "other")
    if node.op in _LOGICAL:
        _check_truth_values(first, second)
    if node.op in _REVERSED:
        first, second = second, first
    if "alpha" in node.kwargs:
        second = apply("Mul", second, node.kwargs["alpha"])
    result = apply(_BINARY[node.op], first, second)
    return apply("Equal", result, 0.0) if node.op in ("ne", "not_equal") else result


@formula("max", "min")
def _extreme_of_two(low: Lowering, node: Node, apply: Apply) -> View | None:
    other = node.argument(1, "other")
    return None if other is None else apply(node.op.title(), node.args[0], other)


@formula(*_NEGATIONS)
def _not(low: Lowering, node: Node, apply: Apply) -> View:
    _check_truth_values(node.args[0])
    return apply("Equal", node.args[0], 0.0)


@formula("neg", "negative")
def _negate(low: Lowering, node: Node, apply: Apply) -> View:
    return apply("Mul", node.args[0], -1.0)


@formula("pow", "square", "reciprocal")
def _power(low: Lowering, node: Node, apply: Apply) -> View:
    x, given = node.args[0], node.argument(1, "exponent", 2 if node.op == "square" else -1)
    if type(getattr(given, "example", None)) is TensorInfo:
        raise UnsupportedError("its exponent is a tensor")
    exponent = low.number(given)
    if exponent in (0.5, -0.5):
        return apply("Sqrt" if exponent > 0 else "Rsqrt", x)
    if abs(exponent) not in range(1, _MOST_EXPONENT + 1):
        raise UnsupportedError(f"its exponent, {exponent}, is no small whole number, nor a half")
    power = apply("Copy", x) if exponent == 1 else x
    for _ in range(int(abs(exponent)) - 1):
        power = apply("Mul", x, power)
    return apply("Div", 1.0, power) if exponent < 0 else power


@formula("relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max")
def _clamp(low: Lowering, node: Node, apply: Apply) -> View:
    least, greatest = {
        "relu": (0.0, None),
        "relu6": (0.0, 6.0),
        "hardtanh": (node.argument(1, "min_val", -1.0), node.argument(2, "max_val", 1.0)),
        "clamp_max": (None, node.argument(1, "max")),
    }.get(node.op, (node.argument(1, "min"), node.argument(2, "max")))
    x = node.args[0]
    if greatest is None:
        return apply("Max", x, least)
    return apply("Min", x if least is None else apply("Max", x, least), greatest)


@formula("gelu")
def _gelu(low: Lowering, node: Node, apply: Apply) -> View:
    return apply("GeluTanh" if node.kwargs.get("approximate") == "tanh" else "Gelu", node.args[0])


@formula("softplus")
def _softplus(low: Lowering, node: Node, apply: Apply) -> View:
    beta, threshold = low.number([node.argument(1, "beta", 1), node.argument(2, "threshold", 20)])
    if threshold < 20:
        raise UnsupportedError("its threshold is below 20")
    if beta == 1:
        return apply("Softplus", node.args[0])
    return apply("Div", apply("Softplus", apply("Mul", node.args[0], beta)), beta)


@formula("hardsigmoid")
def _hardsigmoid(low: Lowering, node: Node, apply: Apply) -> View:
    return apply("Min", apply("Max", apply("MulAdd", node.args[0], 1 / 6, 0.5), 0.0), 1.0)


@formula("mish")
def _mish(low: Lowering, node: Node, apply: Apply) -> View:
    return apply("Mul", node.args[0], apply("Tanh", apply("Softplus", node.args[0])))


@formula("log_sigmoid")
def _log_sigmoid(low: Lowering, node: Node, apply: Apply) -> View:
    return apply("Mul", apply("Softplus", apply("Mul", node.args[0], -1.0)), -1.0)


@formula("leaky_relu", "prelu")
def _leaky_relu(low: Lowering, node: Node, apply: Apply) -> View:
    x, slope = node.args[0], node.argument(1, "negative_slope", 0.01)
    if node.op == "prelu":
        slope = for_channels(low.floats(node.argument(1, "weight")), len(x.example.shape))
    return apply("Where", apply("Less", 0.0, x), x, apply("Mul", x, slope))


@formula("elu", "selu")
def _elu(low: Lowering, node: Node, apply: Apply) -> View:
    if len(node.args) > 2 or node.kwargs.keys() - {"alpha", "inplace"}:
        raise UnsupportedError("it scales its input or its result")
    x, alpha = node.args[0], _SELU_ALPHA if node.op == "selu" else node.argument(1, "alpha", 1.0)
    # exp(x) - 1 = 2 t / (1 - t), where t = tanh(x / 2), keeps its precision near zero.
    half = apply("Tanh", apply("Mul", x, 0.5))
    below = apply("Mul", apply("Div", half, apply("MulAdd", half, -0.5, 0.5)), alpha)
    result = apply("Where", apply("Less", 0.0, x), x, below)
    return apply("Mul", result, _SELU_SCALE) if node.op == "selu" else result


@formula("where")
def _where(low: Lowering, node: Node, apply: Apply) -> View:
    other = node.argument(2, "other")
    if node.function is Tensor.where:
        return apply("Where", node.argument(1, "condition"), node.args[0], other)
    chosen = node.argument(1, "input", node.kwargs.get("self"))
    return apply("Where", node.argument(0, "condition"), chosen, other)


@formula("masked_fill")
def _masked_fill(low: Lowering, node: Node, apply: Apply) -> View:
    return apply("Where", node.argument(1, "mask"), node.argument(2, "value"), node.args[0])


@formula("addcmul")
def _add_product(low: Lowering, node: Node, apply: Apply) -> View:
    if len(node.args) > 3:
        raise UnsupportedError("it takes its value by position")
    first, second = node.argument(1, "tensor1"), node.argument(2, "tensor2")
    if "value" in node.kwargs:
        first = apply("Mul", first, node.kwargs["value"])
    return apply("MulAdd", first, second, node.args[0])


def for_channels(values: Tensor, rank: int) -> External:
    """Lays a value for each channel, or one for all, along a tensor's second dimension."""
    return External.of(values.view([-1] + [1] * (rank - 2) if rank else []))


@formula("batch_norm")
def _batch_norm(low: Lowering, node: Node, apply: Apply) -> View:
    if node.function is not torch.nn.functional.batch_norm or node.args[1] is None:
        raise UnsupportedError("it has no running statistics")
    x, mean, variance = node.args[0], *map(low.floats, node.args[1:3])
    weight, bias = (low.floats(node.kwargs[name]) for name in ("weight", "bias"))
    low.lines.pin(low.shape(x)[1])
    eps = low.number(node.kwargs["eps"])
    factor, shift = factor_and_shift(mean, variance.double(), weight, bias, eps)
    rank = len(x.example.shape)
    return apply("MulAdd", x, for_channels(factor, rank), for_channels(shift, rank))


@dataclass(frozen=True)
class _Complex:
    """Complex numbers, as pairs along a view's last dimension. Some models rotate by these."""

    pairs: View

    @property
    def shape(self) -> list[Size]:
        return self.pairs.shape[:-1]


@rule("view_as_complex")
def _to_complex(low: Lowering, node: Node) -> _Complex | None:
    view = low.view(node.args[0])
    return None if view is None else _Complex(view.without_rows(-1, low.lines))


@rule("view_as_real")
def _to_real(low: Lowering, node: Node) -> View | None:
    value = low.value(node.args[0])
    return value.pairs if type(value) is _Complex else None


def _rotation(turns: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the factors of each pair, and those of the pair reversed."""
    return torch.stack([turns.real, turns.real], -1), torch.stack([-turns.imag, turns.imag], -1)


@rule("mul")
def _rotate(low: Lowering, node: Node) -> _Complex | None:
    value, turns = low.value(node.args[0]), node.argument(1, "other")
    if type(value) is not _Complex or type(turns) is not Node:
        return None
    if not node.example.dtype == torch.complex64 == getattr(turns.example, "dtype", None):
        raise UnsupportedError("its operands are not both complex64")
    factors, shape = low.lines.add("{}({})", _rotation, turns), [*low.shape(turns), Size(2)]
    cos, sin = (External(low.lines.add("{}[{}]", factors, i), shape) for i in range(2))
    pairs = value.pairs
    crossed = low.rows.map("Mul", pairs.with_features(-1, pairs.index.apply("flip", -1)), sin)
    return _Complex(low.rows.map("MulAdd", pairs, cos, crossed))
