"""Plans a set of existing images: hashes them, and cuts them into shards."""

import hashlib
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import PurePosixPath

from fidfleet.config.specs import FileSpec
from fidfleet.plan.file_sources import index_source, location_of, subsample
from fidfleet.plan.hashing import HashedShard, hash_shards, is_remote
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import supersede
from fidfleet_storage.digest import if_set, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import ImageSet, Sample, SampleList, Shard, Statistics
from fidfleet_workers.sources import decode, depth, limits
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import Entry
from fidfleet_workers.sources.names import join, printable
from fidfleet_workers.sources.preparation import parse_preparation
from fidfleet_workers.sources.selection import EVERY_COLUMN
from fidfleet_workers.sources.splits import split_folders

DEFAULT_SHARD_SIZE = 1000
_LONG_SECONDS, _NEGLIGIBLE_SHARE = 30, 0.02


class ListedFiles:
    """A set whose images have been listed and counted, and are hashed when it is `planned`.

    Args:
        spec: What the user gave.
        shard_size: The number of images in a shard, if not the default.
        stager: Collects the set's shards.
        with_names: Also store each image's name and label, for a metric that reads them.
        statistics: Any that came in one file with the images.

    Attributes:
        draft: The set without its ids. It has all that the checks of a request need.
        was_slow: Whether `stream` ended because its caller was slow.
    """

    def __init__(
        self,
        spec: FileSpec,
        shard_size: int | None,
        stager: InputStager,
        with_names: bool = False,
        statistics: Statistics | None = None,
    ) -> None:
        self._spec, self._stager, self._with_names = spec, stager, with_names
        preparation = parse_preparation(spec.prepare) if spec.prepare else None
        self._found = found = stager.lifetime.enter_context(closing(index_source(spec, stager)))
        label = printable(location_of(spec) or found.label)
        self._entries = entries = subsample(found, spec)
        self._size = size = shard_size or DEFAULT_SHARD_SIZE
        limits.check_shards(label, len(entries), size)
        splits = split_folders(entry.member.name for entry in entries)
        note = f"The folders {', '.join(splits)} look like splits, and were scored together."
        starts = range(0, len(entries), size)
        self.draft = ImageSet(
            id="",
            label=label,
            kind="s3" if is_remote(entries) else "files",
            shards=tuple(Shard("", start, min(size, len(entries) - start)) for start in starts),
            preparation=preparation,
            statistics=statistics,
            left_out=found.left_out,
            drawn_from=len(found.entries) if len(entries) < len(found.entries) else None,
            value_range=_range_of_files(label, entries, spec.value_range),
            mixed_sizes=spec.mixed_sizes,
            notes=(note,) if splits else (),
        )
        self._headers, self._hashed = HeaderChecks(), list[HashedShard]()
        self.was_slow = False
        self._shards: list[Shard] = []  # the first ones, as `stream` has given them

    @property
    def is_hashed(self) -> bool:
        """Whether every image has been read."""
        return len(self._hashed) == len(self.draft.shards)

    def stream(self) -> Generator[Shard]:
        """Hash the set, and yield each shard while its files are still in memory.

        It ends early if the set may be refused as a whole, or if its ids depend on the whole. It
        also does if the caller is so slow that reading the rest twice would cost next to nothing.
        A long job is then checked and recorded at its start, and not at its end.
        """
        if self.draft.value_range:
            return
        began, reading = time.monotonic(), 0.0
        with closing(self._hash(hold=True)) as hashing:
            for hashed in hashing:
                if self._headers.fault_in_first_release():
                    return
                self._hashed.append(hashed)
                self._shards.append(self._shard(len(self._shards), None))
                yield self._shards[-1]
                reading += hashed.seconds
                if time.monotonic() - began > max(_LONG_SECONDS, reading / _NEGLIGIBLE_SHARE):
                    self.was_slow = True
                    return

    def planned(self) -> ImageSet:
        """Hash what is left, check the whole set, and return it with its ids."""
        draft, headers, stager, stated = (
            self.draft,
            self._headers,
            self._stager,
            self.draft.value_range,
        )
        if not self.is_hashed:
            with stager.progress.stage(f"Reading {self._found.label}", draft.count):
                for hashed in self._hash(hold=False):
                    self._hashed.append(hashed)
                    stager.progress.advance_to(min(len(self._hashed) * self._size, draft.count))
        self._found.verify()
        if stated and headers.deep_peak is None and draft.kind != "s3":
            depth.check_range_of_8_bits(draft.label, stated)
            stated = None  # it has no effect on 8-bit files, so it must not change their ids
        rest = (self._shard(i, stated) for i in range(len(self._shards), len(draft.shards)))
        digest = _set_digest(self._hashed)
        set_id = self._id(digest, bool(headers.cut_off), stated)
        images = replace(draft, id=set_id, shards=(*self._shards, *rest), value_range=stated)
        # These two steps mark the wrong scores that release 0.1.0 may have stored for these files.
        reason = headers.fault_in_first_release()
        if reason and (headers.cut_off or stated != depth.FULL_RANGE):
            former_id = make_id(digest, draft.preparation)  # the set's id in release 0.1.0
            supersede(stager.store, former_id, "refused", reason)
        is_plain = self._entries[0].holder.options == ReadOptions()
        if self._spec.column and draft.left_out and is_plain:
            _supersede_if_column_ignored(self._spec, images, stager)
        if not stated:
            depth.check_uses_range(draft.label, headers.deep_peak or 0)
        return replace(images, id=make_id(draft.statistics.id)) if draft.statistics else images

    def _hash(self, hold: bool) -> Generator[HashedShard]:
        found, entries, skip = self._found, self._entries, len(self._hashed)
        return hash_shards(found, entries, self._size, self._headers, self._stager, hold, skip)

    def _shard(self, index: int, stated: tuple[float, float] | None) -> Shard:
        hashed = self._hashed[index]
        shard_id = self._id(hashed.content, hashed.is_cut_off, stated)
        shard = replace(self.draft.shards[index], id=shard_id, content=hashed.content)
        return _with_names(shard, self._entries, self._stager) if self._with_names else shard

    def _id(self, digest: str, is_cut_off: bool, stated: tuple[float, float] | None) -> str:
        # Release 0.1.0 padded truncated files and stored their features. A shard with such a file
        # gets a new id, so that those features are never reused.
        optional = if_set("revision", decode.REVISION, 1) | if_set("cut_off", is_cut_off, False)
        optional |= if_set("value_range", stated)
        parts = digest, self.draft.preparation
        return make_id(*parts, optional) if optional else make_id(*parts)


