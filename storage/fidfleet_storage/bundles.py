"""Files of any size and number, carried through the store.

A bundle is its files' bytes end to end, cut into hashed chunks, and a manifest of names and
sizes. The manifest is written last, so a bundle exists whole or not at all.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fidfleet_storage import documents, keys
from fidfleet_storage.ahead import map_ahead
from fidfleet_storage.digest import sha256
from fidfleet_storage.errors import Missing
from fidfleet_storage.store import Store

CHUNK_BYTES = 16 << 20

Files = Iterable[tuple[str, Iterable[bytes]]]
"""Each file's name, and its bytes in pieces. Use up one file before going to the next."""


@dataclass(frozen=True)
class Manifest:
    files: tuple[tuple[str, int], ...]
    chunks: tuple[str, ...]


def write_bundle(store: Store, digest: str, files: Files) -> None:
    """Store `files` unless they are there already. If `files` raises, there is no bundle."""
    if store.exists(keys.manifest(digest)):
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
        if not store.exists(keys.chunk(chunk)):
            store.create(keys.chunk(chunk), data)
        return chunk

    uploaded = tuple(map_ahead(upload, chunks(), 3))
    documents.write(store, keys.manifest(digest), Manifest(tuple(sizes), uploaded))


def read_bundle(store: Store, digest: str) -> Files:
    """Stream a bundle's files. Raise `Missing` if any part is absent or damaged."""
    manifest = documents.read(store, keys.manifest(digest), Manifest)

    def download(chunk: str) -> bytes:
        try:
            return documents.read_checked(
                store, keys.chunk(chunk), lambda data: data if sha256(data) == chunk else None
            )
        except Missing:
            store.delete(keys.manifest(digest))  # so that the next submission mends the bundle
            raise

    chunks = map_ahead(download, manifest.chunks, 2)
    held = memoryview(b"")

    def pieces(size: int) -> Iterator[bytes]:
        nonlocal held
        while size:
            held = held or memoryview(next(chunks))
            piece, held = held[:size], held[size:]
            size -= len(piece)
            yield bytes(piece)

    return ((name, pieces(size)) for name, size in manifest.files)
