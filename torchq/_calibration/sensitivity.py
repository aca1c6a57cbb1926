"""Measures how much the model's result depends on each layer's output, by a backward pass.

The pass starts from a random direction in the result, drawn so that the squares of the gradients
estimate the Fisher information of logits, and the squared error of any other result.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import Batch, call_layer, kept_positions, run_seeded, watching
from torchq._calibration.fast_products import fast_products_for
from torchq._calibration.outputs import first_result, logits_of
from torchq._library import ops
from torchq._memory import limit_freed_memory, release_freed_memory
from torchq._models import offloading
from torchq._models.plan import Job, PlannedMatrix
from torchq._rounding.products import add_products, mirror
from torchq._torch_internals import buffer_table, outside_dispatch_modes, tree_map_only, view_base
from torchq.nn._kinds.kind import Call

# A wider layer, such as an MLP's first, has outputs whose errors hardly cancel.
_MOST_OUTPUTS_FOR_AN_INPUT = 2
# A large vocabulary's logits are worked on this many at a time.
_MOST_LOGITS = 1 << 22
# Noise, which a network is unsure of, shows a small part of the KL that photographs do.
_SPOILING_KL = 0.2


class NoGradientError(RuntimeError):
    """Says why the backward pass can't be made."""


@dataclass(eq=False)
class Sensitivity:
    """Sums over the gradients of one layer's outputs.

    Attributes:
        total, energy, elements: The sum of the gradients' squares, that of the outputs' own, and
            how many there were.
        squares: The sum of squares for each channel, if the layer has a dimension for those. A
            linear layer's rows count by their inputs' strength, as its weights' errors do.
        block_noise: For some lengths of block, the sum of each row's squares times the mean squared
            error of its input, when that is rounded to 8 bits in such blocks.
        pairs: The sum of products for each pair of channels, if that was asked for.
        input_loss: What rounding the layer's input would add to the result's squared error.
        input_error: That, over the sum of squares about the result's mean.
    """

    channel_dim: int | None
    wants_pairs: bool
    rounds_images: bool
    takes_rows: bool
    columns: int
    block_noise: dict[int, float] = field(default_factory=dict)
    total: float = 0
    energy: float = 0
    elements: int = 0
    rows: int = 0
    squares: Tensor | None = None
    pairs: Tensor | None = None
    input_loss: float = 0
    input_error: float = 0

    @property
    def work(self) -> int:
        return self.elements * self.columns

    def hooked(self, layer: Module, call: Call, anchor: Tensor) -> Any:
        """Returns a layer's output as new tensors, whose gradients will be added here."""
        noise = self._rounding_noise(layer, call) if self.rounds_images else None
        inputs = _input_squares(call.input, self.block_noise) if self.takes_rows else None

        def follow(values: Tensor) -> Tensor:
            if not values.is_floating_point():
                return values
            self.energy += float(torch.linalg.vector_norm(values.detach().float())) ** 2
            self.elements += values.numel()
            # A view would lose its hook if the model wrote to it.
            values = values + anchor
            if values.requires_grad:
                values.register_hook(partial(self._add, noise, inputs))
            return values

        return tree_map_only(Tensor, follow, call.output)

    @torch.no_grad()
    def _rounding_noise(self, layer: Module, call: Call) -> Tensor | None:
        """Returns the mean squared error that a rounded input would give each output channel."""
        assert self.channel_dim is not None
        image = call.input.detach()
        if not call.output.numel():
            return None
        axis = 0 if image.ndim > -self.channel_dim else None
        scale, zero_point = ops.choose_qparams.default(image, "uint8", axis, None, False)
        rounded = ops.fake_quantize.default(image, scale, zero_point, "uint8", axis)
        args, kwargs = tree_map_only(
            Tensor, lambda x: rounded if x is call.input else x, (call.args, call.kwargs)
        )
        errors = call_layer(layer, args, kwargs).float().sub_(call.output).square_()
        return errors.movedim(self.channel_dim, 0).flatten(1).mean(1)  # type: ignore[no-any-return]

    @outside_dispatch_modes()
    def _add(self, noise: Tensor | None, inputs: Tensor | None, gradient: Tensor | None) -> None:
        if gradient is None or not gradient.numel():
            return
        rows = gradient.float().movedim(self.channel_dim or -1, -1)
        rows = rows.reshape(-1, rows.shape[-1])
        by_row = torch.linalg.vector_norm(rows, dim=1).square()
        self.total, self.rows = self.total + float(by_row.sum()), self.rows + len(rows)
        strengths, *errors = [torch.ones_like(by_row)] if inputs is None else inputs
        step = max(_MOST_LOGITS // rows.shape[1], 1)
        parts = zip(strengths.split(step), rows.split(step), strict=True)
        sums = [part.square().mul_(own[:, None]).sum(0) for own, part in parts]
        squares = torch.stack(sums).sum(0)
        for block, error in zip(self.block_noise, errors, strict=True):
            self.block_noise[block] += float((error * by_row).sum())
        if not self.total < torch.inf:
            raise NoGradientError("the model's gradients are not finite")
        if self.channel_dim is not None:
            self.squares = squares + (0 if self.squares is None else self.squares)
        if noise is not None:
            self.input_loss += float(squares @ noise)
        if self.wants_pairs:
            self.pairs = add_products(self.pairs, rows)


@torch.no_grad()
def _input_squares(values: Tensor, blocks: Collection[int]) -> Tensor:
    """Returns each row's strength, and then its mean squared error for each length of block.

    The token that attention sinks into has weak inputs and huge gradients, so a product of their
    means would overrate a layer tenfold. Each column counts alike, or a massive one would decide.
    """
    squares = values.detach().reshape(values.shape[:-1].numel(), values.shape[-1]).float().square()
    strengths = (squares / squares.mean(0)).nanmean(1).nan_to_num(0)
    found = [strengths]
    for block in blocks:
        grouped = squares.unflatten(1, (-1, block))
        found.append(grouped.minimum(grouped.amax(2, keepdim=True) / (12 * 127**2)).mean((1, 2)))
    return torch.stack(found)


def needs_sensitivities(jobs: list[Job], *, chooses_widths: bool) -> bool:
    matrices = [planned for job in jobs for planned in job.matrices]
    return needs_all_gradients(jobs, chooses_widths=chooses_widths) or any(
        _may_float_input(planned, chooses_widths) for planned in matrices
    )


def needs_all_gradients(jobs: list[Job], *, chooses_widths: bool) -> bool:
    """Returns whether they will guide the weights. A few batches suffice to judge the inputs."""
    recipes = (planned.recipe for job in jobs for planned in job.matrices)
    return chooses_widths or any(recipe.gptq and recipe.weights.search for recipe in recipes)


def _may_float_input(planned: PlannedMatrix, chooses_widths: bool) -> bool:
    recipe, kind = planned.recipe, planned.slot.kind
    if planned.asked is None or not (recipe.cpu_activations and kind.has_input_zero_point):
        return False
    # Narrower weights lose far more, and static ranges are for runtimes that want all integers.
    is_plain = planned.asked.weights.qtype == "int8" and recipe.gptq and not recipe._static
    return chooses_widths or (is_plain and kind.folds_batch_norm)


def measure_sensitivities(
    model: Module,
    matrices: list[PlannedMatrix],
    batches: list[Batch],
    most_bytes: float,
    advance: Callable[[], object],
    *,
    chooses_widths: bool,
    input_blocks: Collection[int],
) -> dict[str, dict[str, Any]] | str:
    """Returns the fields of each slot's sensitivity by its label, or why there are none."""
    by_layer = _empty_sensitivities(matrices, most_bytes / 4, chooses_widths, input_blocks)
    rough_products = fast_products_for(model, is_rough=True)
    spread = 0.0

    def follow(layer: Module, call: Call) -> Any:
        limit_freed_memory()
        return by_layer[layer].hooked(layer, call, anchor)

    try:
        with watching(model, {layer: partial(follow, layer) for layer in by_layer}, inside=True):
            for index, batch in enumerate(batches):
                with _with_gradients(model, most_bytes), rough_products():
                    anchor = torch.zeros((), device="cpu", requires_grad=True)
                    kept = kept_positions(model, batch)
                    output = _run_or_undo(model, batch, index)
                    # A head's product is freed by now, and may be as large as the probe's.
                    release_freed_memory()
                    product = probe(output, kept, index)
                    spread += _spread_of(output)
                    del output
                    torch.autograd.grad(product, anchor)
                advance()
    except Exception as error:
        # If the fault is not the gradient's, a plain run will raise it again.
        return str(error).partition("\n")[0]
    finally:
        # A tensor that the model writes to would keep its graph for good.
        for module in model.modules():
            for each in (*buffer_table(module).values(), *vars(module).values()):
                if isinstance(each, Tensor) and each.grad_fn and view_base(each) is None:
                    each.detach_()
    for found in by_layer.values():
        found.input_error = found.input_loss / spread if spread else 0
        if found.pairs is not None:
            mirror(found.pairs)
    return {name: vars(by_layer[slot.layer]) for m in matrices for name, slot in m.slots.items()}


def _empty_sensitivities(
    matrices: list[PlannedMatrix],
    free_bytes: float,
    chooses_widths: bool,
    input_blocks: Collection[int],
) -> dict[Module, Sensitivity]:
    """Asks for the products of pairs wherever they help, while there is memory for them."""
    by_layer: dict[Module, Sensitivity] = {}
    for planned in matrices:
        is_searched = planned.recipe.gptq and (chooses_widths or planned.recipe.weights.search)
        rows, columns = planned.slot.size
        for slot in planned.slots.values():
            dim = slot.kind.channel_dim(slot.layer)
            size = columns if slot.kind.is_table else rows
            is_narrow = not planned.is_table and rows <= _MOST_OUTPUTS_FOR_AN_INPUT * columns
            wants_pairs = is_searched and dim is not None and 4 * size**2 <= free_bytes
            wants_pairs = wants_pairs and (slot.kind.is_table or is_narrow)
            free_bytes -= 4 * size**2 * wants_pairs
            may_float = _may_float_input(planned, chooses_widths)
            multiplied = 0 if slot.kind.is_table else columns
            takes_rows = chooses_widths and slot.kind.is_positionwise and dim is not None
            noise = {block: 0.0 for block in input_blocks if takes_rows and not columns % block}
            own = Sensitivity(dim, wants_pairs, may_float, takes_rows, multiplied, noise)
            by_layer.setdefault(slot.layer, own)
    return by_layer


def _run_or_undo(model: Module, batch: Batch, seed: int) -> Any:
    """A model that can't run with gradients stops half way, and may have half filled its lists."""
    members = (each for module in model.modules() for each in vars(module).values())
    contents = [(each, list(each)) for each in members if isinstance(each, list | deque)]
    try:
        return run_seeded(model, batch, seed)
    except Exception:
        for container, items in contents:
            container.clear()
            container.extend(items)
        raise


@contextmanager
def _with_gradients(model: Module, most_bytes: float) -> Iterator[None]:
    """Turns on gradients for all but the parameters.

    The pass keeps its activations in 16 bits, up to a limit, and loads offloaded weights again.
    """
    held, find_loader = 0, offloading.reloaders(model)

    def pack(values: Tensor) -> Callable[[], Tensor]:
        nonlocal held
        base, dtype = view_base(values), values.dtype
        if load := find_loader(values if base is None else base):
            view = values.shape, values.stride()
            shift = 0 if base is None else values.storage_offset() - base.storage_offset()
            return lambda: (whole := load()).as_strided(*view, whole.storage_offset() + shift)
        kept = values.detach()
        if values.requires_grad:
            kept = kept.bfloat16() if dtype == torch.float32 else kept
            if (held := held + kept.nbytes) > most_bytes:
                return _refuse_backward_pass
        return lambda: kept.to(dtype)

    # These go by name, since offloading makes new parameters.
    trainable = [n for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for name in trainable:
            model.get_parameter(name).requires_grad_(False)
            stack.callback(_require_gradient, model, name)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
            yield


def _refuse_backward_pass() -> Tensor:
    raise NoGradientError("a batch is too large for a backward pass")


def _require_gradient(model: Module, name: str) -> None:
    model.get_parameter(name).requires_grad_()


def _spread_of(output: Any) -> float:
    """Returns a loss that would spoil the result: its variance, or for logits that of a KL."""
    if (logits := logits_of(output)) is not None:
        return 2 * _SPOILING_KL * logits[..., 0].numel()
    result: Any = first_result(output)
    return (
        float(result.detach().float().var(correction=0)) * result.numel() if result.numel() else 0
    )


def probe(output: Any, kept: Tensor | None, seed: int) -> Tensor:
    """Returns the product of the model's result with a random direction, to be differentiated.

    Args:
        kept: Which positions of the batch are not padding.
    """
    logits = logits_of(output)
    result = first_result(output) if logits is None else logits
    if result is None or not result.requires_grad:
        raise NoGradientError("the model's result has no gradient")
    direction = torch.empty(result.shape, dtype=result.dtype, device=result.device)
    random = torch.Generator(result.device).manual_seed(seed)
    width = result.shape[-1] if result.ndim else 1
    step = max(_MOST_LOGITS // max(width, 1), 1)
    rows = result.detach().reshape(-1, width)
    for values, part in zip(rows.split(step), direction.view(-1, width).split(step), strict=True):
        # Drawing is slow, so each number gives eight signs.
        drawn = torch.empty(-(-part.numel() // 8), dtype=torch.int64, device=result.device)
        signs = drawn.random_(generator=random).view(torch.int8).bitwise_and_(2).sub_(1)
        part.copy_(signs[: part.numel()].view(part.shape))
        if logits is not None:
            shares = values.float().softmax(1)
            spread = shares.sqrt().mul_(part)
            part.copy_(spread.addcmul_(shares, spread.sum(1, keepdim=True), value=-1))
    if kept is not None and result.shape[:2] == kept.shape:
        direction[~kept.to(direction.device)] = 0
    return _DotProduct.apply(result, direction)  # type: ignore[no-any-return, no-untyped-call]


class _DotProduct(torch.autograd.Function):
    """Stands for a dot product, whose value nobody reads, without keeping or copying the logits."""

    @staticmethod
    def forward(context: Any, result: Tensor, direction: Tensor) -> Tensor:
        context.directions = [direction]
        return result.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.directions.pop(), None
