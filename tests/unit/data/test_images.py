import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from torchparity.common.errors import UsageError
from torchparity.data import images

GREYS = np.array([[0, 51, 255]], np.uint8)


def greys(path):
    image = images.read(path)
    assert image.mode == "RGB"
    return np.asarray(image)[0, :, 1].tolist()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((name, Image.fromarray(GREYS * np.uint16(257))) for name in ("a.png", "a.tif")),
        ("a.pgm", Image.fromarray(GREYS * np.int32(257))),  # It is written with 16 bits.
        ("a.tif", Image.fromarray((GREYS * np.uint16(257)).astype(">u2"))),
        ("a.tif", Image.fromarray(GREYS / np.float32(255))),
        ("a.tif", Image.fromarray(GREYS).convert("CMYK")),
        ("a.png", Image.fromarray(GREYS).convert("RGB").convert("P")),
        ("a.png", Image.fromarray(np.stack([0 * GREYS, 255 - GREYS], -1))),  # black on transparent
        ("a.png", Image.fromarray(np.stack([0 * GREYS + 255] * 3 + [GREYS], -1))),  # white on transparent
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_an_image_keeps_its_greys(tmp_path, name, image):
    image.save(tmp_path / name)
    assert greys(tmp_path / name) == [0, 51, 255]


def test_a_palettes_transparent_colour_is_white(tmp_path):
    Image.fromarray(GREYS).convert("P").save(tmp_path / "a.png", transparency=0)
    assert greys(tmp_path / "a.png") == [255, 51, 255]


def test_colour_of_16_bits_keeps_its_greys(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + (GREYS.repeat(3) * np.uint16(257)).astype(">u2").tobytes()
    header = chunk(b"IHDR", struct.pack(">2I5B", 3, 1, 16, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(row)))
    assert greys(tmp_path / "a.png") == [0, 51, 255]


@pytest.mark.parametrize(
    "values", [np.float32([0, 255]), np.float32([-1, 1]), np.int32([0, 60000]), np.uint16([0, 4095])], ids=repr
)
@pytest.mark.parametrize("reader", [images.check, images.read])
def test_an_image_whose_white_is_unknown_is_refused(tmp_path, values, reader):
    Image.fromarray(values[None]).save(tmp_path / "a.tif")
    with pytest.raises(UsageError, match=rf"a\.tif: its values run from {values[0]:g} to {values[1]:g}"):
        reader(tmp_path / "a.tif")
