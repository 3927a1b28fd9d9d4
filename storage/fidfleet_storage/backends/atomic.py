"""Writes a user's output file so that it appears complete or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fidfleet_storage.errors import BadInput


@contextmanager
def atomic_write(path: Path, parents: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once the block has succeeded.

    With `parents`, missing parent folders are created.
    """
    try:
        if parents:
            path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=path.absolute().parent) as folder:
            yield Path(folder, "new")
            Path(folder, "new").replace(path)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Check the folder.") from error
