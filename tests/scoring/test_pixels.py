"""Bit depths, ranges, odd files, and what a file holds beside its pixels."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, PngImagePlugin

import fidfleet
from fidfleet import BadInput
from fidfleet_storage.backends.store import open_store
from making import encoded, named_files, pictures, write_files, write_folder
from scoring import FILES, GREY, SAMPLES, as_rgb, assert_refused, assert_scores_as

SHEET = np.concatenate(SAMPLES[:4], axis=1)


def colour_png(values):
    """Pillow cannot write 16 bits of colour, so this follows the PNG specification."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def tiff(compression=None, byteorder="<"):
    def write(values):
        tifffile.imwrite(file := io.BytesIO(), values, compression=compression, byteorder=byteorder)
        return file.getvalue()

    return write


DEEP = {
    "grey.png": (encoded, GREY),
    "colour.png": (colour_png, SAMPLES),
    "colour.ppm": (lambda values: b"P6\n10 12\n65535\n" + values.astype(">u2").tobytes(), SAMPLES),
    "grey.tif": (tiff(), GREY),
    "colour.tif": (tiff(), SAMPLES),
    "big-endian.tif": (tiff(byteorder=">"), SAMPLES),
    "packed.tif": (tiff("zlib"), SAMPLES),
}


def deep_files(kind, factor):
    write, images = DEEP[kind]
    files = {
        f"{i:02d}{kind}": write(each.astype(np.uint16) * factor) for i, each in enumerate(images)
    }
    return files, images if images.ndim == 4 else as_rgb(images)


def on_s3(bucket, files):
    for name, data in files.items():
        open_store(bucket).create(name, data)
    return bucket


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize(("factor", "advice"), [(1, 255), (4, 1023), (16, 4095)])
def test_a_small_range_in_16_bit_files_must_be_stated_and_is_applied(
    tmp_path, kind, factor, advice
):
    files, clean = deep_files(kind, factor)
    folder = write_files(tmp_path / "set", files)
    assert_refused(folder, f"nearly black.*--value-range 0,{advice} ")
    assert_scores_as(folder, clean, value_range=(0, 255 * factor))


@pytest.mark.parametrize("kind", DEEP)
def test_the_whole_range_needs_no_option_and_a_range_must_hold_the_values(tmp_path, kind):
    files, clean = deep_files(kind, 257)
    assert_scores_as(write_files(tmp_path / "set", files), clean)
    assert_refused(tmp_path / "set", "outside the stated 0 to 4095", value_range=(0, 4095))


def test_a_stated_range_is_for_the_deep_files_of_a_mixed_set(tmp_path):
    files = FILES | {"0020.png": encoded(GREY[20].astype(np.uint16) * 4)}
    assert_refused(write_files(tmp_path / "set", files), "0,1023")
    assert_scores_as(tmp_path / "set", [*SAMPLES[:20], as_rgb(GREY[20])], value_range=(0, 1020))


def test_the_range_of_16_bit_files_on_s3(bucket):
    files, clean = deep_files("grey.png", 16)
    assert_refused(on_s3(bucket, files), "--value-range 0,4095")
    assert_refused(on_s3(f"{bucket}-8", FILES), "8-bit pixels", value_range=(0, 4080))
    assert_scores_as(bucket, clean, value_range=(0, 4080))
    assert_scores_as(bucket, np.rint(clean * (16 / 257)).astype(np.uint8), value_range=(0, 65535))


def test_a_range_for_float_files_and_none_for_8_bit_ones(tmp_path):
    floats = {f"{i:02d}.tif": tiff()(each.astype(np.float32)) for i, each in enumerate(GREY)}
    assert_refused(write_files(tmp_path / "floats", floats), "--value-range")
    assert_scores_as(tmp_path / "floats", as_rgb(GREY), value_range=(0, 255))
    folder = write_folder(tmp_path / "set", SAMPLES)
    assert_refused(folder, "8-bit pixels.*Leave out --value-range", value_range=(-1, 1))
    plain = assert_scores_as(folder, SAMPLES)
    assert assert_scores_as(folder, SAMPLES, value_range=(0, 255)).job == plain.job


