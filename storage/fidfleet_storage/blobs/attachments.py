"""Local files and folders as attachments: checkpoints, weights, prompts and source code."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fidfleet_storage.blobs.bundles import Files
from fidfleet_storage.digest import canonical, sha256
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import Attachment


@dataclass(frozen=True)
class LocalAttachment:
    """An attachment on the machine that submits it.

    Attributes:
        record: How jobs refer to it.
        paths: The local path of each file, by its name within the attachment.
        hashes: The SHA-256 of each file, by the same names.
    """

    record: Attachment
    paths: Mapping[str, Path]
    hashes: Mapping[str, str]

    def files(self) -> Files:
        """Stream its files. Reading one raises `BadInput` if it has changed since it was hashed."""
        return ((name, _verified(path, self.hashes[name])) for name, path in self.paths.items())


def attach_file(path: Path) -> LocalAttachment:
    """Hash a single file as an attachment, whose digest is the file's plain SHA-256."""
    digest = hash_file(path)
    return LocalAttachment(Attachment(digest, path.name), {path.name: path}, {path.name: digest})


def attach_folder(name: str, paths: Mapping[str, Path]) -> LocalAttachment:
    """Hash several files as one attachment, a folder called `name`.

    `paths` gives each file's local path by its name within the folder. The digest covers those
    names too, because loaders depend on them.
    """
    hashes = {inner: hash_file(path) for inner, path in paths.items()}
    return LocalAttachment(Attachment(sha256(canonical(hashes)), name, folder=True), paths, hashes)


def hash_file(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    digest = hashlib.sha256()
    for piece in read_pieces(path):
        digest.update(piece)
    return digest.hexdigest()


def read_pieces(path: Path) -> Iterator[bytes]:
    """Stream a file in pieces of 1 MiB. Raise `BadInput` if it cannot be read."""
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                yield piece
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _verified(path: Path, expected: str) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for piece in read_pieces(path):
        digest.update(piece)
        yield piece
    if digest.hexdigest() != expected:
        raise BadInput(f"{path} changed while it was being read. Try again once it is complete.")
