"""Sets as people really have them. Each gives the clean set's score, or a clear refusal."""

import io
import os
import struct
import tarfile
import zipfile
import zlib
from itertools import starmap
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fidfleet
from fidfleet import BadInput
from fidfleet_storage.backends.store import open_store
from fidfleet_workers.sources.container import ImageFile, ReadOptions
from fidfleet_workers.sources.decode import decode
from fidfleet_workers.sources.index import index_images
from making import encoded, named_files, pictures, write_files, write_folder, write_tar
from scoring import (
    FILES,
    GREY,
    REFERENCE,
    SAMPLES,
    as_rgb,
    assert_refused,
    assert_scores_as,
    write_zip,
)

LABELS = np.arange(21)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("train/images", data=SAMPLES, chunks=(5, 12, 10, 3), compression="gzip")
        file["train/labels"] = LABELS


def write_parquet(path, start=0, stop=21):
    cells = [{"bytes": data, "path": name} for name, data in list(FILES.items())[start:stop]]
    pq.write_table(pa.table({"img": cells, "label": LABELS[start:stop]}), path, row_group_size=5)


def write_webdataset(folder):
    folder.mkdir()
    for shard in range(3):
        part = dict(list(FILES.items())[7 * shard : 7 * shard + 7])
        captions = {name.replace(".png", ".json"): b"{}" for name in part}
        write_tar(folder / f"shard-{shard:05d}.tar", part | captions)


def write_dataset(folder):
    write_files(folder, {"README.md": "A card", "data/.keep": ""})
    write_parquet(folder / "data/train-0.parquet", 0, 13)
    write_parquet(folder / "data/train-1.parquet", 13, 21)


