"""Takes the metadata out of image files, because Pillow refuses a sound image over an odd or large tag."""

import contextlib
import io
import re
import struct
import zlib
from typing import Any

from PIL import PngImagePlugin

Metadata = dict[Any, Any]

_ORIENTATION_TAG = 274
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_ORIENTATION_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0")
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
# APP0 and APP14 stay, since they tell the colour space.
_JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF, 0xFE}
# Size, sample type, strips, tiles, palette and the codecs' parameters.
_TIFF_PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320}
_TIFF_PIXEL_TAGS |= {322, 323, 324, 325, 332, 338, 339, 347, *range(512, 533)}


def strip_metadata(data: bytes) -> tuple[bytes, Metadata]:
    """The file without its metadata, and what may orient it, under the keys of Pillow's `Image.info`.

    Raises `EOFError` or `struct.error` if a PNG, a JPEG or a TIFF's directory is cut off.
    """
    if data.startswith(b"\x89PNG"):
        return _strip_png(data)
    if data.startswith(b"\xff\xd8"):
        return _strip_jpeg(data)
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _strip_tiff(data), {"exif": data, "xmp": data}
    if (
        data[4:8] == b"ftyp"
    ):  # AVIF has its own boxes for orientation, so its EXIF item is given another type.
        return re.sub(rb"(?s)(infe\x02.{7})Exif", rb"\1skip", data, count=1), {}
    return data, {}


def orientation(metadata: Metadata) -> int:
    """The EXIF orientation, or else XMP's, or else 1, which is upright."""
    with contextlib.suppress(struct.error, ValueError):
        as_text = "".join(metadata.get("Raw profile type exif", "").split("\n")[3:])  # By ImageMagick.
        exif = metadata.get("exif", b"").removeprefix(b"Exif\0\0") or bytes.fromhex(as_text)
        order, _, entries = _tiff_directory(exif.removeprefix(b"Exif\0\0"))  # Some writers repeat the prefix.
        for tag, kind, _, value in entries:
            if tag == _ORIENTATION_TAG:
                return struct.unpack_from(order + {1: "B", 4: "I", 9: "i"}.get(kind, "H"), value)[0]
    match = re.search(rb"""tiff:Orientation(?:=["']|>)(\d)""", metadata.get("xmp") or b"")
    return int(match[1]) if match else 1


def _strip_png(data: bytes) -> tuple[bytes, Metadata]:
    kept, start, kind = [data[:8]], 8, b""
    metadata: Metadata = {}
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        (checksum,) = struct.unpack_from(">I", data, start + 8 + length)
        chunk = data[start : start + 12 + length]
        start += len(chunk)
        if kind in _PNG_PIXEL_CHUNKS:
            if zlib.crc32(chunk[4:-4]) == checksum:
                kept.append(chunk)
            elif kind != b"tRNS":
                raise ValueError(f"it is damaged: its {kind.decode()} chunk has a bad checksum")
        elif kind == b"eXIf" or chunk.startswith(_PNG_ORIENTATION_TEXTS, 8):
            stream = PngImagePlugin.PngStream(io.BytesIO(chunk[8:]))
            with contextlib.suppress(ValueError, SyntaxError, AttributeError):
                stream.call(kind, 0, length)
            metadata |= stream.im_info
    return b"".join(kept), metadata


def _strip_jpeg(data: bytes) -> tuple[bytes, Metadata]:
    kept, start = [data[:2]], 2
    metadata: Metadata = {}
    while (match := _JPEG_MARKER.search(data, start)) and match[1] != b"\xda":  # Up to the first scan.
        start = match.start(2) + int.from_bytes(match[2])
        body = data[match.end() : start]
        if match[1][0] not in _JPEG_METADATA_MARKERS:
            kept.append(match[0] + body)
        elif body.startswith((b"Exif\0\0", b"http://ns.adobe.com/xap/")):
            metadata.setdefault("exif" if body.startswith(b"Exif") else "xmp", body)
    # Scans escape 0xFF, so these bytes can only be the end marker.
    if not match or data.rfind(b"\xff\xd9", match.start()) < 0:
        raise EOFError
    return b"".join([*kept, memoryview(data)[match.start() :]]), metadata


def _strip_tiff(data: bytes) -> bytes:
    order, start, entries = _tiff_directory(data)
    _, count, entry = _tiff_formats(data)
    kept = [struct.pack(order + entry, *fields) for fields in entries if fields[0] in _TIFF_PIXEL_TAGS]
    # Written over the old directory, so that every offset holds. The zeros say that no page follows.
    directory = struct.pack(order + count, len(kept)) + b"".join(kept) + bytes(struct.calcsize(entry[-2:]))
    return b"".join([data[:start], directory, data[start + len(directory) :]])


def _tiff_formats(data: bytes) -> tuple[str, str, str]:
    """The `struct` formats of the header, of a directory's length and of an entry, in BigTIFF or TIFF."""
    return ("8xQ", "Q", "HHQ8s") if b"+" in data[2:4] else ("4xI", "H", "HHI4s")


def _tiff_directory(data: bytes) -> tuple[str, int, list[tuple[int, int, int, bytes]]]:
    """The byte order, and the first directory's offset and entries: tag, type, count, value. EXIF is TIFF."""
    order = "<" if data.startswith(b"II") else ">"
    header, count, entry = (order + part for part in _tiff_formats(data))
    (start,) = struct.unpack_from(header, data)
    (length,) = struct.unpack_from(count, data, min(start, len(data)))
    first, size = start + struct.calcsize(count), struct.calcsize(entry)
    return order, start, [struct.unpack_from(entry, data, first + i * size) for i in range(length)]
