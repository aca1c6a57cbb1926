"""The module path by which pickles name Quantizer. The class itself is defined beside QTensor."""

from torchq._tensor.qtensor import Quantizer

__all__ = ["Quantizer"]
