"""A network's weights on this node: fetched once, and checked by hash on every use."""

import http.client
import logging
import os
import shutil
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fidfleet_storage.blobs.attachments import hash_file, read_pieces
from fidfleet_storage.errors import WorkerUnusable, describe
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_workers.networks.protocols import Weights, protocol_of
from fidfleet_workers.sources.inputs import Inputs

log = logging.getLogger(__name__)

_HUB = "https://huggingface.co/"


@dataclass(frozen=True)
class WeightsFinder:
    """Looks in the node's cache, the operator's files, the store and the web, in that order."""

    inputs: Inputs
    own_files: tuple[Path, ...] = ()
    mirror: str | None = None  # a URL under which the standard files stand by name

    def path(self, pinned: PinnedProtocol) -> Path | None:
        digest = pinned.weights_sha256
        if digest is None:
            return None
        cache, name = self.inputs.cache, Path("weights", digest, "weights")
        for root in dict.fromkeys([cache.root, cache.writable_root]):
            path = root / name
            if path.parent.exists():
                if path.exists() and hash_file(path) == digest:
                    return path
                shutil.rmtree(path.parent, ignore_errors=True)
        cache.ensure(path.parent, lambda draft: self._fetch(pinned, digest, draft / path.name))
        return path

    def _fetch(self, pinned: PinnedProtocol, digest: str, path: Path) -> None:
        standard = protocol_of(pinned).weights if pinned.standard_weights else None
        pieces: Iterable[bytes]
        if own := next((file for file in self.own_files if hash_file(file) == digest), None):
            origin, pieces = str(own), read_pieces(own)
        elif standard is None or self.inputs.has(digest):
            origin = "the store"
            pieces = (piece for _, file in self.inputs.files(digest, "weights") for piece in file)
        else:
            origin = self._url(standard)
            pieces = _download(origin, standard, pinned.name)
        with path.open("wb") as file:
            file.writelines(pieces)
        if (found := hash_file(path)) != digest:
            raise WorkerUnusable(
                f"The weights from {origin} have SHA-256 {found}, not {digest}. "
                + _ways_out(standard.filename if standard else "the file", pinned.name)
            )

    def _url(self, weights: Weights) -> str:
        if self.mirror:
            return f"{self.mirror.rstrip('/')}/{weights.filename}"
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
            f"({describe(error)}). {_ways_out(weights.filename, protocol)}"
        ) from error


def _ways_out(filename: str, protocol: str) -> str:
    other = ", or use --protocol torchvision, whose scores differ from published ones"
    return (
        f"Get {filename} another way and pass it with --weights FILE"
        f"{'' if protocol in ('torchvision', 'dinov2') else other}."
    )
