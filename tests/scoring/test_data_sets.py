"""Data sets as they are downloaded: splits, patterns, WebDatasets and other formats."""

import pickle
from pathlib import Path

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from PIL import Image

import fidfleet
from fidfleet import BadInput
from fidfleet_storage.backends.store import open_store
from making import encoded, named_files, pictures, write_files, write_folder, write_tar
from oracles import tiny_features, tiny_fid
from scoring import FILES, REFERENCE, SAMPLES, assert_refused, assert_scores_as, write_zip

OTHERS = pictures(5, seed=7)


def dataset(images):
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    rows = {"image": [Image.fromarray(each) for each in images], "label": range(len(images))}
    return datasets.Dataset.from_dict(rows, features)


@pytest.fixture(params=["local", "s3"])
def place(request):
    """Gives the location of a local folder: itself, or a copy of it on S3."""

    def location(folder):
        if request.param == "local":
            return folder
        store = open_store(request.getfixturevalue("bucket"))
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            store.create(file.as_posix(), file.read_bytes())
        return f"{store.url}/{folder}"

    return location


def test_splits_are_refused_and_a_pattern_takes_one(place):
    dataset(SAMPLES[:11]).to_parquet("hf/data/train-00000-of-00002.parquet")
    dataset(SAMPLES[11:]).to_parquet("hf/data/train-00001-of-00002.parquet")
    dataset(OTHERS).to_parquet("hf/data/unusual-00000-of-00001.parquet")
    root = place("hf")
    assert_refused(root, rf"splits: train, unusual.*'{root}/data/train-\*'")
    for pattern in ("data/train-*.parquet", "data/train-*", "**/train-0000[01]-*"):
        assert_scores_as(f"{root}/{pattern}", SAMPLES)
    assert_scores_as(root, SAMPLES, exclude="unusual-*")
    assert_scores_as(f"{root}/**", [*SAMPLES, *OTHERS])
    assert_refused(f"{root}/train-*.parquet", "Nothing matches")


def test_splits_of_tars_are_refused_and_those_of_folders_are_pointed_out(tmp_path):
    for split, images in {"train": SAMPLES, "val": OTHERS}.items():
        write_tar(
            write_files(tmp_path / "tars", {"README": ""}) / f"{split}-000.tar", named_files(images)
        )
        write_folder(tmp_path / "folders" / split, images)
    assert_refused("tars", "splits: train, validation")
    assert_scores_as("tars/train*", SAMPLES)
    assert any(
        "train, val" in note for note in assert_scores_as("folders", [*SAMPLES, *OTHERS]).notes
    )
    assert_scores_as("folders/t*", SAMPLES)


def test_a_name_with_brackets_is_a_name_before_it_is_a_pattern(tmp_path):
    write_folder(tmp_path / "run1", OTHERS)
    assert_scores_as(write_folder(tmp_path / "run[1]", SAMPLES), SAMPLES)


