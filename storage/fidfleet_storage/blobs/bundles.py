"""Files of any size and number, carried through the store.

A bundle is its files' bytes end to end, cut into hashed chunks, and a manifest of names and
sizes. The manifest is written last, so a bundle exists whole or not at all.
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

Files = Iterable[tuple[str, Iterable[bytes]]]
"""Each file's name, and its bytes in pieces. Use up one file before going to the next."""


def write_bundle(store: Store, digest: str, files: Files) -> None:
    """Store `files` unless they are there already. If `files` raises, there is no bundle.

    If a reader has found the bundle incomplete, its missing and damaged parts are replaced.
    """
    incomplete = store.exists(keys.incomplete(digest))
    if not incomplete and store.exists(keys.manifest(digest)):
        return
    sizes: list[tuple[str, int]] = []

    def chunks() -> Iterator[bytes]:
        held = bytearray()
        for name, pieces in files:
            size = 0
            for piece in pieces:
                size += len(piece)
                held += piece
                while len(held) >= CHUNK_BYTES:
                    yield bytes(held[:CHUNK_BYTES])
                    del held[:CHUNK_BYTES]
            sizes.append((name, size))
        if held:
            yield bytes(held)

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


def read_bundle(store: Store, digest: str) -> Files:
    """Stream a bundle's files. Raise `Missing` or `Damaged` if any part is."""
    with _marking_incomplete(store, digest, Damaged):
        manifest = documents.read(store, keys.manifest(digest), Manifest)

    def download(chunk: str) -> bytes:
        with _marking_incomplete(store, digest, Damaged, Missing):
            return read_chunk(store, chunk)

    chunks = prefetch_map(download, manifest.chunks, 2)
    held = memoryview(b"")

    def pieces(size: int) -> Iterator[bytes]:
        nonlocal held
        while size:
            held = held or memoryview(next(chunks))
            piece, held = held[:size], held[size:]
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
        """`[""]` for a single file."""
        return [name for name, _ in self._manifest.files] if self.attachment.folder else [""]

    def read(self, name: str) -> bytes:
        sizes, place = [size for _, size in self._manifest.files], self.names.index(name)
        first, start = divmod(sum(sizes[:place]), CHUNK_BYTES)
        chunks = self._manifest.chunks[first : first + 1 + (start + sizes[place]) // CHUNK_BYTES]
        data = b"".join(read_chunk(self.store, chunk) for chunk in chunks)
        return data[start : start + sizes[place]]

    @cached_property
    def _manifest(self) -> Manifest:
        return documents.read(self.store, keys.manifest(self.attachment.sha256), Manifest)


def read_chunk(store: Store, chunk: str) -> bytes:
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
        with suppress(FidfleetError):  # a reader may have no right to write
            mark_incomplete(store, digest)
        raise
