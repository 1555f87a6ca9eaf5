"""One function for each ONNX operator, by family. Importing this package registers them."""

from gq.formats.onnx.converters import (
    einsum,
    elementwise,
    indexing,
    layers,
    microsoft,
    movement,
    normalization,
    quantized,
    reductions,
    sampling,
)
