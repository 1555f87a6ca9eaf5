"""Taking images as uint8, so that a quarter of the bytes cross to the device."""

import numpy as np

from gq import ops
from gq.formats.datasets.images import ImageFormat
from gq.ir import Constant, Function, IRModule, TensorType, Var


def on_pixels(model: IRModule, axes: tuple[int, ...]) -> Function:
    """The model behind its stored normalisation, with the bits that an image file would give."""
    format = ImageFormat(**model.attrs["images"])
    (param,) = model.main.params
    pixels = Var(param.name, TensorType((param.shape[axes.index(i)] for i in range(4)), "uint8"))
    channels = 1 if param.shape[1] in (1, 3) else 3
    mean, std = (
        ops.along_axis(Constant(np.array(values, np.float32)), channels, 4)
        for values in (format.mean, format.std)
    )
    image = ops.transpose(pixels, axes)
    image = ops.slice_axis(image, channels, None, None, -1) if format.bgr else image
    normalised = ((image.astype("float32") / 255 - mean) / std).astype(param.dtype)
    return model.main.with_body(model.main.inline(normalised), [pixels])
