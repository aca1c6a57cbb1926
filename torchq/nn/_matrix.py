"""A layer's quantized weights, as plain buffers."""

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchq._library import ops
from torchq._linear_op import InputScheme, linear
from torchq._tensor import saving, shaping
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme
from torchq._tensor.stored import Stored
from torchq.nn._state import DESCRIPTION, Loading, Migrating, describe, matches_description

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Each is called whenever a matrix is made. Until then, other libraries need nothing from us.
ON_NEW_MATRIX: list[Callable[[], object]] = []


class Operands(NamedTuple):
    """A matrix as the ops take it, in the order of those for recurrent layers and experts."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    offset: Tensor | None
    tensor_scale: Tensor | None
    qtype: str
    axis: int | None
    block_size: list[int] | None


def multiply(
    input: Tensor, weights: Operands, bias: Tensor | None, scheme: InputScheme | None
) -> Tensor:
    """Does what `Matrix._multiply` does, for TorchScript, which can't put modules in a list."""
    parts: dict[str, Tensor | None] = {
        "codes": weights.codes,
        "scale": weights.scale,
        "zero_point": weights.zero_point,
        "offset": weights.offset,
        "tensor_scale": weights.tensor_scale,
    }
    columns = input.size(-1)  # Its callers have checked the width.
    return linear(
        input, parts, columns, weights.qtype, weights.axis, weights.block_size, bias, scheme
    )


