"""Reads a dataset, a loader or an iterator, and divides it among the ranks of a training job."""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators import streams
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.generators.loading import reported_as_bad_input
from fidfleet_workers.live.items import Holds, Images, ItemReader
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.container import ReadOptions, refuse_option

_ITEMS_AT_ONCE = 16
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Share:
    """One rank's part of a set.

    Attributes:
        rank: Which part it is, from 0.
        ranks: The number of parts.
    """

    rank: int = 0
    ranks: int = 1

    def of(self, total: int) -> slice:
        """Return this rank's run of `total` things. The runs differ in length by at most one."""
        return slice(*(-(-total * each // self.ranks) for each in (self.rank, self.rank + 1)))


def open_live_set(source: Any, options: ReadOptions) -> "IndexedSet | StreamedSet":
    """Wrap what a user gave as a set, without reading any of it."""
    label = type(source).__name__
    refuse_option(label, "exclude", options.exclude, "has no file names")
    reader = ItemReader(label, options)
    if isinstance(source, Mapping):
        example = f", as in dataset[{next(iter(source))!r}]" if source else ""
        raise BadInput(f"A {label} is not a set of images. Choose one of its parts{example}.")
    if isinstance(source, data.DataLoader):
        if (indices := _indices_of(source)) is not None:
            return IndexedSet(reader, source.dataset, indices, source)
        if source.collate_fn is data.default_convert:  # which makes a list of each tuple of fields
            items = (
                tuple(each) if isinstance(each, list) else each for each in _guarded(source, label)
            )
            return StreamedSet(reader, items, "either")
        is_batched = source.collate_fn is data.default_collate
        return StreamedSet(reader, source, "a batch" if is_batched else "either")
    is_batches = isinstance(source, list | tuple) and not reader.are_samples([*source[:1]])
    if _is_indexed(source) and not is_batches:
        return IndexedSet(reader, source, range(len(source)))
    if isinstance(source, Iterable) and not isinstance(source, set | frozenset | bytes):
        return StreamedSet(reader, source, "either")
    raise BadInput(
        f"A {label} is not a set of images. Give a path, an array or a tensor, a Dataset, a "
        "DataLoader, or an iterator of batches. A model goes in generator=."
    )


@dataclass
class IndexedSet:
    """A set whose items are one image each, and can be read in any order.

    Attributes:
        reader: Converts the items.
        dataset: Gives an item for an index.
        indices: The items that belong to the set.
        loader: The user's loader, if any, whose workers and collation are used.
        drawn_from: The size of the whole set, once a subsample has been taken.
    """

    reader: ItemReader
    dataset: Any
    indices: Sequence[int]
    loader: "data.DataLoader[Any] | None" = None
    drawn_from: int | None = None
    checksum = 0  # see `StreamedSet`. No rank reads the others' items, so there is none.

    def signature(self) -> object:
        """Return a value that is equal on two ranks if they hold the same set."""
        total, loader = len(self.indices), self.loader
        if isinstance(getattr(loader, "sampler", None), data.DistributedSampler):
            return total  # whatever its random transforms make of the items
        step = 1 if hasattr(self.dataset, "shape") else max(1, total // _ITEMS_AT_ONCE)
        some = [*self.indices[::step], *self.indices[-1:]]
        # If the loader has workers, a file that the dataset opens here would be shared by them.
        return total, _checksum(self._read(some, min(1, getattr(loader, "num_workers", 0))), 0)

    def select(self, share: Share, count: int | None, seed: int) -> int:
        """Keep a rank's `share` of the set, or of `count` random items. Return how many that is."""
        indices, label = self.indices, self.reader.label
        limits.check_count(label, total := len(indices))
        if count is not None and count > total:
            raise BadInput(f"{label} has {total:,} images, fewer than the {count:,} asked for.")
        if count is not None and count < total:
            indices = [indices[i] for i in streams.subsample(seed, total, count)]
            self.drawn_from = total
        self.indices = indices[share.of(len(indices))]
        return len(self.indices)

    def __iter__(self) -> Iterator[Images]:
        return self._read(self.indices, 0 if self.loader is None else self.loader.num_workers)

    def _read(self, indices: Sequence[int], workers: int) -> Iterator[Images]:
        own = data.DataLoader(self.dataset) if self.loader is None else self.loader
        collate = None if own.collate_fn is data.default_collate else own.collate_fn
        size = own.batch_size if collate and own.batch_size else _ITEMS_AT_ONCE
        batches: Any = data.DataLoader(
            _Batches(self.dataset, indices, size, self.reader, collate),
            batch_size=None,
            collate_fn=list,
            num_workers=workers,
            worker_init_fn=partial(_start_worker, own.worker_init_fn),
            multiprocessing_context=own.multiprocessing_context if workers else None,
            generator=torch.Generator(),  # or it would draw a seed from the caller's state
        )
        with _CPU:  # starting draws from that generator, on torch's default device
            started = iter(batches)
        return chain.from_iterable(_guarded(started, self.reader.label))


def _start_worker(initialise: Callable[[int], None] | None, worker: int) -> None:
    """Show the user's own dataset in `get_worker_info()`, and call their `worker_init_fn`."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if initialise:
        initialise(worker)


@dataclass
class _Batches(data.Dataset[list[Images]]):
    """Loads and converts `size` items at a time, in this process or in a loader's worker."""

    dataset: Any
    indices: Sequence[int]
    size: int
    reader: ItemReader
    collate: Callable[[list[Any]], object] | None

    def __len__(self) -> int:
        return -(-len(self.indices) // self.size)

    def __getitem__(self, index: int) -> list[Images]:
        # Seeding by item makes a random crop or flip the same in every call, and on any rank.
        random, items = GlobalRandom(_CPU), []
        with random.preserved():
            for each in self.indices[index * self.size : (index + 1) * self.size]:
                random.seed(each)
                items.append(self.dataset[each])
            if self.collate:
                return self.reader.read([self.collate(items)], "either")
        return self.reader.read(items, "one image")


@dataclass
class StreamedSet:
    """A set that can be read only from start to end.

    Attributes:
        reader: Converts the items.
        items: The iterable.
        holds: What each item is known to hold.
        checksum: If ranks share the set, covers all that was read, to show that they read the same.
    """

    reader: ItemReader
    items: Iterable[object]
    holds: Holds
    checksum: int = 0
    drawn_from = None
    _share: Share = field(default_factory=Share)
    _count: int | None = None

    def __post_init__(self) -> None:
        items = _guarded(self.items, self.reader.label)
        self._images = chain.from_iterable(self.reader.read([i], self.holds) for i in items)

    def signature(self) -> object:
        """Return a value that is equal on two ranks if their sets begin alike."""
        first = list(islice(self._images, 1))
        self._images = chain(
            [each._replace(values=each.values.clone()) for each in first], self._images
        )
        return _checksum(first, 0)

    def select(self, share: Share, count: int | None, seed: int) -> None:
        """Keep a rank's `share` of the set, or of its first `count` images. `seed` is not used."""
        self._share, self._count = share, count

    def __iter__(self) -> Iterator[Images]:
        share, count, read = self._share, self._count, 0
        for number, images in enumerate(self._images if count != 0 else ()):
            if count is not None:
                left = count - read
                images = images._replace(values=images.values[:left], labels=images.labels[:left])
            read += len(images.values)
            if share.ranks > 1:
                self.checksum = _checksum([images], self.checksum)
            if number % share.ranks == share.rank:
                yield images
            if read == count:
                return
        if count:
            raise BadInput(
                f"{self.reader.label} has {read:,} images, fewer than the {count:,} asked for."
            )


def _is_indexed(source: Any) -> bool:
    """Whether `source` has a length, and can be read at any index."""
    streamed = getattr(sys.modules.get("datasets"), "IterableDataset", data.IterableDataset)
    if isinstance(source, data.IterableDataset | streamed | bytes):
        return False
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def _indices_of(loader: "data.DataLoader[Any]") -> Sequence[int] | None:
    """Return the items that a loader draws on all ranks together, or None if that is unknown.

    Reading those directly undoes the loader's shuffling, `drop_last` and padding between ranks,
    each of which would change the set from one call, or one number of ranks, to the next.
    """
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    if type(loader).__iter__ is not data.DataLoader.__iter__ and not is_accelerates:
        return None
    batches: Any = loader.batch_sampler
    while is_accelerates and hasattr(batches, "batch_sampler"):  # its wrapper pads between ranks
        batches = batches.batch_sampler
    if type(batches) is not data.BatchSampler or not _is_indexed(loader.dataset):
        return None
    sampler: Any = batches.sampler
    total = len(loader.dataset)  # type: ignore[arg-type]
    if isinstance(sampler, data.SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    if isinstance(sampler, data.DistributedSampler):
        return range(total) if sampler.dataset is loader.dataset else None
    is_shuffle = isinstance(sampler, data.RandomSampler) and not sampler.replacement
    is_whole = (is_shuffle or type(sampler) is data.SequentialSampler) and len(sampler) == total
    return range(total) if is_whole else None


def _guarded(items: Iterable[Any], label: str) -> Iterator[Any]:
    """Iterate over the user's object, and report an exception in it as `BadInput`."""
    with reported_as_bad_input(f"Reading {label}", "that set"):
        for item in items:  # noqa: UP028  (`yield from` would close the user's generator)
            yield item


def _checksum(images: Iterable[Images], start: int) -> int:
    for each in images:
        start = zlib.crc32(
            each.values.cpu().contiguous().flatten().view(torch.uint8).numpy().data, start
        )
    return start
