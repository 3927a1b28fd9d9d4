"""How a shard gets at its images and attachments, wherever they are."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fidfleet_storage.backends.store import Store
from fidfleet_storage.blobs.bundles import Files, read_bundle
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, Damaged, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import Attachment, Generator, ImageSet, Listing, Shard
from fidfleet_workers.sources import names
from fidfleet_workers.sources.container import ImageFile
from fidfleet_workers.sources.local_shard import LocalShard

_CHUNKS_AHEAD = 8  # one connection to S3 is far slower than a GPU

LocalBundles = Mapping[str, Callable[[], Files]]
"""By digest, the bundles that can be read from this machine's own disk."""


@dataclass(frozen=True)
class Inputs:
    """The places where this machine finds images, checkpoints and weights.

    Attributes:
        store: Has every input of a job that was sent to a fleet.
        cache: This machine's copies of checkpoints and weights.
        local: Inputs that the submitting process reads straight from its own disk.
        weights_files: Network weights that a worker was started with.
        weights_mirror: A URL under which the standard weights are found by file name.
    """

    store: Store
    cache: Cache
    local: LocalBundles = field(default_factory=dict)
    weights_files: tuple[Path, ...] = ()
    weights_mirror: str | None = None

    def has(self, digest: str) -> bool:
        """Return whether the bundle `digest` is available, on this machine or in the store."""
        return digest in self.local or self.store.exists(keys.manifest(digest))

    def files(self, digest: str, label: str, ahead: int = 2) -> Files:
        """Stream the files of the bundle `digest`, as `read_bundle` does. `label` names it."""
        if digest in self.local:
            yield from self.local[digest]()
            return

        def guarded(pieces: Iterator[bytes | memoryview]) -> Iterator[bytes | memoryview]:
            with _reporting_bad_upload(label):
                yield from pieces

        with _reporting_bad_upload(label):
            bundle = read_bundle(self.store, digest, ahead)
        yield from ((name, guarded(iter(pieces))) for name, pieces in bundle)

    def attachment(self, wanted: Attachment) -> AbstractContextManager[Path]:
        """Fetch an attachment into the cache if necessary. Its path is valid inside the block."""
        return self.cache.attachment(wanted, lambda: self.files(wanted.sha256, wanted.name))

    def prompts(self, generator: Generator) -> list[str] | None:
        """Return all of a generator's prompts, or None if it has none."""
        if generator.prompts is None:
            return None
        with self.attachment(generator.prompts) as path:
            prompts: list[str] = json.loads(path.read_bytes())
        return prompts

    def images(self, images: ImageSet, shard: Shard) -> Iterator[ImageFile]:
        """Yield the undecoded images of one shard of a set that is not generated."""
        assert shard.content is not None
        full_name = names.namer(images.label)
        if isinstance(local := self.local.get(shard.content), LocalShard):
            for name, data, pixels in local.images():
                yield ImageFile(full_name(name), data, pixels)
        # A set on S3 may have a bundle too, because a leaderboard keeps its own copy.
        elif images.kind != "s3" or self.has(shard.content):
            for name, pieces in self.files(shard.content, images.label, _CHUNKS_AHEAD):
                yield ImageFile(full_name(name), b"".join(pieces))
        else:
            yield from self.images_on_s3(images, shard)

    def images_on_s3(self, images: ImageSet, shard: Shard) -> Iterator[ImageFile]:
        """Yield a shard's undecoded images straight from the user's S3 objects."""
        from fidfleet_workers.sources.remote import read_listing  # boto3 is slow to import

        with _reporting_bad_upload(images.label):
            listing = documents.read(self.store, keys.listing(str(shard.content)), Listing)
        yield from read_listing(listing)


@contextmanager
def _reporting_bad_upload(label: str) -> Iterator[None]:
    try:
        yield
    except (Missing, Damaged) as error:
        raise BadInput(
            f"The store's copy of {label} is missing or damaged ({error}) "
            "Run the command that submitted it again, which uploads a new copy."
        ) from error
