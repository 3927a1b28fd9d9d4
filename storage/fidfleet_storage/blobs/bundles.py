"""Bundles, which carry any number of files of any size through the store.

The files' bytes are concatenated and cut into chunks, each stored under its hash. A manifest lists
the chunks and the files' names and sizes. It is written last, so no bundle is seen half-written.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import sha256
from fidfleet_storage.errors import Damaged, FidfleetError, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.objects import Manifest
from fidfleet_storage.records.sets import Attachment

CHUNK_BYTES = 16 << 20

Files = Iterable[tuple[str, Iterable[bytes | memoryview]]]
"""Each file's name, and its bytes in pieces. Read each file to its end before the next."""


def write_bundle(store: Store, digest: str, files: Files) -> None:
    """Store `files` as the bundle `digest`, unless it exists. If `files` raises, none is made.

    If a reader has found the bundle incomplete, its missing and damaged parts are replaced.
    """
    incomplete = store.exists(keys.incomplete(digest))
    if not incomplete and store.exists(keys.manifest(digest)):
        return
    sizes: list[tuple[str, int]] = []

    def chunks() -> Iterator[bytes]:
        buffer = bytearray()
        for name, pieces in files:
            size = 0
            for piece in pieces:
                size += len(piece)
                buffer += piece
                while len(buffer) >= CHUNK_BYTES:
                    yield bytes(buffer[:CHUNK_BYTES])
                    del buffer[:CHUNK_BYTES]
            sizes.append((name, size))
        if buffer:
            yield bytes(buffer)

    def upload(data: bytes) -> str:
        chunk = sha256(data)
        key = keys.chunk(chunk)
        if incomplete:
            documents.ensure(store, key, lambda: read_chunk(store, chunk), lambda: data)
        elif not store.exists(key):
            store.create(key, data)
        return chunk

    uploaded = tuple(prefetch_map(upload, chunks(), 3))
    documents.write_or_restore(store, keys.manifest(digest), Manifest(tuple(sizes), uploaded))
    if incomplete:
        store.delete(keys.incomplete(digest))


def read_bundle(store: Store, digest: str, ahead: int = 2) -> Files:
    """Stream a bundle's files, fetching `ahead` chunks at once.

    Raises `Missing` or `Damaged` if any part is.
    """
    with _marking_incomplete(store, digest, Damaged):
        manifest = documents.read(store, keys.manifest(digest), Manifest)

    def download(chunk: str) -> bytes:
        with _marking_incomplete(store, digest, Damaged, Missing):
            return read_chunk(store, chunk)

    chunks = prefetch_map(download, manifest.chunks, ahead)
    buffer = memoryview(b"")

    def pieces(size: int) -> Iterator[bytes]:
        nonlocal buffer
        while size:
            buffer = buffer or memoryview(next(chunks))
            piece, buffer = buffer[:size], buffer[size:]
            size -= len(piece)
            yield bytes(piece)

    return ((name, pieces(size)) for name, size in manifest.files)


@dataclass(frozen=True)
class StoredFolder:
    """An uploaded attachment, whose small files can be read without fetching the rest."""

    store: Store
    attachment: Attachment

    @property
    def names(self) -> list[str]:
        """The names of its files, or `[""]` if the attachment is a single file."""
        return [name for name, _ in self._manifest.files] if self.attachment.folder else [""]

    def read(self, name: str) -> bytes:
        """Return the bytes of one file, fetching only the chunks that hold it."""
        sizes, index = [size for _, size in self._manifest.files], self.names.index(name)
        first, start = divmod(sum(sizes[:index]), CHUNK_BYTES)
        chunks = self._manifest.chunks[first : first + 1 + (start + sizes[index]) // CHUNK_BYTES]
        data = b"".join(read_chunk(self.store, chunk) for chunk in chunks)
        return data[start : start + sizes[index]]

    @cached_property
    def _manifest(self) -> Manifest:
        return documents.read(self.store, keys.manifest(self.attachment.sha256), Manifest)


def read_chunk(store: Store, chunk: str) -> bytes:
    """Fetch and verify the chunk whose SHA-256 is `chunk`."""
    return documents.read_checked(
        store, keys.chunk(chunk), lambda data: data if sha256(data) == chunk else None
    )


def mark_incomplete(store: Store, digest: str) -> None:
    """Make the next upload of this bundle check every part of it."""
    documents.write(store, keys.incomplete(digest), digest)


@contextmanager
def _marking_incomplete(store: Store, digest: str, *failures: type[Exception]) -> Iterator[None]:
    try:
        yield
    except failures:
        with suppress(FidfleetError):  # a reader may have no write permission
            mark_incomplete(store, digest)
        raise
