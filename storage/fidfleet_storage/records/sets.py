"""Image sets, and the shards that they are cut into.

A record that is part of an id lists the fields that count in its `identity()`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from fidfleet_storage.digest import if_set
from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.protocol import PinnedProtocol


@dataclass(frozen=True)
class Attachment:
    """A file or folder that travels with a job."""

    sha256: str
    name: str
    folder: bool = False

    def identity(self) -> dict[str, object]:
        """What the file is called does not count."""
        return {"sha256": self.sha256, "name": "", "folder": self.folder}

    def keeps(self) -> Iterator[Kept]:
        """Its uploaded bytes."""
        yield "upload", self.sha256


@dataclass(frozen=True)
class HubModel:
    """A model on the Hugging Face Hub, fixed to one commit."""

    repository: str
    commit: str

    def identity(self) -> dict[str, object]:
        return {"repository": self.repository, "commit": self.commit}


@dataclass(frozen=True)
class Preparation:
    """A crop and resize that comes before the protocol."""

    preset: str
    size: int

    def identity(self) -> dict[str, object]:
        return {"preset": self.preset, "size": self.size}

    def __str__(self) -> str:
        return f"{self.preset}:{self.size}"


@dataclass(frozen=True)
class Generator:
    """Everything that decides what sample `i` looks like."""

    name: str  # a built-in name, or MODULE:FUNCTION
    seed: int = 0
    checkpoint: Attachment | HubModel | None = None
    options: dict[str, Any] = field(default_factory=dict)
    assets: dict[str, Attachment | HubModel] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # module name → SHA-256 of its source
    snapshot: Attachment | None = None  # the source itself, when it is shipped
    classes: int | None = None
    labels: Literal["balanced", "random"] | None = None
    prompts: Attachment | None = None  # a JSON list of strings
    value_range: tuple[float, float] | None = None  # None: -1..1 is assumed, and checked
    revision: int = 1  # raised for the requests that a correction gives other samples

    def identity(self) -> dict[str, object]:
        return {
            "name": self.name,
            "seed": self.seed,
            "checkpoint": self.checkpoint,
            "options": self.options,
            "assets": self.assets,
            "code": self.code,
            "snapshot": self.snapshot,
            "classes": self.classes,
            "labels": self.labels,
            "prompts": self.prompts and {**self.prompts.identity(), "name": self.prompts.name},
            "value_range": self.value_range,
            **if_set("revision", self.revision, 1),
        }


OutputKind = Literal["partial", "spatial", "thumbnails", "images", "values"]
"""A partial holds features and their moments, and "spatial" the same for sFID's layer. "images"
are full-size samples. "values" is any per-sample output that a metric declares.
"""


@dataclass(frozen=True)
class Output:
    """One of the objects that a shard can produce."""

    kind: OutputKind
    protocol: str | None = None  # for features, the id of the pinned protocol
    declared: str | None = None  # for "values", the id of the metric's `SampleOutput`

    def identity(self) -> dict[str, object]:
        return {"kind": self.kind, "protocol": self.protocol, **if_set("declared", self.declared)}


@dataclass(frozen=True)
class Sample:
    """What is known about one image, apart from its pixels.

    Attributes:
        index: Its position in the set, from 0.
        name: A file's path within its set. For a generated sample, its index in six digits.
        label: The class that a generator was given, or the folder that a file is directly in.
        caption: The prompt that a generator was given.
    """

    index: int
    name: str
    label: int | str | None = None
    caption: str | None = None

    def identity(self) -> list[object]:
        """The fields that count in a shard's id."""
        return [self.index, self.name, self.label, self.caption]


@dataclass(frozen=True)
class SampleList:
    """The samples of one shard of files. It is stored only for metrics that read names."""

    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class Shard:
    id: str
    start: int
    count: int
    content: str | None = None  # the digest of its bundle or listing; None when generated


@dataclass(frozen=True)
class Statistics:
    """A mean and covariance that were computed elsewhere."""

    id: str
    protocol: PinnedProtocol
    spatial: bool


@dataclass(frozen=True)
class ImageSet:
    id: str
    label: str  # for people; never identity
    kind: Literal["generated", "files", "s3"]
    shards: tuple[Shard, ...]
    generator: Generator | None = None
    preparation: Preparation | None = None
    statistics: Statistics | None = None  # when present, FID uses them and not the shards
    left_out: int = 0  # files that are not images
    drawn_from: int | None = None  # the size of the set that this one is a seeded draw from
    value_range: tuple[float, float] | None = None  # stated for image files of over 8 bits
    mixed_sizes: bool = False  # a few images that are far larger than the rest belong to it
    notes: tuple[str, ...] = ()  # what planning found that a reader of the result should know

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)

    def keeps(self) -> Iterator[Kept]:
        """Its shards' outputs, and the uploads from which they can be computed again."""
        for shard in self.shards:
            yield "shard", shard.id
            yield "upload", shard.content
        if each := self.generator:
            files = each.checkpoint, each.snapshot, each.prompts, *each.assets.values()
            yield from (("upload", file.sha256) for file in files if isinstance(file, Attachment))


@dataclass(frozen=True)
class RemotePart:
    """Images that workers read straight from one S3 object."""

    url: str
    etag: str
    size: int
    members: tuple[tuple[str, int, int], ...]  # name, position and size, as its reader gave them
    column: str | None = None
    layout: str | None = None
    value_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Listing:
    """The images of one shard of a set on S3."""

    parts: tuple[RemotePart, ...]
