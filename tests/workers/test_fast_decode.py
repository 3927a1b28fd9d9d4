"""The faster decoders give Pillow's pixels and verdicts, for sound files and for damaged ones."""

import io
from dataclasses import astuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from sklearn.datasets import load_sample_images

from fidfleet import BadInput
from fidfleet_storage.records.sets import Preparation
from fidfleet_workers.sources import decode
from fidfleet_workers.sources.container import ImageFile
from fidfleet_workers.sources.fast_decode import plain_image

PHOTO = Image.fromarray(load_sample_images().images[0]).resize((67, 53))
TRANSLUCENT = Image.merge("RGBA", [*PHOTO.split(), PHOTO.convert("L")])
ROTATED = Image.Exif()
ROTATED[0x0112] = 6


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def with_chunk(kind, data):
    (info := PngImagePlugin.PngInfo()).add(kind, data)
    return saved(PHOTO, "PNG", pnginfo=info)


PLAIN = {
    "png": saved(PHOTO, "PNG"),
    "grey png": saved(PHOTO.convert("L"), "PNG"),
    "opaque png": saved(PHOTO.convert("RGBA"), "PNG"),
    "translucent png": saved(TRANSLUCENT, "PNG"),
    "png with gamma": with_chunk(b"gAMA", (100_000).to_bytes(4)),
    "png with text": with_chunk(b"tEXt", b"prompt\0a cat"),
    "png of one pixel": saved(PHOTO.resize((1, 1)), "PNG"),
    "grey png of one row": saved(PHOTO.resize((5, 1)).convert("L"), "PNG"),
    **{f"jpeg {each}": saved(PHOTO, "JPEG", subsampling=each) for each in range(3)},
    "progressive jpeg": saved(PHOTO, "JPEG", progressive=True, quality=95),
    "jpeg with restarts": saved(PHOTO, "JPEG", restart_marker_rows=1, comment="a cat"),
    "grey jpeg": saved(PHOTO.convert("L"), "JPEG"),
    "ppm": b"P6 67 53 255\n" + PHOTO.tobytes(),
}
UNUSUAL = {
    "palette": saved(PHOTO.convert("P"), "PNG"),
    "colour key": saved(PHOTO, "PNG", transparency=PHOTO.getpixel((0, 0))),
    "animation": saved(PHOTO, "PNG", save_all=True, append_images=[PHOTO.rotate(9)]),
    "16 bits": saved(Image.fromarray(np.asarray(PHOTO)[..., 0] * np.uint16(257)), "PNG"),
    "rotated png": saved(PHOTO, "PNG", exif=ROTATED),
    "rotated jpeg": saved(PHOTO, "JPEG", exif=ROTATED),
    "cmyk": saved(PHOTO.convert("CMYK"), "JPEG"),
    "rgb jpeg": saved(PHOTO, "JPEG", keep_rgb=True),
    "cut off": PLAIN["jpeg 0"][:-200],
}


def outcome(files, preparation=None):
    try:
        batches = list(decode.decode((ImageFile("x", each) for each in files), preparation, 2))
    except BadInput as error:
        return str(error)
    total = decode.DecodeStats()
    for batch in batches:
        total += batch.stats
    return [(row.shape, row.tobytes()) for batch in batches for row in batch.pixels], astuple(total)


def by_pillow(files, preparation=None):
    with mock.patch.object(decode, "plain_image", lambda file: None):
        return outcome(files, preparation)


@pytest.mark.parametrize("name", [*PLAIN, *UNUSUAL])
def test_each_kind_of_file(name):
    data = (PLAIN | UNUSUAL)[name]
    found = plain_image(ImageFile(name, data))
    assert (found is not None and found.decode(data) is not None) == (name in PLAIN)
    assert outcome([data] * 3) == by_pillow([data] * 3)
    assert outcome([data], Preparation("adm", 16)) == by_pillow([data], Preparation("adm", 16))


def test_a_mixture_keeps_its_order():
    files = [data for name, data in (PLAIN | UNUSUAL).items() if name != "cut off"] * 4
    assert outcome(files) == by_pillow(files)


def test_real_files(cifar):
    files = [path.read_bytes() for path in sorted(cifar("test", 50).rglob("*.jpg"))]
    assert all(plain_image(ImageFile("x", data)) for data in files)
    assert outcome(files) == by_pillow(files)


@settings(max_examples=600)
@given(name=st.sampled_from(list(PLAIN)), data=st.data())
def test_damage_has_the_same_effect(name, data):
    damaged = bytearray(PLAIN[name])
    anywhere, header = (st.integers(0, min(end, len(damaged)) - 1) for end in (len(damaged), 200))
    start = data.draw(anywhere | header)
    damaged[start : start + data.draw(st.sampled_from([1, 1, 1, 4, 300]))] = data.draw(
        st.binary(min_size=1, max_size=1)
    )
    with mock.patch("fidfleet_workers.sources.limits.MAX_PIXELS", 100_000):
        assert outcome([bytes(damaged)]) == by_pillow([bytes(damaged)])
