"""Arithmetic and activations, each as a few of the engine's row ops."""

from collections.abc import Callable
from typing import Any

import torch

from torchq._graph.nodes import Node, TensorInfo
from torchq._runtime.chains import External
from torchq._runtime.lines import UnsupportedError
from torchq._runtime.lowering import Lowering, rule
from torchq._runtime.views import View

_UNARY = {"abs": "Abs", "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "rsqrt": "Rsqrt", "erf": "Erf"}
_UNARY |= {"tanh": "Tanh", "sigmoid": "Sigmoid", "silu": "Silu", "hardswish": "Hardswish"}
# Each has its row op, and whether that takes the arguments in their own order.
_BINARY = {
    **dict.fromkeys(["add", "radd"], ("Add", True)),
    **dict.fromkeys(["mul", "rmul", "multiply", "and", "logical_and"], ("Mul", True)),
    **dict.fromkeys(["div", "truediv", "true_divide"], ("Div", True)),
    **dict.fromkeys(["rdiv", "rtruediv"], ("Div", False)),
    **dict.fromkeys(["maximum", "clamp_min", "or", "logical_or"], ("Max", True)),
    **dict.fromkeys(["minimum", "clamp_max"], ("Min", True)),
    "sub": ("Sub", True), "rsub": ("Sub", False), "eq": ("Equal", True),
    "lt": ("Less", True), "gt": ("Less", False),
    "le": ("LessEqual", True), "ge": ("LessEqual", False),
}
_LOGICAL = "and", "or", "logical_and", "logical_or", "invert", "logical_not"

Formula = Callable[..., Any]


def formula(*ops: str) -> Callable[[Formula], Formula]:
    """Registers a function of the lowering, the node, and a function that applies a row op."""

    def register(function: Formula) -> Formula:
        @rule(*ops)
        def lower(low: Lowering, node: Node) -> Any:
            tensors = [each for each in node.inputs() if type(each.example) is TensorInfo]
            inside = [low.view(each) is not None for each in tensors]
            if type(node.example) is not TensorInfo or not (any(inside) or node in low.seeds):
                return None
            # Integers from outside might be too large for floats to hold.
            is_exact = all(inside) and node.example.dtype in (torch.bool, torch.int64)
            if node.example.dtype not in low.product_dtypes and not is_exact:
                raise UnsupportedError(f"it computes in {node.example.dtype}")
            if node.op in _LOGICAL and any(each.example.dtype != torch.bool for each in tensors):
                raise UnsupportedError("it works on bits")

            def apply(op: str, *operands: Any) -> View:
                given = (x if isinstance(x, View | External) else low.operand(x) for x in operands)
                return low.rows.map(op, *given)

            return function(low, node, apply)

        return function

    return register


@formula(*_UNARY)
def _unary(low: Lowering, node: Node, apply: Formula) -> Any:
    return apply(_UNARY[node.op], node.argument(0, "input"))


@formula(*_BINARY)
def _binary(low: Lowering, node: Node, apply: Formula) -> Any:
    op, is_in_order = _BINARY[node.op]
    given = [*node.args, *(node.kwargs[name] for name in node.kwargs if name != "alpha")]
    if len(given) != 2 or (node.example.dtype == torch.bool and op == "Add"):
        raise UnsupportedError("it has options that the engine lacks")
    first, second = given if is_in_order else given[::-1]
    if "alpha" in node.kwargs:
        second = apply("Mul", second, node.kwargs["alpha"])
    return apply(op, first, second)


@formula("neg", "invert", "logical_not", "ne", "reciprocal", "square")
def _simple(low: Lowering, node: Node, apply: Formula) -> Any:
    x = node.args[0]
    if node.op in ("invert", "logical_not", "ne"):
        return apply("Sub", 1.0, apply("Equal", *node.args) if node.op == "ne" else x)
    if node.op == "reciprocal":
        return apply("Div", 1.0, x)
    return apply("Mul", x, -1.0 if node.op == "neg" else x)


@formula("pow")
def _power(low: Lowering, node: Node, apply: Formula) -> Any:
    x, exponent = node.args[0], low.number(node.argument(1, "exponent"))
    if exponent in (0.5, -0.5):
        return apply("Sqrt" if exponent > 0 else "Rsqrt", x)
    if exponent not in (2, 3, -1):
        raise UnsupportedError(f"it has the exponent {exponent}")
    if exponent == -1:
        return apply("Div", 1.0, x)
    return apply("Mul", x, x if exponent == 2 else apply("Mul", x, x))


@formula("relu", "relu6", "hardtanh", "clamp", "clip")
def _clamp(low: Lowering, node: Node, apply: Formula) -> Any:
    x, bounds = node.args[0], (0.0, None if node.op == "relu" else 6.0)
    if node.op == "hardtanh":
        bounds = node.argument(1, "min_val", -1.0), node.argument(2, "max_val", 1.0)
    elif not node.op.startswith("relu"):
        bounds = node.argument(1, "min"), node.argument(2, "max")
    for op, bound in zip(("Max", "Min"), bounds, strict=True):
        x = x if bound is None else apply(op, x, bound)
    return x


@formula("gelu")
def _gelu(low: Lowering, node: Node, apply: Formula) -> Any:
    return apply(
        "Gelu" if node.kwargs.get("approximate", "none") == "none" else "GeluTanh", node.args[0]
    )


@formula("softplus")
def _softplus(low: Lowering, node: Node, apply: Formula) -> Any:
    if (
        low.number(node.argument(1, "beta", 1)) != 1
        or low.number(node.argument(2, "threshold", 20)) < 20
    ):
        raise UnsupportedError("it has options that the engine lacks")
    return apply("Softplus", node.args[0])


@formula("hardsigmoid", "leaky_relu", "mish", "log_sigmoid")
def _activation(low: Lowering, node: Node, apply: Formula) -> Any:
    x = node.args[0]
    if node.op == "hardsigmoid":
        return apply("Min", apply("Max", apply("MulAdd", x, 1 / 6, 0.5), 0.0), 1.0)
    if node.op == "mish":
        return apply("Mul", x, apply("Tanh", apply("Softplus", x)))
    if node.op == "log_sigmoid":
        return apply("Mul", apply("Softplus", apply("Mul", x, -1.0)), -1.0)
    slope = node.argument(1, "negative_slope", 0.01)
    return apply("Where", apply("Less", 0.0, x), x, apply("Mul", x, slope))


@formula("where", "masked_fill", "addcmul")
def _ternary(low: Lowering, node: Node, apply: Formula) -> Any:
    if len(node.args) != 3 or node.kwargs:
        raise UnsupportedError("it has options that the engine lacks")
    first, second, third = node.args
    if node.op == "addcmul":
        return apply("MulAdd", second, third, first)
    if node.function is torch.where:
        return apply("Where", first, second, third)
    return apply("Where", second, *((third, first) if node.op == "masked_fill" else (first, third)))


@formula("batch_norm")
def _batch_norm(low: Lowering, node: Node, apply: Formula) -> Any:
    x, mean, variance = node.args[0], *map(low.floats, node.args[1:3])
    if node.function is not torch.nn.functional.batch_norm or mean is None:
        raise UnsupportedError("it has no running statistics")
    weight, bias = (low.floats(node.kwargs[name]) for name in ("weight", "bias"))
    factor = (variance.double() + low.number(node.kwargs["eps"])).rsqrt()
    factor = factor if weight is None else factor * weight
    shift = (0 if bias is None else bias) - mean * factor
    shape = [-1] + [1] * (len(x.example.shape) - 2)
    return apply("MulAdd", x, *(External.of(each.view(shape)) for each in (factor, shift)))
