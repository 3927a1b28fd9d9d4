"""A score, with everything needed to tell whether it compares with another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape

from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Generator


@dataclass(frozen=True)
class Provenance:
    """What a worker saw while it made one partial."""

    device: str
    versions: dict[str, str]
    resolutions: dict[str, int]  # "WIDTHxHEIGHT" → images, after any preparation
    exif_rotated: int = 0  # images with an orientation tag, which is not applied
    float_range: tuple[float, float] | None = None  # the extremes of a generator's floats
    noise_batch_size: int | None = None  # set when the generator used a global random state
    notes: tuple[str, ...] = ()
    # None where release 0.1.0 made the partial, since it did not count these.
    transparent: int | None = None  # images with transparent pixels, whose alpha is dropped
    several_frames: int | None = None  # files of which only the first frame is used
    deep_peak: int | None = None  # the largest value in any 16-bit file, if there was one
    far_outside: tuple[float, float] | None = None  # shares below and above a stated range


@dataclass(frozen=True)
class SetSummary:
    id: str
    label: str
    count: int | None  # None for statistics that were computed elsewhere
    resolutions: dict[str, int]
    preparation: str | None
    generator: Generator | None
    stored_statistics: bool
    drawn_from: int | None
    left_out: int
    exif_rotated: int
    noise_batch_sizes: tuple[int, ...]
    transparent: int | None = None  # None where it was not counted
    several_frames: int | None = None
    mixed_sizes: bool = False  # whether the user said that a few odd sizes belong to it

    @property
    def resolution(self) -> str | None:
        return "mixed sizes" if len(self.resolutions) > 1 else next(iter(self.resolutions), None)

    def __str__(self) -> str:
        count = "stored statistics" if self.count is None else f"{self.count:,}"
        facts = (
            f"{count}{f' of {self.drawn_from:,}' if self.drawn_from else ''} from {self.label}",
            self.generator and f"seed {self.generator.seed}",
            self.preparation and f"prepared with {self.preparation}",
            self.resolution,
            self.left_out and f"{self.left_out:,} other files left out",
            self.exif_rotated and f"{self.exif_rotated:,} with an EXIF rotation, not applied",
            self.transparent and f"{self.transparent:,} with transparent pixels, alpha dropped",
            self.several_frames and f"{self.several_frames:,} with several frames, first used",
        )
        return ", ".join(str(fact) for fact in facts if fact)


@dataclass(frozen=True)
class MetricValue:
    """What one metric came to.

    Args:
        value: The score.
        stderr: Its standard error from sampling, if the metric has one.
        interval: Its 95% interval.
        details: Further numbers by name, such as "deviation", the standard deviation over splits.
    """

    value: float
    stderr: float | None = None
    interval: tuple[float, float] | None = None
    details: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """The value with its uncertainty. `spec`, such as ".1%", applies to each number."""
        spec = spec or (".3f" if abs(self.value) >= 0.1 or not self.value else ".5f")
        text = format(self.value, spec)
        if self.interval:
            return f"{text} (95% interval {self.interval[0]:{spec}} to {self.interval[1]:{spec}})"
        if "deviation" in self.details:
            return f"{text} (standard deviation {self.details['deviation']:{spec}})"
        if "searched" in self.details:
            return f"{self.value:.2%} of samples, among {self.details['searched']:,.0f} images"
        return text


@dataclass(frozen=True)
class ProtocolScore:
    protocol: PinnedProtocol
    metrics: dict[str, MetricValue]


@dataclass(frozen=True)
class ShardCounts:
    computed: int
    reused: int


@dataclass(frozen=True)
class Superseded:
    """Why a stored result must no longer be taken for right."""

    reason: str


@dataclass(frozen=True)
class Result:
    """A job's scores, and all that decides whether they compare with another job's.

    Attributes:
        job: The job's id.
        protocol: The first protocol that was asked for, with its weights and precision.
        metrics: By name, the scores under that protocol.
        other_protocols: The scores under any further protocols.
        samples: What was scored, with its count, resolutions and generator.
        reference: The same for the real images.
        shards: How many were computed for this call, and how many were reused.
        devices: Those that computed the features.
        versions: By package, the versions that were used.
        notes: What a reader of the score should know.
        superseded: Set, with the reason, if this stored result is known to be wrong.
        faults_seen: The faults that were already on record for its sets when it was computed, and
            which therefore do not supersede it.
    """

    job: str
    protocol: PinnedProtocol
    metrics: dict[str, MetricValue]
    other_protocols: tuple[ProtocolScore, ...]
    samples: SetSummary
    reference: SetSummary
    shards: ShardCounts
    devices: tuple[str, ...]
    versions: dict[str, tuple[str, ...]]
    notes: tuple[str, ...]
    superseded: Superseded | None = None
    faults_seen: tuple[str, ...] = ()

    @property
    def fid(self) -> float:
        """The FID under the first protocol that was asked for."""
        return self.metrics["fid"].value

    def _repr_html_(self) -> str:
        """For notebooks."""
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", escape(name)) + cell("td", escape(text)) for name, text in self.rows())
        notes = "".join(f"<p><em>{escape(note)}</em></p>" for note in self.notes)
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>{notes}"

    def rows(self, format_of: Callable[[str], str] = lambda name: "") -> Iterator[tuple[str, str]]:
        """The result as labelled lines of text.

        Args:
            format_of: Given a metric's name, returns its format spec, or "" for the default.
        """
        if self.superseded:
            yield "superseded", f"Do not use this score. {self.superseded.reason}"
        for score in (ProtocolScore(self.protocol, self.metrics), *self.other_protocols):
            for name, value in score.metrics.items():
                yield "FID" if name == "fid" else name, format(value, format_of(name))
            yield "protocol", str(score.protocol)
        yield "samples", str(self.samples)
        yield "reference", str(self.reference)
        shards = f"shards: {self.shards.computed} computed, {self.shards.reused} reused"
        yield "job", f"{self.job} ({shards})"