def test_a_stated_range_that_a_float_array_is_far_outside_is_refused():
    centred = SAMPLES / np.float32(127.5) - 1
    assert_refused(centred, "far outside the stated range of 0 to 1", value_range=(0, 1))
    assert_refused(SAMPLES.astype(np.float32), "99%.*far outside", value_range=(-1, 1))
    clamped = np.floor(centred * np.float32(1.3) * 127.5 + 128).clip(0, 255).astype(np.uint8)
    assert_scores_as(centred * np.float32(1.3), clamped, value_range=(-1, 1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_cut_off_file_is_refused_whatever_the_process_has_set(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    cut = encoded(pictures(1, 0, 32, 32)[0], kind)[:-150]
    assert_refused(
        write_files(tmp_path / "set", FILES | {f"x.{kind}": cut}), rf"x\.{kind}.*cut off"
    )
    assert (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS) == (True, 10)


def test_bytes_after_the_end_of_a_file_do_not_matter(tmp_path):
    jpegs = [encoded(each, "JPEG") for each in SAMPLES]
    files = {f"{i:02d}.jpg": data + b"\xff\xda a camera's notes" for i, data in enumerate(jpegs)}
    clean = [np.asarray(Image.open(io.BytesIO(data))) for data in jpegs]
    assert_scores_as(write_files(tmp_path / "set", files), clean)


def test_large_text_and_profiles_do_not_matter(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 1_500_000, zip=True)
    folder = write_folder(tmp_path / "set", SAMPLES)
    Image.fromarray(SAMPLES[0]).save(folder / "0000.png", pnginfo=text)
    Image.fromarray(SAMPLES[1]).save(folder / "0001.png", icc_profile=bytes(1_500_000))
    assert_scores_as(folder, SAMPLES)


def test_transparency_and_further_frames_are_dropped_and_counted(tmp_path):
    folder = write_files(tmp_path / "set", named_files(SAMPLES[:18]))
    for index, alpha in enumerate([0, 200, 255]):
        pixels = np.dstack([SAMPLES[index], np.full_like(GREY[0], alpha)])
        Image.fromarray(pixels).save(folder / f"{index:04d}.png")
    for index, name in enumerate(["a.tif", "b.png", "c.webp"], start=18):
        later = [Image.fromarray(SAMPLES[0])]
        Image.fromarray(SAMPLES[index]).save(
            folder / name, save_all=True, append_images=later, lossless=True
        )
    result = assert_scores_as(folder, SAMPLES)
    assert (result.samples.transparent, result.samples.several_frames) == (2, 3)
    assert "2 with transparent pixels" in str(result.samples)
    assert (result.reference.transparent, result.reference.several_frames) == (0, 0)


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_a_contact_sheet_is_refused_by_name(tmp_path, request, where):
    files = {f"samples/{name}": data for name, data in FILES.items()} | {"grid.png": encoded(SHEET)}
    if where == "s3":
        location = on_s3(request.getfixturevalue("bucket"), files)
    else:
        location = write_files(tmp_path / "out", files)
    assert_refused(location, rf"{location}/grid\.png \(40x12\)\..*--exclude")
    assert assert_scores_as(location, SAMPLES, exclude="grid*").samples.left_out == 1
    assert_scores_as(location, [SHEET, *SAMPLES], mixed_sizes=True)
    assert_refused(location, r"grid\.png")


def test_truly_mixed_sizes_and_a_small_odd_image_stay(tmp_path):
    for name, odd in {"mixed": [SHEET] * 4, "small": [SAMPLES[0, :6]]}.items():
        assert_scores_as(write_folder(tmp_path / name, [*SAMPLES, *odd]), [*SAMPLES, *odd])


@pytest.mark.parametrize("odd", [encoded(SHEET), FILES["0000.png"][:-99]], ids=["sheet", "cut"])
def test_a_bad_reference_is_refused_before_any_sampling(tmp_path, monkeypatch, odd):
    monkeypatch.setenv("SCRIPT", str(tmp_path))
    reference = write_files(tmp_path / "real", FILES | {"odd.png": odd})
    with pytest.raises(BadInput, match=r"odd\.png"):
        fidfleet.score(generator="scripted:load", n=10, reference=reference)
    assert not Path("batches").exists()