WRITERS = {
    "folder": lambda path: write_files(path, FILES),
    "set.zip": lambda path: write_zip(path, dict(reversed(FILES.items()))),
    "set.tar": lambda path: write_tar(path, {f"./{name}": data for name, data in FILES.items()}),
    "set.tar.gz": lambda path: write_tar(path, FILES, "w:gz"),
    "webdataset": write_webdataset,
    "adm.npz": lambda path: np.savez(path, SAMPLES, LABELS),
    "packed.npz": lambda path: np.savez_compressed(path, labels=LABELS, images=SAMPLES),
    "columns.npz": lambda path: np.savez(path, np.asfortranarray(SAMPLES)),
    "set.npy": lambda path: np.save(path, SAMPLES),
    "floats.npy": lambda path: np.save(path, (SAMPLES / 127.5 - 1).transpose(0, 3, 1, 2).copy()),
    "set.h5": write_hdf5,
    "set.parquet": write_parquet,
    "dataset": write_dataset,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_the_same_score_from_disk_and_from_s3(tmp_path, bucket, name):
    (tmp_path / "in").mkdir()
    WRITERS[name](tmp_path / "in" / name)
    assert_scores_as(tmp_path / "in" / name, SAMPLES)
    for path in filter(os.path.isfile, (tmp_path / "in").rglob("*")):
        open_store(bucket).create(path.relative_to(tmp_path / "in").as_posix(), path.read_bytes())
    assert_scores_as(f"{bucket}/{name}", SAMPLES, store="second")


def test_the_directory_of_a_zip_on_s3_is_not_read_again_for_each_shard(bucket):
    write_zip(buffer := io.BytesIO(), FILES)
    open_store(bucket).create("set.zip", buffer.getvalue())
    with mock.patch("zipfile.ZipFile", wraps=zipfile.ZipFile) as opened:
        assert_scores_as(f"{bucket}/set.zip", SAMPLES)
    assert opened.call_count == 2  # to plan, and for all three shards


def test_a_replaced_s3_object_gives_the_new_score(bucket):
    store = open_store(bucket)
    for images in (SAMPLES, pictures(21, seed=7)):
        buffer = io.BytesIO()
        np.save(buffer, images)
        store.delete("set.npy")
        store.create("set.npy", buffer.getvalue())
        assert_scores_as(f"{bucket}/set.npy", images)


def test_formats_nesting_links_and_awkward_names(tmp_path):
    kinds = {"PNG": "PNG", "bmp": "BMP", "tif": "TIFF", "JPEG": "PNG", "ppm": "PPM"}
    names = [f"clâss {i % 2}/deep/a b {i}.{list(kinds)[i % 5]}" for i in range(18)]
    files = {n: encoded(SAMPLES[i], kinds[n.rpartition(".")[2]]) for i, n in enumerate(names)}
    folder = write_files(tmp_path / "set", files)
    Image.fromarray(SAMPLES[18]).save(folder / os.fsdecode(b"latin-\xe9.webp"), lossless=True)
    (folder / "linked.png").symlink_to(write_folder(tmp_path / "file", SAMPLES[19:20]) / "0000.png")
    (folder / "linked").symlink_to(write_folder(tmp_path / "outside", SAMPLES[20:]))
    (folder / "a loop").symlink_to(folder)
    (folder / "an alias").symlink_to(folder / "clâss 0")
    assert_scores_as(folder, SAMPLES)


def test_accents_sort_alike_however_a_system_spells_them(tmp_path):
    def order(accented):
        files = {"f.png": FILES["0000.png"], f"{accented}.png": FILES["0001.png"]}
        folder = write_files(tmp_path / accented.encode().hex(), files)
        return fidfleet.score(folder, reference=REFERENCE).samples.id

    assert order("\u00e9") == order("e\u0301")


@pytest.mark.parametrize("write", [write_files, write_zip, write_tar])
def test_litter_is_left_out_and_counted(tmp_path, write):
    litter = [".DS_Store", "._0000.png", "__MACOSX/0000.png", ".ipynb_checkpoints/0000.png"]
    litter += ["Thumbs.db", "0000.txt", "0000.json", "labels.npy"]
    path = tmp_path / {write_files: "set", write_zip: "set.zip", write_tar: "set.tar"}[write]
    write(path, FILES | dict.fromkeys(litter, b"litter"))
    assert assert_scores_as(path, SAMPLES).samples.left_out == 8


def test_a_datasets_preview_pictures_are_not_scored_in_its_place(tmp_path):
    write_dataset(write_folder(tmp_path / "set", pictures(2)))
    assert_refused(tmp_path / "set", r"2 image files, and more images inside data/train-\d.parquet")
    assert_scores_as(tmp_path / "set" / "data", SAMPLES)


def test_an_undecodable_kind_of_image_is_refused(tmp_path):
    assert_refused(write_files(tmp_path / "set", FILES | {"photo.HEIC": b"x"}), r"photo\.HEIC.*PNG")


def test_mixed_sizes_are_each_resized_once(tmp_path):
    mixed = [pictures(1, i, *size)[0] for i, size in enumerate([(5, 9), (400, 320), (8, 8)] * 4)]
    result = assert_scores_as(write_folder(tmp_path / "set", mixed), mixed)
    assert result.samples.resolutions == {"9x5": 4, "320x400": 4, "8x8": 4}


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "1", "RGBA", "LA"])
def test_other_modes_become_rgb_as_pillow_converts_them(tmp_path, mode):
    images = [Image.fromarray(pixels).convert(mode) for pixels in SAMPLES]
    (tmp_path / "set").mkdir()
    for index, image in enumerate(images):
        if "A" in mode:
            image.putalpha(index)
        image.save(tmp_path / "set" / f"{index}.tif")
    assert_scores_as(tmp_path / "set", [np.asarray(image.convert("RGB")) for image in images])


def test_16_bit_grey_is_scaled_and_not_clipped(tmp_path):
    assert_scores_as(write_folder(tmp_path / "set", GREY.astype(np.uint16) * 257), as_rgb(GREY))


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_exif_rotation_is_counted_and_not_applied(tmp_path, suffix):
    folder, exif = write_folder(tmp_path / "set", SAMPLES[:20]), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(SAMPLES[20]).save(folder / f"turned.{suffix}", exif=exif, lossless=True)
    assert assert_scores_as(folder, SAMPLES).samples.exif_rotated == 1


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_cut_off_image_is_named_and_mending_it_keeps_the_other_shards(tmp_path, length):
    folder = write_files(tmp_path / "set", FILES | {"0020.png": FILES["0020.png"][:length]})
    assert_refused(folder, r"set/0020\.png", shard_size=8)
    write_files(folder, FILES)
    assert assert_scores_as(folder, SAMPLES).shards.reused == 2


def test_a_broken_link_is_refused(tmp_path):
    (write_files(tmp_path / "set", FILES) / "gone.png").symlink_to("nowhere")
    assert_refused(tmp_path / "set", r"gone\.png")


def test_a_file_replaced_with_the_same_name_size_and_time_gives_the_new_score(tmp_path):
    for images in (SAMPLES, pictures(21, seed=9)):
        folder = write_files(
            tmp_path / "set", {f"{i}.bmp": encoded(p, "BMP") for i, p in enumerate(images)}
        )
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        assert_scores_as(folder, images)


