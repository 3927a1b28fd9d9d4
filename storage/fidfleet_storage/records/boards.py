"""The records of a leaderboard: its rules, and the history of its entries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Attachment, ImageSet


@dataclass(frozen=True)
class Rules:
    """How every entry of a leaderboard is scored. Written once, when the board is created.

    Attributes:
        name: The board's name.
        reference: The real images.
        protocol: How features are extracted.
        n: The number of samples in each entry.
        seed: The seed that entries are sampled with.
        metrics: The names of the metrics to compute.
        resolution: The WIDTHxHEIGHT that samples must have, after any preparation.
        prepare: The crop and resize for samples, as `--prepare` spells it.
        classes: The number of classes, for class-conditional generators.
        labels: How classes are assigned to samples.
        prompts: The prompts, for text-conditional generators.
        generators: The generators that entries may use.
        copy_limit: An entry is flagged if a larger share of its samples are near-copies.
        shard_size: The number of images in each shard.
        revisions: Those of its metrics, as in `Job`.
    """

    name: str
    reference: ImageSet
    protocol: PinnedProtocol
    n: int
    seed: int
    metrics: tuple[str, ...]
    resolution: str | None
    prepare: str | None
    classes: int | None
    labels: Literal["balanced", "random"] | None
    prompts: Attachment | None
    generators: tuple[str, ...]
    copy_limit: float
    shard_size: int | None
    revisions: dict[str, int] | None = None

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: everything that a new entry is scored with."""
        yield from [*self.reference.keeps(), ("upload", self.protocol.weights_sha256)]
        yield from self.prompts.keeps() if self.prompts else ()


@dataclass(frozen=True)
class EntryEvent:
    """One step in the history of the leaderboard entry called `name`.

    Attributes:
        source: Where its files came from. It is published only on request.
    """

    kind: Literal["submitted", "failed", "withdrawn"]
    name: str
    time: float
    job: str | None = None
    team: str | None = None
    link: str | None = None
    notes: str | None = None
    source: str | None = None
    message: str | None = None

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: the job, which `board verify` reads again."""
        yield "job", self.job
