"""A network's weights on this machine: fetched once, and checked by hash on every use."""

import http.client
import logging
import os
import shutil
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path

from fidfleet_storage.blobs.attachments import hash_file, read_pieces
from fidfleet_storage.errors import WorkerUnusable, describe
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_workers.networks.protocols import Weights, protocol_of
from fidfleet_workers.sources.inputs import Inputs

log = logging.getLogger(__name__)

_HUB = "https://huggingface.co/"


def find_weights(pinned: PinnedProtocol, inputs: Inputs) -> Path | None:
    """Return the local path of a protocol's weights, or None if its network has none.

    It looks in the cache, the worker's own files, the store and on the web, in that order.
    """
    digest, cache = pinned.weights_sha256, inputs.cache
    if digest is None:
        return None
    for root in dict.fromkeys([cache.root, cache.writable_root]):
        path = root / "weights" / digest / "weights"
        if path.parent.exists():
            if path.exists() and hash_file(path) == digest:
                return path
            shutil.rmtree(path.parent, ignore_errors=True)
    cache.ensure(path.parent, lambda folder: _fetch(pinned, digest, inputs, folder / path.name))
    return path


def _fetch(pinned: PinnedProtocol, digest: str, inputs: Inputs, path: Path) -> None:
    standard = protocol_of(pinned).weights if pinned.standard_weights else None
    pieces: Iterable[bytes | memoryview]
    if own := next((file for file in inputs.weights_files if hash_file(file) == digest), None):
        origin, pieces = str(own), read_pieces(own)
    elif standard is None or inputs.has(digest):
        origin = "the store"
        pieces = (piece for _, file in inputs.files(digest, "weights") for piece in file)
    else:
        origin = _url(standard, inputs.weights_mirror)
        pieces = _download(origin, standard, pinned.name)
    with path.open("wb") as file:
        file.writelines(pieces)
    if (found := hash_file(path)) != digest:
        raise WorkerUnusable(
            f"The weights from {origin} have SHA-256 {found}, not {digest}. "
            + _advice(standard.filename if standard else "the file", pinned.name)
        )


def _url(weights: Weights, mirror: str | None) -> str:
    if mirror:
        return f"{mirror.rstrip('/')}/{weights.filename}"
    if weights.url.startswith(_HUB) and (endpoint := os.environ.get("HF_ENDPOINT")):
        return f"{endpoint.rstrip('/')}/{weights.url.removeprefix(_HUB)}"
    return weights.url


def _download(url: str, weights: Weights, protocol: str) -> Iterator[bytes]:
    log.info("Downloading %s, once", weights.filename)
    try:
        with urllib.request.urlopen(url, timeout=60) as reply:
            while piece := reply.read(1 << 20):
                yield piece
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise WorkerUnusable(
            f"Cannot download the weights of protocol {protocol!r} from {url} "
            f"({describe(error)}). {_advice(weights.filename, protocol)}"
        ) from error


def _advice(filename: str, protocol: str) -> str:
    other = ", or use --protocol torchvision, whose scores differ from published ones"
    return (
        f"Get {filename} another way and pass it with --weights FILE"
        f"{'' if protocol in ('torchvision', 'dinov2') else other}."
    )
