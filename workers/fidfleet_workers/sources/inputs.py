"""How a shard gets at its images and attachments, wherever they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fidfleet_storage.backends.store import Store
from fidfleet_storage.blobs.bundles import Files, read_bundle
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, Damaged, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import Attachment, ImageSet, Listing, Shard
from fidfleet_workers.sources import names
from fidfleet_workers.sources.container import ImageFile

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
        return digest in self.local or self.store.exists(keys.manifest(digest))

    def files(self, digest: str, label: str) -> Files:
        if digest in self.local:
            yield from self.local[digest]()
            return

        def guarded(pieces: Iterator[bytes]) -> Iterator[bytes]:
            with _staged(label):
                yield from pieces

        with _staged(label):
            bundle = read_bundle(self.store, digest)
        yield from ((name, guarded(iter(pieces))) for name, pieces in bundle)

    def attachment(self, wanted: Attachment) -> Path:
        return self.cache.attachment(wanted, lambda: self.files(wanted.sha256, wanted.name))

    def images(self, images: ImageSet, shard: Shard) -> Iterator[ImageFile]:
        assert shard.content is not None
        # A board keeps its own copy of a set on S3.
        if images.kind != "s3" or self.has(shard.content):
            for name, pieces in self.files(shard.content, images.label):
                yield ImageFile(names.in_set(images.label, name), b"".join(pieces))
        else:
            yield from self.images_on_s3(images, shard)

    def images_on_s3(self, images: ImageSet, shard: Shard) -> Iterator[ImageFile]:
        from fidfleet_workers.sources.remote import read_listing  # boto3 is slow to import

        with _staged(images.label):
            listing = documents.read(self.store, keys.listing(str(shard.content)), Listing)
        yield from read_listing(listing)


@contextmanager
def _staged(label: str) -> Iterator[None]:
    try:
        yield
    except (Missing, Damaged) as error:
        raise BadInput(
            f"The store's copy of {label} is missing or damaged ({error}) "
            "Run the command that submitted it again, which uploads it anew."
        ) from error