Listed = ImageSet | ListedFiles
"""A set whose size is known, though its files may not have been read yet."""


def draft_of(listed: Listed) -> ImageSet:
    """Return as much of a set as is known without reading its files."""
    return listed.draft if isinstance(listed, ListedFiles) else listed


def planned(listed: Listed) -> ImageSet:
    """Return a set with its ids, hashing its files if it has any."""
    return listed.planned() if isinstance(listed, ListedFiles) else listed


def _set_digest(shards: Iterable[HashedShard]) -> str:
    whole = hashlib.sha256()
    for shard in shards:
        whole.update(shard.hashes)
    return whole.hexdigest()


def _with_names(shard: Shard, entries: Sequence[Entry], stager: InputStager) -> Shard:
    """Store a shard's names. They become part of its id, since its outputs can depend on them."""
    numbered = enumerate(entries[shard.start : shard.start + shard.count], shard.start)
    samples = tuple(
        Sample(index, join(holder.name, member.name), _folder_of(member.name))
        for index, (holder, member) in numbered
    )
    shard = replace(shard, id=make_id(shard.id, samples))
    documents.write_or_restore(stager.store, keys.sample_list(shard.id), SampleList(samples))
    return shard


def _folder_of(name: str) -> str | None:
    return PurePosixPath(printable(name)).parent.name or None


def _range_of_files(
    label: str, entries: Sequence[Entry], stated: tuple[float, float] | None
) -> tuple[float, float] | None:
    """Return the `stated` range if the decoder must apply it. Array readers apply it earlier."""
    kinds = {entry.holder.is_array for entry in entries} if stated else set()
    if len(kinds) > 1:
        raise BadInput(
            f"{label} holds both arrays and image files, and one --value-range cannot be right "
            "for both. Give a pattern that takes one kind, or save the arrays as uint8."
        )
    return stated if kinds == {False} else None


def _supersede_if_column_ignored(spec: FileSpec, images: ImageSet, stager: InputStager) -> None:
    """Supersede the scores that release 0.1.0 stored for a WebDataset read with --column.

    That release ignored the option, and scored every image of each sample.
    """
    store = stager.store
    if spec.exclude or store.exists(keys.inspected(images.id)):
        return
    everything = FileSpec(source=spec.source, column=EVERY_COLUMN)
    with suppress(BadInput), stager.nested(stager.allowed) as nested:
        found = nested.lifetime.enter_context(closing(index_source(everything, nested)))
        if len(found.entries) > (images.drawn_from or images.count):
            entries = subsample(found, spec)
            hashed = hash_shards(found, entries, DEFAULT_SHARD_SIZE, HeaderChecks(), nested)
            reason = "Every image of each sample was scored, such as its mask."
            supersede(store, make_id(_set_digest(hashed), images.preparation), "misread", reason)
    documents.write(store, keys.inspected(images.id), "Its other columns have been looked at.")
