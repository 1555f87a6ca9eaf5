"""One function for each ONNX operator, by family. Importing this package registers them."""

from gq.formats.onnx.converters import (
    elementwise,
    indexing,
    layers,
    movement,
    normalization,
    quantized,
    reductions,
)
