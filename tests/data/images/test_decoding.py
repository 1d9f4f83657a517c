"""Images as users save them give the pixels of the plain RGB image, which the backbone normalizes as its own."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.support.images import make_png, save_image
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.images import decoding
from tmlc_dist.errors import ConfigError, DataError

GREY = np.arange(0, 240, dtype=np.uint8).reshape(12, 20)
RGB = np.stack([GREY] * 3, axis=-1)


def decode_pixels(content):
    return np.asarray(decoding.decode_image(content, 224))


@pytest.mark.parametrize(
    ("image", "file_format"),
    [
        (Image.fromarray(GREY), "PNG"),
        (Image.fromarray(GREY).convert("P"), "GIF"),
        (Image.fromarray(RGB).convert("RGBA"), "PNG"),
        (Image.fromarray(RGB).convert("CMYK"), "TIFF"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"),
        (Image.fromarray(np.round(GREY * (4095 / 255)).astype(np.uint16)), "TIFF"),
        (Image.fromarray(GREY / np.float32(255)), "TIFF"),
    ],
    ids=["grey", "palette", "opaque", "cmyk", "16-bit", "12-bit", "float"],
)
def test_every_mode_gives_the_same_pixels(image, file_format):
    assert_array_equal(decode_pixels(save_image(image, file_format)), RGB)
    assert_array_equal(decode_pixels(decoding.encode_image(image)), RGB)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise to display
    assert_array_equal(decode_pixels(save_image(Image.fromarray(np.rot90(RGB)), exif=exif)), RGB)


def test_transparent_pixels_are_white_whatever_color_they_hide():
    alpha = np.where(GREY < 100, 0, 255).astype(np.uint8)
    expected = np.where(RGB < 100, 255, RGB)
    assert_array_equal(decode_pixels(save_image(Image.fromarray(np.dstack([RGB, alpha])))), expected)
    assert (decode_pixels(save_image(Image.fromarray(GREY).convert("P"), transparency=0))[0, 0] == 255).all()


def test_the_pixel_limit_is_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 239)
    with pytest.raises(DataError, match="more than 239 pixels"):
        decode_pixels(make_png("red")[:60])


def test_the_embedding_is_the_class_token_of_the_processed_image(encoder):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    pixels = transformers.AutoImageProcessor.from_pretrained(encoder.model)(image, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(encoder.model)(**pixels).last_hidden_state[:, 0]
    assert_allclose(encoder.transform([save_image(image)]), expected, atol=1e-4)


def test_a_convolutional_backbone_is_pooled(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    features = ImageEncoder("image", str(tmp_path), 0).pin_model().transform([make_png("red"), make_png("blue")])
    assert features.shape == (2, 12) and not np.allclose(*features)


def test_a_directory_without_a_model_is_reported(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot load the model .* --image-model takes"):
        ImageEncoder("image", str(tmp_path), 0).pin_model()
