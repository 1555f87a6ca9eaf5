"""Photographs as a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gq.errors import ConfigError, FormatError, InputError, check_count
from gq.ir import Dim, IRModule, TensorType, dims

if TYPE_CHECKING:
    from PIL.Image import Image

_DECODERS = {
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
}
IMAGE_SUFFIXES = frozenset().union(*_DECODERS.values())

# The mean and deviation of each channel, for pixels that run from 0 to 1.
NORMALIZATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "unit": ((0.0,), (1.0,)),
    "signed": ((0.5,), (0.5,)),
    "raw": ((0.0,), (1 / 255,)),
}


@dataclass(frozen=True)
class ImageFormat:
    """How a photograph becomes an input. A model keeps it in `attrs["images"]`."""

    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False
    crop: float = 1.0
    size: Sequence[int] | None = None


def with_normalization(
    model: IRModule,
    name: str | None = None,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
    crop: float | None = None,
    size: tuple[int, int] | int | None = None,
) -> IRModule:
    """`model`, able to read image files. The setting survives quantizing and saving.

    Give a `name` from `NORMALIZATIONS`, or the `mean` and `std` of pixels that run from 0 to 1.
    An image is scaled to cover the input and cut to its centre, of which `crop` keeps a share.
    `size` is the height and width, for a model that leaves them open. Whatever is left out stays
    as the model stores it.
    """
    model = IRModule.from_expr(model)
    stored = model.attrs.get("images", {})
    if name in NORMALIZATIONS and mean is None and std is None:
        mean, std = NORMALIZATIONS[name]
    elif stored and name is None:
        mean, std = stored["mean"] if mean is None else mean, stored["std"] if std is None else std
    elif name is not None or mean is None or std is None:
        raise ConfigError(
            f"the normalisation is one of {', '.join(NORMALIZATIONS)}, or else a mean and a std"
            + (f"; not {name!r}" if name and name not in NORMALIZATIONS else "")
        )
    means, deviations = (np.ravel(np.asarray(values, float)) for values in (mean, std))
    channels, *fixed = _channels_first(_image_input(model))
    if not {len(means), len(deviations)} <= {1, channels}:
        raise ConfigError(f"the model has {channels} channel(s); give a mean and std for as many")
    if not (np.abs(means) <= 1).all() or not ((deviations > 0) & (deviations <= 1)).all():
        raise ConfigError("mean and std are for pixels from 0 to 1; divide yours by 255")
    if crop is not None and not 0 < crop <= 1:
        raise ConfigError("crop must be above 0 and at most 1")
    given = {"bgr": bgr, "crop": crop, "size": None if size is None else _sides(size, fixed)}
    settings = stored | {key: value for key, value in given.items() if value is not None}
    settings |= {"mean": means.tolist(), "std": deviations.tolist()}
    return model.with_attrs(images=asdict(ImageFormat(**settings)))


def _sides(size: tuple[int, int] | int, declared: Sequence[Dim]) -> list[int]:
    sides = np.resize(size, 2).tolist()
    for side in sides:
        check_count("the image size", side)
    if not all(map(dims.may_equal, sides, declared)):
        raise ConfigError(f"the model takes images of {tuple(declared)}; leave the image size out")
    return sides


def read_image(path: Path, model: IRModule) -> np.ndarray:
    """The file as a batch of one for `model`, still in uint8."""
    declared = _image_input(model)
    if declared.is_float and "images" not in model.attrs:
        raise InputError(
            f"{path} is an image, but the model does not say how to normalise one. Name the "
            f"normalisation it was trained with: --normalize {'|'.join(NORMALIZATIONS)} "
            "or --mean and --std; in Python, gq.with_normalization(model, ...)"
        )
    format = ImageFormat(**model.attrs.get("images", {"mean": [0], "std": [1]}))
    channels, *fixed = _channels_first(declared)
    image = _decode(path, "L" if channels == 1 else "RGB")
    sizes = zip(fixed, format.size or (image.height, image.width), strict=True)
    height, width = (size if isinstance(size, int) else free for size, free in sizes)
    pixels = np.atleast_3d(np.asarray(_fit(image, width, height, format.crop)))
    if format.bgr and not declared.is_float:
        pixels = pixels[..., ::-1]
    return (pixels if _is_channels_last(declared) else pixels.transpose(2, 0, 1))[None]


def takes_pixels(model: IRModule) -> bool:
    """True if uint8 RGB pixels may stand for the model's float input."""
    return "images" in model.attrs and _image_input(model).is_float


def pixel_layout(model: IRModule, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The transpose that takes a batch of images of `shape` to the model's own layout."""
    sample = _image_input(model).shape[1:]
    for axes in [(0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1)]:
        if len(shape) == 4 and all(map(dims.may_equal, sample, (shape[i] for i in axes[1:]))):
            return axes
    return (0, 1, 2, 3)


def normalized(pixels: np.ndarray, model: IRModule) -> np.ndarray:
    """RGB `pixels` in the model's layout, as float32 under its stored normalisation."""
    format = ImageFormat(**model.attrs["images"])
    shape = (-1,) if _is_channels_last(_image_input(model)) else (-1, 1, 1)
    mean, std = (np.array(v, np.float32).reshape(shape) for v in (format.mean, format.std))
    pixels = np.flip(pixels, -len(shape)) if format.bgr else pixels
    return (pixels.astype(np.float32, order="C") / np.float32(255) - mean) / std


def _image_input(model: IRModule) -> TensorType:
    types = list(model.main.input_types.values())
    if len(types) != 1 or types[0].rank != 4 or not {1, 3} & set(types[0].shape[1::2]):
        raise InputError(
            "images need a model with one input of 1 or 3 channels, NCHW or NHWC; "
            f"this one takes {model.main.input_types}"
        )
    return types[0]


def _is_channels_last(type: TensorType) -> bool:
    return type.shape[1] not in (1, 3)


def _channels_first(type: TensorType) -> list[Dim]:
    return [type.shape[axis] for axis in ((3, 1, 2) if _is_channels_last(type) else (1, 2, 3))]


def _decode(path: Path, mode: str) -> Image:
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=list(_DECODERS)) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow clips 16-bit grey where it should scale it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FormatError(f"cannot read the image {path} ({error}); mend or remove it") from None


def _fit(image: Image, width: int, height: int, crop: float) -> Image:
    from PIL import Image, ImageOps

    return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR, bleed=(1 - crop) / 2)