@pytest.mark.parametrize(
    ("array", "clean"),
    [
        (SAMPLES.transpose(0, 3, 1, 2), SAMPLES),
        (GREY, as_rgb(GREY)),
        (GREY[:, None], as_rgb(GREY)),
        (np.concatenate([SAMPLES, GREY[..., None]], axis=3), SAMPLES),
        (SAMPLES.astype(">i4"), SAMPLES),
        (np.asfortranarray(SAMPLES.astype(np.int64)), SAMPLES),
        (SAMPLES.astype(np.float32), SAMPLES),
        (SAMPLES / 255, SAMPLES),
        ((SAMPLES / 127.5 - 1).astype(np.float16), SAMPLES),
    ],
)
def test_arrays_in_any_layout_type_and_order(tmp_path, array, clean):
    assert_scores_as(array, clean)
    np.save(tmp_path / "set.npy", array)
    assert_scores_as(tmp_path / "set.npy", clean)


def test_tensors_that_need_gradients():
    assert_scores_as(torch.tensor(SAMPLES / 255, requires_grad=True).permute(0, 3, 1, 2), SAMPLES)


def test_a_float_range_is_judged_on_the_whole_array(monkeypatch):
    monkeypatch.setattr("fidfleet_workers.sources.arrays._BLOCK_BYTES", 1)
    bright_first = np.concatenate([SAMPLES[:16] // 2 + 128, SAMPLES[16:]])
    assert_scores_as(bright_first / 127.5 - 1, bright_first)


def test_an_unclear_range_or_layout_is_refused_until_it_is_stated():
    dim = SAMPLES // 8 + 112
    assert_refused(dim / 127.5 - 1, "--value-range")
    assert_scores_as(dim / 127.5 - 1, dim, value_range=(-1, 1))
    assert_refused(SAMPLES.astype(np.uint16) * 257, "--value-range")
    either = pictures(21, height=3, width=5)
    assert_refused(either, "--layout")
    assert_scores_as(either, either, layout="NHWC")
    assert_refused(SAMPLES[0], "shape")


def test_nan_pixels_are_refused_by_row():
    floats = SAMPLES / 255
    floats[13, 0, 0, 0] = np.nan
    assert_refused(floats, r"\[13\]")
    assert_refused(floats, r"\[13\]", value_range=(0, 1))


def test_of_two_image_arrays_one_must_be_chosen(tmp_path):
    np.savez(tmp_path / "set.npz", train=REFERENCE, test=SAMPLES)
    assert_refused(tmp_path / "set.npz", "train, test.*--column")
    assert_scores_as(tmp_path / "set.npz", SAMPLES, column="test")


class Bomb:
    def __reduce__(self):
        return open, ("exploded", "w")


def test_an_npz_of_objects_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "set.npz", np.array([Bomb(), Bomb()]))
    assert_refused(tmp_path / "set.npz", "pickled")
    assert not (tmp_path / "exploded").exists()


@pytest.mark.parametrize("how", ["link", "virtual", "external"])
def test_hdf5_never_follows_into_another_file(tmp_path, how):
    write_hdf5(tmp_path / "secret.h5")
    SAMPLES.tofile(tmp_path / "secret.bin")
    with h5py.File(tmp_path / "set.h5", "w") as file:
        if how == "link":
            file["images"] = h5py.ExternalLink(str(tmp_path / "secret.h5"), "train/images")
        elif how == "virtual":
            layout = h5py.VirtualLayout(SAMPLES.shape, np.uint8)
            layout[:] = h5py.VirtualSource("secret.h5", "train/images", SAMPLES.shape)
            file.create_virtual_dataset("images", layout)
        else:
            external = [(str(tmp_path / "secret.bin"), 0, SAMPLES.size)]
            file.create_dataset("images", SAMPLES.shape, np.uint8, external=external)
    assert_refused(tmp_path / "set.h5", "no images|never followed")


@pytest.mark.parametrize(("write", "name"), [(write_zip, "set.zip"), (write_tar, "set.tar")])
def test_entries_that_point_outside_an_archive_write_nothing(tmp_path, write, name):
    write(tmp_path / name, {f"../escaped/{inner}": data for inner, data in FILES.items()})
    assert_scores_as(tmp_path / name, SAMPLES)
    assert not list(tmp_path.parent.rglob("escaped"))


def test_tar_links_are_read_inside_the_archive_and_refused_outside(tmp_path):
    def with_link(target):
        write_tar(tmp_path / "set.tar", FILES)
        with tarfile.open(tmp_path / "set.tar", "a") as archive:
            link = tarfile.TarInfo("link.png")
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        return tmp_path / "set.tar"

    assert_scores_as(with_link("0003.png"), [*SAMPLES, SAMPLES[3]])
    assert_refused(with_link(str(write_files(tmp_path / "o", FILES) / "0003.png")), "outside")


def test_a_tar_cut_between_two_files_is_refused(tmp_path):
    whole = write_tar(tmp_path / "set.tar", FILES).read_bytes()
    (tmp_path / "set.tar").write_bytes(whole[: whole.index(b"0010.png")])
    assert_refused(tmp_path / "set.tar", "cut off")


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, side):
    png = FILES["0000.png"]
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    assert_refused(write_files(tmp_path / "set", FILES | {"huge.png": huge}), r"huge\.png.*limit")


