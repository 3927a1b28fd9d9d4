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
    """A file or folder that is uploaded with a job, identified by the hash of its contents."""

    sha256: str
    name: str
    folder: bool = False

    def identity(self) -> dict[str, object]:
        """Return the fields that count in an id. The name is blanked, so renaming changes no id."""
        return {"sha256": self.sha256, "name": "", "folder": self.folder}

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: the uploaded bytes."""
        yield "upload", self.sha256


@dataclass(frozen=True)
class HubModel:
    """A model on the Hugging Face Hub, fixed to one commit."""

    repository: str
    commit: str

    def identity(self) -> dict[str, object]:
        """Return the fields that count in an id."""
        return {"repository": self.repository, "commit": self.commit}


@dataclass(frozen=True)
class Preparation:
    """A crop and resize, by the named `preset`, that comes before the protocol's own resize."""

    preset: str
    size: int

    def identity(self) -> dict[str, object]:
        """Return the fields that count in an id."""
        return {"preset": self.preset, "size": self.size}

    def __str__(self) -> str:
        return f"{self.preset}:{self.size}"


@dataclass(frozen=True)
class Generator:
    """Everything that decides what sample `i` looks like.

    Attributes:
        name: A built-in name, or MODULE:FUNCTION.
        seed: With a sample's index, it determines that sample's noise.
        checkpoint: The model's weights.
        options: Further arguments for the generator's loader.
        assets: By name, further files or models that it needs.
        code: By module name, the SHA-256 of the user's source code.
        snapshot: The source code itself, if it is shipped to the workers.
        classes: The number of classes, for a class-conditional model.
        labels: How classes are assigned to samples.
        prompts: A JSON list of strings.
        value_range: The range of its float output. If None, -1 to 1 is assumed, and checked.
        revision: Raised when a fix changes the samples, so that stored ones are not reused.
    """

    name: str
    seed: int = 0
    checkpoint: Attachment | HubModel | None = None
    options: dict[str, Any] = field(default_factory=dict)
    assets: dict[str, Attachment | HubModel] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    snapshot: Attachment | None = None
    classes: int | None = None
    labels: Literal["balanced", "random"] | None = None
    prompts: Attachment | None = None
    value_range: tuple[float, float] | None = None
    revision: int = 1

    @property
    def balanced_classes(self) -> int | None:
        """The number of classes, if sample `i` is of class `i % classes`."""
        return self.classes if self.labels == "balanced" else None

    def identity(self) -> dict[str, object]:
        """Return the fields that count in an id."""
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
    """One of the objects that a shard can produce.

    Attributes:
        protocol: For features, the id of the `PinnedProtocol`.
        declared: For "values", the id of the metric's `SampleOutput`.
    """

    kind: OutputKind
    protocol: str | None = None
    declared: str | None = None

    def identity(self) -> dict[str, object]:
        """Return the fields that count in an id."""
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
        """Return the fields that count in an id."""
        return [self.index, self.name, self.label, self.caption]


@dataclass(frozen=True)
class SampleList:
    """The samples of one shard of files. It is stored only for metrics that read names."""

    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class Shard:
    """A range of `count` images of a set, from index `start`, that is computed as one task.

    Attributes:
        content: The digest of its bundle or S3 listing. None if its images are generated or live.
    """

    id: str
    start: int
    count: int
    content: str | None = None

    @property
    def indices(self) -> range:
        """The positions of its images in the set."""
        return range(self.start, self.start + self.count)


@dataclass(frozen=True)
class Statistics:
    """Refers to a mean and covariance that were computed elsewhere and imported.

    Attributes:
        spatial: Whether there are also statistics of sFID's spatial layer.
    """

    id: str
    protocol: PinnedProtocol
    spatial: bool


@dataclass(frozen=True)
class ImageSet:
    """The samples or the reference of a job, cut into shards.

    Attributes:
        label: Its name in messages and results. It is never part of an id.
        kind: "live" is a set that was read once from a process's memory, as from a `DataLoader` or
            a model in training. Its shards cannot be computed again.
        statistics: If present, FID uses these and not the shards.
        left_out: The number of files that were skipped because they are not images.
        drawn_from: The size of the set that this one is a seeded subsample of.
        value_range: The range of values that the user stated for image files of over 8 bits.
        mixed_sizes: Whether the user confirmed that a few far larger images belong to it.
        notes: What planning found that a reader of the result should know.
    """

    id: str
    label: str
    kind: Literal["generated", "files", "s3", "live"]
    shards: tuple[Shard, ...]
    generator: Generator | None = None
    preparation: Preparation | None = None
    statistics: Statistics | None = None
    left_out: int = 0
    drawn_from: int | None = None
    value_range: tuple[float, float] | None = None
    mixed_sizes: bool = False
    notes: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        """The number of images in its shards."""
        return sum(shard.count for shard in self.shards)

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: the shards' outputs, and the uploads needed to recompute them."""
        for shard in self.shards:
            yield "shard", shard.id
            yield "upload", shard.content
        if model := self.generator:
            files = model.checkpoint, model.snapshot, model.prompts, *model.assets.values()
            yield from (("upload", file.sha256) for file in files if isinstance(file, Attachment))


@dataclass(frozen=True)
class RemotePart:
    """Images that workers read straight from one S3 object.

    Attributes:
        etag: The object's ETag at submission, so that a later change is noticed.
        size: The object's size in bytes.
        members: Each image's name, position and size, as the object's reader listed them.
        column: The column or array that holds the images.
        layout: The order of an array's axes.
        value_range: The range of the pixel values.
    """

    url: str
    etag: str
    size: int
    members: tuple[tuple[str, int, int], ...]
    column: str | None = None
    layout: str | None = None
    value_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Listing:
    """The images of one shard of a set on S3."""

    parts: tuple[RemotePart, ...]
