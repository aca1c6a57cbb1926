"""Makes one program for the engine out of layers that follow one another."""

from dataclasses import replace
from typing import Any

from torch import fx

from torchq._fusion.steps import Affine, Kind, Layer, Layout, Step
from torchq._library import native


class ProgramPlan:
    """Decides which values are codes, and where floats are rounded.

    Attributes:
        inputs: The nodes that the program reads, each with whether it reads it as an image.
        outputs: The results that something outside the program needs. They are floating.
    """

    def __init__(self, layers: list[Layer], outputs: list[fx.Node]) -> None:
        self._layers, self.outputs = layers, outputs
        results = {layer.result for layer in layers}
        operands = ((node, layer.is_image) for layer in layers for node in layer.operands)
        self.inputs = [pair for pair in dict.fromkeys(operands) if pair[0] not in results]
        self.steps: list[Step] = []
        self._numbers: dict[object, int] = {pair: n for n, pair in enumerate(self.inputs)}
        self._codes: dict[fx.Node, Affine] = {}
        for layer in layers:
            self._add(layer)

    def build(self) -> Any:
        images = {layer.result: layer.is_image for layer in self._layers}
        outputs = [self._numbers[node, images[node]] for node in self.outputs]
        return native.Program([self._layout(*pair) for pair in self.inputs], self.steps, outputs)

    def _add(self, layer: Layer) -> None:
        inputs = [self._numbers[node, layer.is_image] for node in layer.sources]
        if layer.rounding is not None and layer.sources[0] not in self._codes:
            # Layers that round one value in the same way share the result.
            rounding = replace(layer.rounding, inputs=(inputs[0],))
            if rounding not in self._numbers:
                self._append(rounding, key=rounding)
            inputs[0] = self._numbers[rounding]
        calibrated = None
        if layer.step.kind == Kind.MAX_POOL:
            calibrated = self._codes.get(layer.sources[0])
        elif self._can_write_codes(layer):
            calibrated = self._wanted_codes(layer.result)
        if calibrated is not None:
            self._codes[layer.result] = calibrated
        residual = None if layer.residual is None else self._numbers[layer.residual, layer.is_image]
        step = replace(layer.step, inputs=tuple(inputs), residual=residual, calibrated=calibrated)
        self._append(step, key=(layer.result, layer.is_image))

    def _append(self, step: Step, key: object) -> None:
        self._numbers[key] = len(self.inputs) + len(self.steps)
        self.steps.append(step)

    @staticmethod
    def _can_write_codes(layer: Layer) -> bool:
        takes_codes = layer.rounding is not None and layer.rounding.kind == Kind.ROUND
        return takes_codes or layer.step.kind == Kind.DEPTHWISE

    def _wanted_codes(self, node: fx.Node) -> Affine | None:
        """Returns the one calibration by which all of a value's readers can take it, if any.

        An image's residual takes the codes that another reader needs. That rounds it once more
        than the unfused model does, and saves three quarters of its traffic.
        """
        wanted: set[Affine | None] = {None} if node in self.outputs else set()
        is_residual = any(node is layer.residual for layer in self._layers)
        for layer in self._layers:
            if node in layer.sources:
                if layer.step.kind == Kind.MAX_POOL:
                    # Rounding and taking the greatest can change places. But the range was found
                    # after the pool, so it would clip a residual's low values.
                    wanted.add(None if is_residual else self._wanted_codes(layer.result))
                else:
                    wanted.add(layer.rounding.calibrated if layer.rounding else None)
            if node is layer.residual and not (layer.is_image and self._can_write_codes(layer)):
                wanted.add(None)
        return wanted.pop() if len(wanted) == 1 else None

    def _layout(self, node: fx.Node, is_image: bool) -> Layout:
        if not is_image:
            return Layout.ROWS
        readers = [layer for layer in self._layers if layer.is_image and node in layer.operands]
        only_rounds = all(layer.rounding and node is not layer.residual for layer in readers)
        return Layout.IMAGE_OR_PLANES if only_rounds else Layout.IMAGE
