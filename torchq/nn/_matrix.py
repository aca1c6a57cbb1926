"""A layer's quantized weights, as plain buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchq._library import ops
from torchq._tensor import shaping
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme
from torchq._tensor.stored import Stored

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Matrix(torch.nn.Module):
    """Holds a copy of a matrix QTensor's codes and parameters. Tied layers share one.

    A cast of the module changes what the codes decode to, and never the parameters' precision.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    offset: Tensor | None
    tensor_scale: Tensor | None
    decoded: Tensor  # empty; it has the dtype that the codes decode to

    def __init__(self, weight: QTensor) -> None:
        super().__init__()
        if not isinstance(weight, QTensor) or weight.ndim != 2:
            found = f"shape {list(weight.shape)}" if isinstance(weight, QTensor) else type(weight)
            raise TypeError(f"torchq: weight must be a QTensor of two dimensions, but got {found}")
        stored = shaping.in_rows(weight._stored).map(_resident)
        self.rows, self.columns = stored.size
        self.qtype, self.axis, block_size = stored.scheme
        self.block_size = None if block_size is None else list(block_size)
        for name, part in {"codes": stored.codes, **stored.parameters._asdict()}.items():
            self.register_buffer(name, part)
        marker = stored.codes.new_empty(0, dtype=stored.dtype)
        self.register_buffer("decoded", marker, persistent=False)

    def forward(self) -> Tensor:
        """The weights: a read-only QTensor, or plain values in a graph that is being recorded."""
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
            if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
                stored = self._stored()
                with torch.inference_mode(self.codes.is_inference()):
                    return QTensor(Cell(stored, view_of=Cell(stored)))
        return self.values()

    @torch.jit.export
    def values(self) -> Tensor:
        """The weights, decoded."""
        return self.look_up(torch.arange(self.rows, device=self.codes.device))

    @torch.jit.export
    def look_up(self, indices: Tensor) -> Tensor:
        """The values of these rows."""
        codes, scale, zero_point, offset, tensor_scale = self._parts()
        rows: Tensor = torch.ops.torchq.embedding(
            indices,
            codes,
            scale,
            zero_point,
            self.qtype,
            self.axis,
            self.block_size,
            offset,
            tensor_scale,
            self.columns,
            self.decoded.dtype,
        )
        return rows

    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Module.__getattr__ would take longer than looking up a row."""
        if not torch.jit.is_scripting():
            held: Any = self._buffers
            return (
                held["codes"],
                held["scale"],
                held["zero_point"],
                held["offset"],
                held["tensor_scale"],
            )
        return self.codes, self.scale, self.zero_point, self.offset, self.tensor_scale

    def extra_repr(self) -> str:
        return f"{self.rows}x{self.columns}, {Scheme.of(self.qtype, self.axis, self.block_size)}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["scheme"] = self._identity()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """torch would cast whatever has the right shape, though it meant something else."""
        errors, codes = rest[-1], state.get(f"{prefix}codes", self.codes)
        theirs = metadata.get("scheme", self._identity())
        if theirs != self._identity() or codes.dtype != self.codes.dtype:
            found = codes.dtype if theirs == self._identity() else theirs
            errors.append(
                f"torchq: {prefix}codes are {found}, but the layer has {self._identity()}"
            )
            return
        # Whether parameters fit 16 bits depends on the weights.
        for name in ("scale", "offset"):
            mine, given = self._buffers[name], state.get(prefix + name)
            if mine is not None and given is not None and given.dtype != mine.dtype:
                self._buffers[name] = mine.to(given.dtype)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if self.decoded.device != self.codes.device:
            self.decoded = self.codes.new_empty(0, dtype=self.decoded.dtype)

    def _leave_file(self) -> None:
        """For buffers that something else has loaded, perhaps as views of a file."""
        for name, part in self._stored().parts.items():
            self._buffers[name] = _resident(part)

    def _identity(self) -> list[Any]:
        return [self.qtype, self.axis, self.block_size, self.rows, self.columns]

    def _stored(self) -> Stored:
        parameters = Parameters(self.scale, self.zero_point, self.offset, self.tensor_scale)
        scheme = Scheme.of(self.qtype, self.axis, self.block_size)
        stored = Stored(
            self.codes, parameters, scheme, (self.rows, self.columns), self.decoded.dtype, 1
        )
        return stored if stored.qtype.packed else stored.with_storage(self.codes, None, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            return fn(tensor) if tensor is self.decoded else keeping_dtype(fn, tensor)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]


def keeping_dtype(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What a Module's conversion does to a tensor's place. Most casts pass over integers."""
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


def made_in_place(layer: object) -> TypeError:
    name = type(layer).__name__
    return TypeError(
        f"torchq: to get a {name}, give torch's own to torchq.quantize_model. An adapter that "
        "copies its layer's class, as LoRA does with a convolution, needs that layer in `skip`"
    )


def _resident(part: Tensor) -> Tensor:
    """A compact copy. On the CPU it shares huge pages with other layers, to be read faster."""
    copy: Tensor = ops._resident_copy.default(part.detach())
    return copy