def test_a_folder_of_save_to_disk(place):
    splits = datasets.DatasetDict(train=dataset(SAMPLES), test=dataset(OTHERS))
    splits.save_to_disk("saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("saved/train").map(lambda row: {"label": 0})  # leaves a cache file
    assert list(Path("saved/train").glob("cache-*.arrow"))
    root = place("saved")
    assert_refused(root, "splits: test, train")
    assert_scores_as(f"{root}/train", SAMPLES)


def write_webdataset(path, **columns):
    Path(path).parent.mkdir(exist_ok=True)
    with webdataset.TarWriter(path) as writer:
        for index in range(len(SAMPLES)):
            parts = {name.replace("_", "."): encoded(each[index]) for name, each in columns.items()}
            writer.write({"__key__": f"{index:05d}", "txt": "a caption", **parts})


def test_a_webdataset_gives_one_image_for_each_sample(place):
    masks = SAMPLES // 128 * 255
    write_webdataset("wds/0.tar", png=SAMPLES, mask_png=masks)
    root = place("wds")
    assert_refused(root, r"mask\.png, png.*--column")
    assert assert_scores_as(root, SAMPLES, column="png").samples.left_out == 42
    assert_scores_as(root, masks, column="mask.png")
    assert_scores_as(root, [*SAMPLES, *masks], column="*")
    assert_refused(root, "Did you mean 'png'", column="pgn")


def test_an_unpacked_webdataset_and_one_whose_samples_differ_in_kind(tmp_path):
    files = {f"{i:04d}.{'bmp' if i % 2 else 'png'}": data for i, data in enumerate(FILES.values())}
    folder = write_files(tmp_path / "set", files | {"0003.depth.png": encoded(OTHERS[0])})
    assert_refused(folder, r"depth\.png.*--column")
    assert_refused(folder, "0001 of .* has no png", column="png")
    assert_scores_as(folder, SAMPLES, column="png;bmp")


@pytest.mark.parametrize("name", ["sample.{:04d}.png", "cfg7.5_{:04d}.png", "a.x{:04d}.png"])
def test_dots_in_names_do_not_make_columns(tmp_path, name):
    files = {name.format(i): data for i, data in enumerate(FILES.values())}
    assert_scores_as(write_tar(tmp_path / "set.tar", files), SAMPLES)


def test_files_that_hold_no_images_are_left_out_and_counted(place):
    write_webdataset("wds/00000.tar", png=SAMPLES)
    for name in ("00000", "metadata"):
        pq.write_table(pa.table({"caption": ["c"] * 21}), f"wds/{name}.parquet")
    np.savez("wds/features.npz", pool_3=np.zeros((21, 8)))
    np.save("wds/labels.npy", np.arange(21))
    assert assert_scores_as(place("wds"), SAMPLES).samples.left_out == 21 + 4


@pytest.mark.parametrize("write", [write_files, write_zip, write_tar])
def test_exclude_leaves_out_and_counts_and_must_match(tmp_path, write):
    path = tmp_path / {write_files: "set", write_zip: "set.zip", write_tar: "set.tar"}[write]
    extra = {"plots/loss.png": encoded(OTHERS[0]), "a[1].png": encoded(OTHERS[1]), "b.heic": b"?"}
    write(path, FILES | extra)
    patterns = ["plots", f"{path}/a[1].png", "*.heic"]
    assert assert_scores_as(path, SAMPLES, exclude=patterns).samples.left_out == 3
    assert_refused(path, "matches the --exclude pattern 'grid", exclude=[*patterns, "grid*"])
    result = fidfleet.score(SAMPLES, reference=path, reference_exclude=patterns)
    assert (result.reference.count, result.fid) == (21, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("church_lmdb/data.mdb", "LMDB.*Write its images out"),
        ("tf/train.tfrecord-00000-of-00002", "TFRecord"),
        ("cifar-10-batches-py/data_batch_1", r"CIFAR batch.*numpy\.save"),
    ],
)
def test_formats_that_are_not_read_are_named_with_the_way_out(tmp_path, name, message):
    write_files(tmp_path, {name: pickle.dumps({b"data": SAMPLES}, 2)})
    write_tar(tmp_path / "packed.tar.gz", {name: b"x"}, "w:gz")
    for location in (name, name.partition("/")[0], "packed.tar.gz"):
        assert_refused(location, message)


def test_a_file_of_tensors_is_named():
    torch.save(torch.from_numpy(SAMPLES), "images.pt")
    assert_refused("images.pt", r"numpy\.save.*--checkpoint")


@pytest.mark.parametrize("chunks", [None, (5, 12, 10, 3)])
def test_an_hdf5_array_that_was_never_filled_is_refused(chunks):
    with h5py.File("set.h5", "w") as file:
        images = file.create_dataset("images", (40, 12, 10, 3), "u1", chunks=chunks)
        if chunks:
            images[:21] = SAMPLES
    assert_refused("set.h5", "never written")


def test_options_that_a_set_has_no_use_for_are_refused(tmp_path, command):
    folder = write_folder(tmp_path / "set", SAMPLES)
    np.save("set.npy", SAMPLES)
    assert_refused(folder, "takes no --layout", layout="NHWC")
    assert_refused(folder, "Unknown column", column="image")
    assert_refused("set.npy", "takes no --column", column="image")
    assert_refused(SAMPLES, "takes no --exclude", exclude="a")
    assert_refused(None, "--column is for a set", generator="scripted:load", n=4, column="a")
    assert command("reference", "add", "real", folder).returncode == 0
    with pytest.raises(BadInput, match="takes no --reference-exclude"):
        fidfleet.score(SAMPLES, reference="real", reference_exclude="a")


@pytest.mark.parametrize("names", [("ref_mu", "ref_sigma"), ("mean", "cov"), ("m", "s")])
def test_statistics_under_other_names(names):
    features = tiny_features(REFERENCE)
    np.savez("stats.npz", **dict(zip(names, (features.mean(0), np.cov(features.T)), strict=True)))
    result = fidfleet.score(SAMPLES, reference="stats.npz", protocol="tiny")
    assert result.fid == pytest.approx(tiny_fid(SAMPLES, REFERENCE), rel=1e-5)


def test_other_statistics_are_refused_with_the_names_found_and_wanted():
    mean, covariance = np.zeros(64), np.eye(64)
    np.savez("pool.npz", pool_3=np.zeros((6, 64)), center=mean)
    np.savez("both.npz", mu=mean, sigma=covariance, m=mean, s=covariance)
    np.save("dict.npy", {"mu": mean, "sigma": covariance})
    Path("stats.pkl").write_bytes(pickle.dumps({"mean": mean, "cov": covariance}))
    found = {"pool.npz": "pool_3, center", "both.npz": "several", "dict.npy": "pickled"}
    for name, cause in (found | {"stats.pkl": "pickle"}).items():
        with pytest.raises(BadInput, match=f"{cause}.*mu and sigma"):
            fidfleet.score(SAMPLES, reference=name, protocol="tiny")
