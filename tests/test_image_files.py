import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from continual_jax.data import load_dataset
from continual_jax.data.images import Images, decode

pytestmark = pytest.mark.filterwarnings("error:::PIL")

RAMP = np.uint8(np.add.outer(np.arange(16) * 10, np.arange(24) * 4))
COLOURS = np.random.default_rng(0).integers(65536, size=(16, 24, 3), dtype=np.uint16)
TURNED = np.rot90(RAMP)  # As orientation 6 stores it.


def encoded(image, format, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def scan(*files, shape=None):
    return Images.scan(lambda row: (f"file{row}", files[row]), len(files), shape)


def chunk(kind, body, damage=0):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body) ^ damage)


def deep_png(values):
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def directory(entries, body=b""):
    """A TIFF header, `body`, and then the entries, each a tag, a type, a count and a value."""
    packed = b"".join(struct.pack("<HHII", *entry) for entry in sorted(entries))
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(body))
        + body
        + struct.pack("<H", len(entries))
        + packed
        + bytes(4)
    )


def tiff(values, *extra, deflate=False):
    height, width, channels = np.atleast_3d(values).shape
    body = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        259: 8 if deflate else 1,
        262: min(channels, 2),
    }
    tags |= {273: 8, 277: channels, 279: len(body), 339: " uif".index(values.dtype.kind)}
    return directory([*((tag, 3, 1, value) for tag, value in tags.items()), *extra], body)


