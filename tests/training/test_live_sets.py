"""Whatever holds the same images gives the same score."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils import data
from torchvision.transforms import v2

import fidfleet
from fidfleet import BadInput
from making import encoded, named_files, pictures, write_folder, write_tar
from oracles import tiny_fid
from small_gan import REFERENCE, chw

IMAGES = pictures(21)
TENSOR, LABELS = chw(IMAGES), torch.arange(21) % 3
PILS = [Image.fromarray(each) for each in IMAGES]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(zip(TENSOR, LABELS, strict=True))


def folder(transform=None):
    write_folder(Path("set/class"), IMAGES)
    return torchvision.datasets.ImageFolder("set", transform)


def hub(**columns):
    return datasets.Dataset.from_dict({"image": PILS, "label": LABELS.tolist(), **columns})


def reusing_one_buffer():
    buffer = torch.empty(7, 3, 12, 10)
    return (buffer.copy_(part / 255) for part in TENSOR.split(7))


def tars():
    files = list(named_files(IMAGES).items())
    return [write_tar(Path(f"{i}.tar"), dict(files[11 * i : 11 * i + 11])) for i in range(2)]


TO_FLOATS = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
SETS = {
    "TensorDataset": lambda: data.TensorDataset(TENSOR),
    "with labels": lambda: data.TensorDataset(TENSOR, LABELS),
    "Subset": lambda: data.Subset(data.TensorDataset(chw([*IMAGES, *REFERENCE])), range(21)),
    "ImageFolder": folder,
    "ImageFolder of 0..1": lambda: folder(TO_FLOATS),
    "ImageFolder of -1..1": lambda: folder(v2.Compose([TO_FLOATS, v2.Normalize([0.5], [0.5])])),
    "DataLoader": lambda: data.DataLoader(TENSOR, 4),
    "shuffled, dropping the last": lambda: data.DataLoader(
        data.TensorDataset(TENSOR, LABELS), 4, shuffle=True, drop_last=True
    ),
    "with workers": lambda: data.DataLoader(folder(TO_FLOATS), 4, num_workers=1),
    "with workers that prepare its dataset": lambda: data.DataLoader(
        folder(), 4, num_workers=1, worker_init_fn=lambda _: data.get_worker_info().dataset.classes
    ),
    "with its own collation": lambda: data.DataLoader(
        folder(), 4, collate_fn=lambda items: {"x": torch.stack([TO_FLOATS(i) for i, _ in items])}
    ),
    "with one rank's sampler": lambda: data.DataLoader(
        TENSOR, 4, sampler=data.DistributedSampler(TENSOR, 2, 1)
    ),
    "with a subset's sampler": lambda: data.DataLoader(
        chw([*REFERENCE, *IMAGES]), 4, sampler=data.SubsetRandomSampler(range(30, 51))
    ),
    "with any sampler": lambda: data.DataLoader(chw([*IMAGES, *REFERENCE]), 4, sampler=range(21)),
    "IterableDataset": Stream,
    "its loader": lambda: data.DataLoader(Stream(), 6),
    "iterator": lambda: iter(TENSOR.split(5)),
    "iterator of arrays": lambda: iter(np.array_split(IMAGES, 4)),
    "iterator of pairs": lambda: zip(TENSOR.split(5), LABELS.split(5), strict=True),
    "iterator of lists": lambda: iter([PILS[:2], PILS[2:]]),
    "iterator that reuses its buffer": reusing_one_buffer,
    "iterator of int64": lambda: iter(TENSOR.long().split(5)),
    "list of batches": lambda: list(TENSOR.split(7)),
    "list of tensors": lambda: list(TENSOR),
    "list of arrays": lambda: list(IMAGES),
    "list of PIL images": lambda: PILS,
    "list of records": lambda: [dict(x=x, name="a.png", text=torch.zeros(7, 9)) for x in TENSOR],
    "list of bytes": lambda: [encoded(each) for each in IMAGES],
    "list of paths": lambda: sorted(write_folder(Path("set"), IMAGES).iterdir()),
    "list of archives": tars,
    "Hugging Face": lambda: hub(text=["a caption"] * 21),
    "its torch format": lambda: hub().with_format("torch"),
    "its undecoded form": lambda: hub().cast_column("image", datasets.Image(decode=False)),
    "its stream": lambda: hub().to_iterable_dataset(),
    "its column": lambda: hub()["image"],
    "its loader of dicts": lambda: data.DataLoader(hub().with_format("torch"), 4),
}


@pytest.mark.parametrize("kind", SETS)
def test_each_kind_works_as_either_set(kind):
    expected, state = tiny_fid(IMAGES, REFERENCE), torch.get_rng_state()
    as_samples = fidfleet.score(SETS[kind](), reference=REFERENCE, shard_size=8)
    as_reference = fidfleet.score(REFERENCE, reference=SETS[kind](), shard_size=8)
    assert (as_samples.samples.count, as_reference.reference.count) == (21, 21)
    assert (as_samples.fid, as_reference.fid) == pytest.approx((expected, expected), rel=1e-5)
    assert torch.equal(torch.get_rng_state(), state)


def test_grey_images_and_images_of_many_sizes():
    grey = IMAGES[..., 0]
    expected = tiny_fid(np.repeat(grey[..., None], 3, -1), REFERENCE)
    stream = type("Grey", (data.IterableDataset,), {"__iter__": lambda self: iter(grey)})()
    for source, layout in (
        (data.TensorDataset(torch.tensor(grey), LABELS), None),
        (data.DataLoader(stream, 9), None),  # its last batch has the shape of one colour image
        (iter(np.array_split(grey, 7)), "NHW"),
        ([Image.fromarray(each) for each in grey], None),
    ):
        result = fidfleet.score(source, reference=REFERENCE, layout=layout)
        assert result.fid == pytest.approx(expected, rel=1e-5)
    mixed = [pictures(1, seed, 10 + seed, 9)[0] for seed in range(12)]
    result = fidfleet.score(mixed, reference=REFERENCE)
    assert result.fid == pytest.approx(tiny_fid(mixed, REFERENCE), rel=1e-5)


def test_a_subsample_and_a_preparation_are_those_of_an_array():
    options = dict(reference=REFERENCE, n=10, seed=3, prepare="adm:6")
    live = fidfleet.score(data.TensorDataset(TENSOR), **options)
    assert live.fid == pytest.approx(fidfleet.score(IMAGES, **options).fid, rel=1e-6)
    assert (live.samples.drawn_from, live.samples.resolution) == (21, "6x6")


def test_an_endless_iterator_is_read_up_to_n():
    def endless():
        while True:
            yield from TENSOR.split(4)

    result = fidfleet.score(endless(), reference=REFERENCE, n=10)
    assert result.fid == pytest.approx(tiny_fid(IMAGES[:10], REFERENCE), rel=1e-5)
    assert "Only the first 10 images" in result.notes[-1]


def test_a_dataset_is_extracted_once_even_with_random_flips_and_never_taken_for_another():
    def run():
        flipping = data.DataLoader(folder(v2.RandomHorizontalFlip()), 4, shuffle=True)
        return fidfleet.score(iter([REFERENCE]), reference=flipping, shard_size=10)

    first, again = run(), run()
    assert (again.shards.computed, again.shards.reused) == (3, 3)
    assert fidfleet.compare(first, again).difference == 0
    fidfleet.score(REFERENCE, reference=PILS, shard_size=10)
    changed = IMAGES.copy()
    changed[20, -1, -1, -1] ^= 128
    result = fidfleet.score(REFERENCE, reference=data.TensorDataset(chw(changed)), shard_size=10)
    assert result.fid == pytest.approx(tiny_fid(changed, REFERENCE), rel=1e-6)
    assert result.shards.computed == 3


def test_a_column_is_chosen_by_name_or_position():
    other = [Image.fromarray(each) for each in pictures(21, seed=5)]
    masks, paths = TENSOR[:, :1], sorted(write_folder(Path("set"), IMAGES).iterdir())
    for source, column in (
        (hub(mask=other), "image"),
        (list(zip(other, PILS, strict=True)), "1"),
        ([dict(file=path, mask=mask) for path, mask in zip(paths, masks, strict=True)], "file"),
        ([dict(jpg=encoded(a), edges=b) for a, b in zip(IMAGES, other, strict=True)], "jpg"),
        (data.DataLoader(data.TensorDataset(TENSOR, masks), batch_size=None), "0"),
    ):
        with pytest.raises(BadInput, match="several sets of images"):
            fidfleet.score(source, reference=REFERENCE)
        result = fidfleet.score(source, reference=REFERENCE, column=column)
        assert result.fid == pytest.approx(tiny_fid(IMAGES, REFERENCE), rel=1e-5)


def failing():
    yield TENSOR
    raise OSError("the disk is gone")


BRIGHT_THEN_DARK = [torch.rand(100, 3, 8, 8), -torch.rand(4, 3, 8, 8)]
BAD = {
    "leaves its range unclear": lambda: iter([(TENSOR / 255 - 0.45) / 0.225]),
    "values from -.* which leaves": lambda: iter(BRIGHT_THEN_DARK),
    "from -0.2 to 1.2, which leaves": lambda: iter([TENSOR / 255 * 1.4 - 0.2]),
    "in the hidden folder": lambda: [write_folder(Path(f), IMAGES) for f in ("a", ".b")],
    "Image 21 .* NaN": lambda: iter([TENSOR / 255, TENSOR * torch.nan]),
    "OSError: the disk is gone": failing,
    "gave a int, where images": lambda: range(5),
    "gave the fields text, where": lambda: datasets.Dataset.from_dict({"text": ["a", "b"]}),
    r"dataset\['train'\]": lambda: datasets.DatasetDict(train=hub()),
    "gave one image": lambda: PILS[:1],
    "gave no images": list,
    "A Linear is not a set": lambda: torch.nn.Linear(2, 2),
    "array of shape": lambda: iter([torch.zeros(4, 784)]),
    "is in the list of paths twice": lambda: [write_folder(Path("set"), IMAGES), "set/0003.png"],
    "gone.png does not exist": lambda: [write_folder(Path("set"), IMAGES), "gone.png"],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_set_gets_one_clear_error(message):
    with pytest.raises(BadInput, match=message):
        fidfleet.score(BAD[message](), reference=REFERENCE)


def test_a_stated_range_is_applied_and_checked():
    wide = TENSOR / 255 * 4 - 2
    result = fidfleet.score(iter([wide]), reference=REFERENCE, value_range=(-2, 2))
    assert result.fid == pytest.approx(tiny_fid(IMAGES, REFERENCE), rel=1e-5)
    with pytest.raises(BadInput, match="far outside the stated range"):
        fidfleet.score(iter([wide]), reference=REFERENCE, value_range=(0, 1))
    halved = fidfleet.score(iter([TENSOR / 255]), reference=REFERENCE, value_range=(-1, 1))
    assert "has no negative value" in str(halved)


def test_jobs_compare_if_their_references_hold_the_same_images_in_any_container():
    def job(seed, reference):
        return fidfleet.score(pictures(20, seed), reference=reference)

    files, live = job(2, folder().root), job(3, data.DataLoader(folder(TO_FLOATS), 4))
    assert fidfleet.compare(files, live).difference == files.fid - live.fid
    one_exchanged = data.TensorDataset(chw([*IMAGES[1:], REFERENCE[0]]))
    with pytest.raises(BadInput, match="the reference differs"):
        fidfleet.compare(files, job(3, one_exchanged))
