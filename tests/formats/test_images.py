import numpy as np
import pytest
from PIL import ExifTags, Image

from gq.errors import ConfigError, FormatError, InputError
from gq.formats.datasets import Dataset, with_normalization
from gq.formats.models import load, save
from gq.ir import IRModule, TensorType, Var

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def image_model(shape=("batch", 3, 6, 8), dtype="float32"):
    return IRModule.from_expr(Var("x", TensorType(shape, dtype)))


def read(source, model):
    return np.concatenate([batch.arrays["x"] for batch in Dataset(source, model).batches()])


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.PNG")
    return tmp_path / "photo.PNG"


def test_the_normalisation_is_stored_and_applied(photo, tmp_path):
    save(with_normalization(image_model(), "imagenet"), tmp_path / "model.gq")
    expected = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    actual = read(photo, load(tmp_path / "model.gq"))
    np.testing.assert_allclose(actual[0].transpose(1, 2, 0), expected, atol=1e-6)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[None], PIXELS.transpose(2, 0, 1)[None]])
def test_arrays_of_pixels_are_normalised_like_files(photo, pixels):
    model = with_normalization(image_model(), "imagenet", bgr=True)
    np.testing.assert_array_equal(read(pixels, model), read(photo, model), strict=True)


def test_a_folder_may_hold_every_kind_of_image_and_strays(tmp_path):
    grey = Image.new("RGB", (30, 20), (100, 100, 100))
    grey.save(tmp_path / "a.JPEG")
    grey.convert("L").save(tmp_path / "b.jpg")
    grey.convert("CMYK").save(tmp_path / "c.jpg")
    grey.convert("RGBA").save(tmp_path / "d.png")
    grey.quantize().save(tmp_path / "e.png", transparency=b"\xf0")
    Image.fromarray(np.full((5, 5), 100 * 257, np.uint16)).save(tmp_path / "f.png")
    grey.save(tmp_path / "g.gif")
    grey.save(tmp_path / "h.ppm")
    np.save(tmp_path / "labels.npy", np.arange(6))
    for stray in ("Thumbs.db", ".DS_Store", "._a.JPEG"):
        (tmp_path / stray).write_text("stray")
    images = read(tmp_path, with_normalization(image_model(), "raw"))
    np.testing.assert_allclose(images, np.full((8, 3, 6, 8), 100), atol=1.01)


def test_exif_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path, image_model((1, 6, 8, 3), "uint8"))[0], PIXELS)


def test_the_centre_is_cut_out_and_channels_can_be_reversed(photo):
    model = with_normalization(image_model(("n", "h", "w", 3)), "raw", bgr=True, size=(6, 4))
    np.testing.assert_allclose(read(photo, model)[0], PIXELS[:, 2:6, ::-1], atol=1e-4)


def test_one_setting_can_be_changed():
    model = with_normalization(image_model(("n", 3, "h", "w")), "imagenet", bgr=True, size=5)
    changed = with_normalization(model, crop=0.5).attrs["images"]
    assert changed == model.attrs["images"] | {"crop": 0.5, "size": [5, 5]}


def test_mistakes_are_named(photo):
    with pytest.raises(InputError, match="--normalize imagenet"):
        read(photo, image_model())
    with pytest.raises(ConfigError, match="not 'imgnet'"):
        with_normalization(image_model(), "imgnet")
    with pytest.raises(ConfigError, match="divide yours by 255"):
        with_normalization(image_model(), mean=127.5, std=127.5)
    with pytest.raises(InputError, match="1 or 3 channels"):
        with_normalization(image_model((1, 10)), "unit")
    photo.write_bytes(photo.read_bytes()[:100])
    with pytest.raises(FormatError, match=r"photo\.PNG"):
        read(photo, with_normalization(image_model(), "unit"))