def test_the_course_preset_is_torchvisions_resize_and_crop(tmp_path):
    from torchvision import transforms

    images = [pictures(1, i, *size)[0] for i, size in enumerate([(218, 178), (333, 500)] * 2)]
    peer = transforms.Compose([transforms.Resize(299), transforms.CenterCrop(299)])
    expected = [np.asarray(peer(Image.fromarray(image))) for image in images]
    result = assert_scores_as(write_folder(tmp_path / "set", images), expected, prepare="course")
    assert result.samples.resolutions == {"299x299": 4}


def test_the_adm_preset_halves_resizes_and_crops():
    images = pictures(4, 0, 70, 101)
    halved = [
        Image.fromarray(i).resize((50, 35), Image.BOX).resize((25, 17), Image.BOX) for i in images
    ]
    expected = [np.asarray(image.resize((24, 16), Image.BICUBIC))[:, 4:20] for image in halved]
    assert_scores_as(images, expected, prepare="adm:16")
    assert_scores_as(images, images)  # preparation is part of a set's identity
    both = fidfleet.score(images, reference=images, prepare="adm:16", reference_prepare="adm:16")
    assert both.fid == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "name", [*(n for n in WRITERS if "." in n), "PNG", "JPEG", "WEBP", "TIFF", "BMP"]
)
@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_file_gives_images_or_a_clear_error(tmp_path, name, data):
    if name in WRITERS:
        location = path = tmp_path / name
        WRITERS[name](path)
    else:
        location = write_files(tmp_path / "set", {f"a.{name}": encoded(SAMPLES[0], name)})
        path = location / f"a.{name}"
    damaged = bytearray(path.read_bytes())
    anywhere = st.integers(0, len(damaged) - 1)
    headers = st.integers(0, 99) | st.integers(len(damaged) - 100, len(damaged) - 1)
    for at, byte in data.draw(
        st.lists(st.tuples(anywhere | headers, st.integers(0, 255)), max_size=6)
    ):
        damaged[at] = byte
    path.write_bytes(damaged[: data.draw(st.none() | anywhere)])
    try:
        found = index_images(str(location), ReadOptions(), tmp_path)
        runs = list(decode(starmap(ImageFile.of, found.read(found.entries)), None, threads=1))
        found.close()
    except BadInput as error:
        assert str(error).endswith(".")
    else:
        assert sum(len(run.pixels) for run in runs) == len(found.entries)
        assert all(run.pixels.dtype == np.uint8 and run.pixels.shape[3] == 3 for run in runs)


def test_one_array_for_each_image_is_not_taken_for_grey_images(tmp_path):
    (tmp_path / "set").mkdir()
    for index, image in enumerate(SAMPLES):
        np.save(tmp_path / "set" / f"{index}.npy", image.transpose(2, 0, 1))
    assert_refused(tmp_path / "set", "could be one image")


def test_a_range_meant_for_floats_does_not_saturate_whole_numbers():
    assert_refused(SAMPLES, "outside the stated -1 to 1", value_range=(-1, 1))
    assert_scores_as(SAMPLES // 17, SAMPLES // 17 * 17, value_range=(0, 15))


@pytest.mark.parametrize(("write", "name"), [(write_zip, "set.zip"), (write_tar, "set.tar")])
def test_previews_are_not_scored_in_place_of_an_inner_archive(tmp_path, write, name):
    write_zip(inner := io.BytesIO(), FILES)
    write(tmp_path / name, named_files(SAMPLES[:2]) | {"all.zip": inner.getvalue()})
    assert_refused(tmp_path / name, r"mostly all\.zip")
