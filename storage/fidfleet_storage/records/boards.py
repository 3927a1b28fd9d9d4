"""Leaderboards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Attachment, ImageSet


@dataclass(frozen=True)
class Rules:
    """Written once, when the board is created."""

    name: str
    reference: ImageSet
    protocol: PinnedProtocol
    n: int
    seed: int
    metrics: tuple[str, ...]
    resolution: str | None  # WIDTHxHEIGHT, after any preparation
    prepare: str | None
    classes: int | None
    labels: Literal["balanced", "random"] | None
    prompts: Attachment | None
    generators: tuple[str, ...]
    copy_limit: float
    shard_size: int | None

    def keeps(self) -> Iterator[Kept]:
        """All that a new entry is scored with."""
        yield from [*self.reference.keeps(), ("upload", self.protocol.weights_sha256)]
        yield from self.prompts.keeps() if self.prompts else ()


@dataclass(frozen=True)
class EntryEvent:
    """One step in the history of the entry called `name`."""

    kind: Literal["submitted", "failed", "withdrawn"]
    name: str
    time: float
    job: str | None = None
    team: str | None = None
    link: str | None = None
    notes: str | None = None
    source: str | None = None  # where its files came from; not published unless asked
    message: str | None = None

    def keeps(self) -> Iterator[Kept]:
        """Its job, which `board verify` reads again."""
        yield "job", self.job