@pytest.mark.parametrize(
    "data",
    [
        *(encoded(Image.fromarray(RAMP).convert(mode), "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *(
            encoded(RAMP, format, lossless=True)
            for format in ("BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
        ),
        encoded(RAMP, "TIFF", big_tiff=True),
        encoded(RAMP, "TIFF", compression="jpeg", quality=100),
        encoded(Image.fromarray(RAMP).convert("CMYK"), "JPEG", quality=100, progressive=True),
        encoded(RAMP.repeat(3, 0).repeat(3, 1), "PNG"),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_of_an_image_decodes_alike(data, channels):
    got = decode("", data, (16, 24, channels))
    assert got.dtype == np.uint8
    np.testing.assert_allclose(np.int32(got), np.dstack([RAMP] * channels), atol=2)


def test_transparent_pixels_are_white():
    assert (decode("", encoded(Image.new("RGBA", (4, 4), (9, 50, 9, 0)), "PNG"), (4, 4, 3)) == 255).all()
    assert (decode("", deep_png(np.zeros((4, 4, 4))), (4, 4, 3)) == 65535).all()


GREY, OPAQUE = COLOURS[..., 0], np.full((16, 24), 65535, np.uint16)


@pytest.mark.parametrize(
    ("values", "write"),
    [
        *((GREY >> 4, lambda x, f=f: encoded(x, f)) for f in ("PNG", "TIFF", "PPM", "JPEG2000")),
        (GREY >> 4, lambda x: b"P5 24 16 4095\n" + x.astype(">u2").tobytes()),
        (GREY >> 4, lambda x: b"P2 24 16 4095\n" + " ".join(map(str, x.ravel())).encode()),
        (GREY, lambda x: deep_png(np.dstack([x, OPAQUE]))),
        *((GREY.astype(kind), tiff) for kind in ("i1", "i2", "i4")),
        (np.uint32(GREY) << 16, tiff),
        (np.float32(GREY / 7 - 1000), tiff),
        (COLOURS, tiff),
        (COLOURS, lambda x: tiff(x, deflate=True)),
        (COLOURS, deep_png),
        (COLOURS, lambda x: deep_png(np.dstack([x, OPAQUE]))),
        (COLOURS, lambda x: b"P6 24 16 65535\n" + x.astype(">u2").tobytes()),
    ],
    ids=lambda _: "",
)
def test_deep_files_keep_their_values(values, write):
    got = np.asarray(scan(write(values)))
    assert got.dtype == (np.uint16 if values.dtype == np.uint16 else np.float32)
    np.testing.assert_array_equal(got[0], np.atleast_3d(values))


def test_resizing_keeps_depth_and_range():
    fine = np.float32(RAMP) / 1e4 - 5
    got = decode("", tiff(fine.repeat(3, 0).repeat(3, 1)), (16, 24, 3))
    np.testing.assert_allclose(got, np.dstack([fine] * 3), atol=1e-4)
    edge = decode("", tiff(np.uint16(RAMP > 99) * 4095), (32, 48, 1))
    assert (edge.min(), edge.max()) == (0, 4095)
    np.testing.assert_array_equal(decode("", tiff(np.dstack([GREY] * 3)), (16, 24, 1))[..., 0], GREY)


def test_depths_mix_where_their_scales_are_evident():
    byte, word, unit = (
        encoded(RAMP, "PNG"),
        encoded(np.uint16(RAMP) * 257, "PNG"),
        tiff(np.float32(RAMP / 255)),
    )
    for files, values in [
        ((byte, byte, word, unit), RAMP),
        ((byte, word, word), np.uint16(RAMP) * 257),
        ((tiff(np.uint16(RAMP)), tiff(np.int16(RAMP))), np.float32(RAMP)),
    ]:
        np.testing.assert_array_equal(np.asarray(scan(*files))[..., 0], [values] * len(files), strict=True)
    dim = tiff(np.uint16(RAMP) * 16)
    for other in (byte, unit):
        with pytest.raises(ValueError, match="file1 is uint16 with values up to 3872, but file0"):
            scan(other, dim)


@pytest.mark.parametrize(
    ("values", "cause"), [(np.float32([[1, np.nan]]), "NaN"), (np.float64([[1, 2]]), "float64")]
)
def test_unusable_values_are_named(values, cause):
    with pytest.raises(ValueError, match=f"file0: .*{cause}"):
        scan(tiff(values))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_every_orientation_is_upright(format):
    stored = [
        RAMP,
        RAMP[:, ::-1],
        RAMP[::-1, ::-1],
        RAMP[::-1],
        RAMP.T,
        TURNED,
        RAMP[::-1, ::-1].T,
        RAMP[::-1].T,
    ]
    for orientation, values in enumerate(stored, 1):
        exif = Image.Exif()
        exif[274] = orientation
        images = scan(
            encoded(values, format, exif=exif.tobytes(), quality=100, lossless=True)
            if format != "TIFF"
            else tiff(np.uint16(values), (274, 3, 1, orientation))
        )
        np.testing.assert_allclose(np.int32(images)[0, ..., 0], RAMP, atol=3)


TURN = (274, 3, 1, 6)
EXIF = directory([TURN])


def png_with(extra, at=33, exif=EXIF):
    data = encoded(TURNED, "PNG")
    data = data[:-12] + chunk(b"eXIf", exif) + data[-12:]
    return data[:at] + extra + data[at:]


# A maker's name past the end of the file, and a resolution and XMP that are text.
ODD_TAGS = [(271, 2, 99, 1 << 30), TURN, (282, 2, 2, 55), (296, 3, 1, 3), (700, 2, 2, 55)]
HUGE = zlib.compress(bytes(3 << 20))
XMP = b'<x tiff:Orientation="6"/>'


@pytest.mark.parametrize(
    "data",
    [
        *(
            encoded(TURNED, f, quality=100, exif=b"Exif\0\0" + directory(ODD_TAGS))
            for f in ("JPEG", "PNG", "WEBP")
        ),
        *(encoded(RAMP, f, quality=100, exif=b"Exif\0\0nonsense") for f in ("JPEG", "PNG", "WEBP")),
        encoded(TURNED, "AVIF", quality=100, exif=directory([TURN, (271, 2, 2, 55)])).replace(
            struct.pack("<HH", 271, 2), struct.pack("<HH", 282, 2)
        ),
        encoded(TURNED, "JPEG", quality=100, xmp=XMP, extra=b"\xff\xe2\0\x0eICC_PROFILE\0"),
        encoded(RAMP, "JPEG", quality=100) + b"a trailer",
        tiff(TURNED, *ODD_TAGS),
        png_with(chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP), exif=b""),
        png_with(chunk(b"tEXt", b"Raw profile type exif\0\nexif\n26\n" + EXIF.hex().encode()), exif=b""),
        png_with(chunk(b"pHYs", bytes(9), damage=1)),
        png_with(chunk(b"tEXt", b"a\0b", damage=1), at=-12),
        png_with(chunk(b"zTXt", b"Raw profile type exif\0\0" + HUGE)),
        png_with(chunk(b"iCCP", b"a\0\0" + HUGE)),
        png_with(chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + HUGE), at=-12),
    ],
    ids=lambda _: "",
)
def test_odd_metadata_does_not_stop_an_image(data):
    np.testing.assert_allclose(np.int32(scan(data))[0, ..., 0], RAMP, atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000"])
def test_a_cut_off_file_is_named_by_the_scan(format):
    thumbnail = {"comment": encoded(RAMP, "JPEG")} if format == "JPEG" else {}  # It has an end marker too.
    data = encoded(np.uint8(COLOURS), format, **thumbnail)
    for length in (0, 20, len(data) // 2, len(data) - 20):
        with pytest.raises(ValueError, match="cannot read the image file1: "):
            scan(data, data[:length])


BMP, PNG = encoded(RAMP, "BMP"), encoded(RAMP, "PNG")
BAD_FILES = {
    "phone.heic": b"\0\0\0\x18ftypheic",
    "huge.bmp": BMP[:18] + np.int32([40_000, 40_000]).tobytes() + BMP[26:],
    "flipped.png": PNG[:50] + bytes([PNG[50] ^ 1]) + PNG[51:],
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_image_in_a_folder_is_named(tmp_path, name):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/good.png").write_bytes(PNG)
    (tmp_path / "a" / name).write_bytes(BAD_FILES[name])
    with pytest.raises(ValueError, match=name):
        load_dataset(str(tmp_path))