class Matrix(Migrating):
    """Holds a copy of a matrix QTensor's codes and parameters, as plain buffers.

    Tied layers share one. Casting the module changes the dtype that the codes decode to, and
    leaves the precision of the parameters as it is.

    Args:
        weight: A QTensor of two dimensions, with a row for each output.

    Examples:
        >>> matrix = torchq.nn.Matrix(torchq.quantize(torch.randn(8, 64), qtype="int4", axis=0))
        >>> matrix.codes.shape, matrix.values().shape
        (torch.Size([8, 32]), torch.Size([8, 64]))
    """

    codes: Tensor
    scale: Tensor
    # The tracer can't pass an optional attribute to a tied layer, so it must infer these types.
    if TYPE_CHECKING:
        zero_point: Tensor | None
        offset: Tensor | None
        tensor_scale: Tensor | None
    # This is empty. It has the dtype that the codes decode to, and is never offloaded.
    dtype_marker: Tensor
    __jit_unused_properties__ = __jit_ignored_attributes__ = [DESCRIPTION]  # noqa: RUF012

    @torch.inference_mode(False)
    def __init__(self, weight: QTensor) -> None:
        super().__init__()
        if not isinstance(weight, QTensor) or weight.ndim != 2:
            found = f"shape {list(weight.shape)}" if isinstance(weight, QTensor) else type(weight)
            raise TypeError(f"torchq: weight must be a QTensor of two dimensions, but got {found}")
        stored = shaping.in_rows(weight._stored).map(_resident_copy)
        self.rows, self.columns = stored.size
        self.qtype, self.axis, block_size = stored.scheme
        self.block_size = None if block_size is None else list(block_size)
        for name, part in stored.all_parts.items():
            self.register_buffer(name, part)
        marker = stored.codes.new_empty(0, dtype=stored.dtype)
        self.register_buffer("dtype_marker", marker, persistent=False)
        self._buffers[DESCRIPTION] = None
        _announce()

    @property
    def _extra_state(self) -> Tensor:
        """The description, for loaders such as accelerate's, which assign each item as a buffer."""
        state: dict[str, Tensor] = {}
        self._describe(state, "")
        return state[DESCRIPTION]

    def forward(self) -> Tensor:
        """Returns the weights as a read-only QTensor, or as plain values in a recorded graph."""
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
            if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
                stored = self._stored()
                with torch.inference_mode(self.codes.is_inference()):
                    return QTensor(Cell(stored, view_of=Cell(stored)))
        return self.values()

    @torch.jit.export
    def values(self) -> Tensor:
        """Decodes the whole matrix."""
        return self._decode(None)

    @torch.jit.export
    def look_up(self, indices: Tensor) -> Tensor:
        """Decodes the rows that have these indices."""
        return self._decode(indices)

    def _decode(self, indices: Tensor | None) -> Tensor:
        parts = self._parts()
        codes, scale = parts["codes"], parts["scale"]
        assert codes is not None and scale is not None
        rows: Tensor = torch.ops.torchq.embedding(
            torch.arange(self.rows, device=codes.device) if indices is None else indices,
            codes,
            scale,
            parts["zero_point"],
            self.qtype,
            self.axis,
            self.block_size,
            parts["offset"],
            parts["tensor_scale"],
            self.columns,
            self.dtype_marker.dtype,
        )
        return rows

    def _multiply(
        self,
        input: Tensor,
        bias: Tensor | None = None,
        input_scheme: InputScheme | None = None,
        input_scale: Tensor | None = None,
    ) -> Tensor:
        """Computes ``input @ weights.T + bias`` on the stored codes."""
        parts = self._parts()
        return linear(
            input,
            parts,
            self.columns,
            self.qtype,
            self.axis,
            self.block_size,
            bias,
            input_scheme,
            input_scale,
        )

    def _operands(self) -> Operands:
        parts = self._parts()
        codes, scale = parts["codes"], parts["scale"]
        assert codes is not None and scale is not None
        others = parts["zero_point"], parts["offset"], parts["tensor_scale"]
        return Operands(codes, scale, *others, self.qtype, self.axis, self.block_size)

    def _as_input_scale(self, scale: Tensor | float) -> Tensor:
        """Copies a calibrated scale to the form and the device that the kernels take it in."""
        number = torch.as_tensor(scale).detach().reshape(())
        return number.to(self.codes.device, torch.float32, copy=True)

    def _parts(self) -> dict[str, Tensor | None]:
        """Returns the codes and their parameters by name, with None for those that it lacks."""
        if not torch.jit.is_scripting():
            # Module.__getattr__ would take longer than a small product.
            buffers: Any = self._buffers
            if "forward" in self.__dict__ and buffers["codes"].is_meta:
                return self._offloaded_parts()
            return buffers  # type: ignore[no-any-return]
        if hasattr(self, "_scripted_dtype"):  # noqa: SIM102  TorchScript needs this test alone
            if self.scale.dtype != self._scripted_dtype and self.scale.element_size() < 4:
                raise RuntimeError("torchq: a cast has rounded the scales; cast before scripting")
        return {
            "codes": self.codes,
            "scale": self.scale,
            "zero_point": self.zero_point,
            "offset": self.offset,
            "tensor_scale": self.tensor_scale,
        }

    def _offloaded_parts(self) -> dict[str, Tensor | None]:
        """Fetches buffers that a wrapper, such as accelerate's, loads only while `forward` runs."""
        forward: Any = self.forward
        if torch.compiler.is_compiling():
            forward = torch.compiler.disable(forward)
        weight: QTensor = forward()
        return weight._stored.all_parts

    def __prepare_scriptable__(self) -> "Matrix":
        """Notes the scales' dtype, since a scripted module lacks the `_apply` that keeps it."""
        self._scripted_dtype = self.scale.dtype
        return self

    def extra_repr(self) -> str:
        return f"{self.rows}x{self.columns}, {Scheme.of(self.qtype, self.axis, self.block_size)}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._describe(destination, prefix)

    def _describe(self, state: dict[str, Any], prefix: str) -> None:
        """Pads to a size that depends on the scheme, since some loaders compare only shapes."""
        size = 256 + zlib.crc32(f"{self.qtype} {self.axis} {self.block_size}".encode()) % 256
        describe(state, prefix + DESCRIPTION, self._description(), size)

    def _accept_state(self, loading: Loading) -> bool:
        """Refuses codes of another scheme, which torch would load if they had the right shape."""
        state, prefix = loading.state, loading.prefix
        is_same = matches_description(loading, prefix + DESCRIPTION, self._description())
        state.pop(prefix + DESCRIPTION, None)
        self._buffers[DESCRIPTION] = None
        if is_same and (dtype := state.get(f"{prefix}codes", self.codes).dtype) != self.codes.dtype:
            loading.errors.append(f"torchq: {prefix}codes are {dtype}, and not {self.qtype}")
            return False
        # Whether parameters fit 16 bits depends on the weights.
        for name in ("scale", "offset") if is_same else ():
            mine, given = self._buffers[name], state.get(prefix + name)
            if mine is not None and given is not None and given.dtype != mine.dtype:
                self._buffers[name] = mine.to(given.dtype)
        return is_same

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.dtype_marker.device != self.codes.device:
            self.dtype_marker = self.codes.new_empty(0, dtype=self.dtype_marker.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers[DESCRIPTION] = None
        self._check_unpickled()
        _announce()

    def _check_unpickled(self) -> None:
        """Checks the parts as a saved QTensor's are, unless a tracer or FSDP has replaced them."""
        parts = {name: getattr(self, name, None) for name in ("codes", *Parameters._fields)}
        tensors = [part for part in parts.values() if isinstance(part, Tensor)]
        if all(type(part) is Tensor and not part.requires_grad for part in tensors):
            scheme = {name: getattr(self, name, None) for name in Scheme._fields}
            saving.restore_matrix(
                parts | scheme, (self.rows, self.columns), self.dtype_marker.dtype
            )

    def _description(self) -> dict[str, Any]:
        scheme = {name: getattr(self, name) for name in Scheme._fields}
        return scheme | {"size": [self.rows, self.columns]}

    def _stored(self) -> Stored:
        parameters = Parameters(self.scale, self.zero_point, self.offset, self.tensor_scale)
        scheme = Scheme.of(self.qtype, self.axis, self.block_size)
        stored = Stored(
            self.codes, parameters, scheme, (self.rows, self.columns), self.dtype_marker.dtype, 1
        )
        return stored if stored.qtype.packed else stored.with_storage(self.codes, None, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            is_marker = tensor is self.dtype_marker
            return fn(tensor) if is_marker else keeping_dtype(fn, tensor)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]


def keeping_dtype(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies a Module's conversion, such as `.to()`, to a tensor's device but not to its dtype.

    Most casts pass over integers, so the conversion is given the tensor's bits as integers.
    """
    bits = tensor.view(_BITS[tensor.itemsize]) if tensor.is_floating_point() else tensor
    converted = convert(bits)
    if converted is bits:
        return tensor
    return (
        converted.view(tensor.dtype)
        if converted.dtype == bits.dtype
        else tensor.to(converted.device)
    )


def as_matrix(weight: QTensor | Matrix) -> Matrix:
    return weight if isinstance(weight, Matrix) else Matrix(weight)


def _announce() -> None:
    for callback in ON_NEW_MATRIX:
        callback()


def _resident_copy(part: Tensor) -> Tensor:
    """Makes a compact copy. On the CPU it shares huge pages with others, to be read faster."""
    copy: Tensor = ops._resident_copy.default(part.detach())
    return copy
