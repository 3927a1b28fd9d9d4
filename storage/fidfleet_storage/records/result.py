"""A score, with everything needed to tell whether it compares with another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape

from fidfleet_storage.records.labels import TagValue, pairs_text, time_text
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Generator


@dataclass(frozen=True)
class Provenance:
    """How one output of a shard was computed, and what the worker noticed about its images.

    `transparent` and the next three are None in outputs from release 0.1.0, which lacked them.

    Attributes:
        device: The device's name.
        versions: By package, the version that was used.
        resolutions: The number of images of each "WIDTHxHEIGHT", after any preparation.
        exif_rotated: The number of images with an EXIF orientation tag, which is not applied.
        float_range: The minimum and maximum of a generator's float output.
        noise_batch_size: The batch size, set only if the generator used a global random state.
        notes: What a reader of the result should know.
        transparent: The number of images with transparent pixels, whose alpha is dropped.
        several_frames: The number of files of which only the first frame is used.
        deep_peak: The largest value in any 16-bit file, if there was one.
        far_outside: The fractions of values that are far below and far above a stated range.
        tf32: The ids of any protocols whose networks ran in TF32.
    """

    device: str
    versions: dict[str, str]
    resolutions: dict[str, int]
    exif_rotated: int = 0
    float_range: tuple[float, float] | None = None
    noise_batch_size: int | None = None
    notes: tuple[str, ...] = ()
    transparent: int | None = None
    several_frames: int | None = None
    deep_peak: int | None = None
    far_outside: tuple[float, float] | None = None
    tf32: tuple[str, ...] | None = None

    def used_tf32(self, protocol_id: str | None) -> bool:
        """Whether the features of a protocol were computed in TF32."""
        return protocol_id in (self.tf32 or ())


@dataclass(frozen=True)
class SetSummary:
    """Describes one image set in a result. The counts add up the `Provenance` of its shards.

    Attributes:
        count: The number of images. None for statistics that were computed elsewhere.
        stored_statistics: Whether the set has an imported mean and covariance.
        drawn_from: The size of the set that this one is a seeded subsample of.
        left_out: The number of files that were skipped because they are not images.
        noise_batch_sizes: The batch sizes, if the generator used a global random state.
        transparent: None where it was not counted, like `several_frames`.
        mixed_sizes: Whether the user confirmed that a few images of unusual size belong to it.
    """

    id: str
    label: str
    count: int | None
    resolutions: dict[str, int]
    preparation: str | None
    generator: Generator | None
    stored_statistics: bool
    drawn_from: int | None
    left_out: int
    exif_rotated: int
    noise_batch_sizes: tuple[int, ...]
    transparent: int | None = None
    several_frames: int | None = None
    mixed_sizes: bool = False

    @property
    def resolution(self) -> str | None:
        """The images' common WIDTHxHEIGHT, or "mixed sizes", or None if it is not known."""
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
    """One metric's score, with its uncertainty.

    Attributes:
        value: The score.
        stderr: Its standard error from sampling, if the metric has one.
        interval: Its 95% interval.
        details: Further numbers by name. Three names change how it is printed: "deviation", the
            standard deviation over splits; "searched", the images searched for copies; and
            "forecast_samples", the count that a forecast is for.
    """

    value: float
    stderr: float | None = None
    interval: tuple[float, float] | None = None
    details: dict[str, float] = field(default_factory=dict)

    def flat_dict(self, name: str) -> dict[str, float]:
        """Return the value, and any standard error and interval, as plain floats by name.

        Args:
            name: The value's name. The others add "_stderr", "_low" and "_high" to it.
        """
        low, high = self.interval or (None, None)
        parts = {"": self.value, "_stderr": self.stderr, "_low": low, "_high": high}
        return {name + end: float(value) for end, value in parts.items() if value is not None}

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """The value with its uncertainty. `spec`, such as ".1%", applies to each number."""
        spec = spec or (".3f" if abs(self.value) >= 0.1 or not self.value else ".5f")
        text = format(self.value, spec)
        if self.interval:
            text += f" (95% interval {self.interval[0]:{spec}} to {self.interval[1]:{spec}})"
        if "forecast_samples" in self.details:
            return f"{text}, forecast for {self.details['forecast_samples']:,.0f} samples"
        if self.interval:
            return text
        if "deviation" in self.details:
            return f"{text} (standard deviation {self.details['deviation']:{spec}})"
        if "searched" in self.details:
            return f"{self.value:.2%} of samples, among {self.details['searched']:,.0f} images"
        return text


@dataclass(frozen=True)
class ProtocolScore:
    """A job's scores under one protocol, by the name of the metric."""

    protocol: PinnedProtocol
    metrics: dict[str, MetricValue]


@dataclass(frozen=True)
class ShardCounts:
    """How many shards a call computed, and how many it found in the store."""

    computed: int
    reused: int


@dataclass(frozen=True)
class Superseded:
    """Marks a stored result as known to be wrong, with the reason."""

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
        name: The job's name, if it has one. This and the next three are filled in on reading, and
            are None in the stored record.
        tags: The job's tags.
        time: When the job was last started or renamed, in seconds since the epoch.
        options: As text, what the samples were made or read with, such as a generator's options.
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
    name: str | None = None
    tags: dict[str, TagValue] | None = None
    time: float | None = None
    options: dict[str, str] | None = None

    @property
    def fid(self) -> float:
        """The FID under the first protocol that was asked for."""
        return self.metrics["fid"].value

    def flat_dict(self, prefix: str = "") -> dict[str, float]:
        """Return the scores as plain floats by name, for W&B, MLflow or TensorBoard.

        A metric with an error bar gives four, such as "fid", "fid_stderr", "fid_low" and
        "fid_high". Those of a further protocol start with its name, as in "dinov2/fid".

        Args:
            prefix: Put in front of every name, such as "eval/".
        """
        flat: dict[str, float] = {}
        for name, score in all_scores(self.metrics, self.other_protocols).items():
            flat |= score.flat_dict(prefix + name)
        return flat

    def __str__(self) -> str:
        rows = list(self.rows())
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {text}" for name, text in rows]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        """Render the result as a table, for notebooks."""
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", escape(name)) + cell("td", escape(text)) for name, text in self.rows())
        notes = "".join(f"<p><em>{escape(note)}</em></p>" for note in self.notes)
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>{notes}"

    def rows(self, format_of: Callable[[str], str] = lambda name: "") -> Iterator[tuple[str, str]]:
        """Yield the result as labelled lines of text.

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
        # The line above has the seed and the preparation.
        options = {k: v for k, v in (self.options or {}).items() if k not in ("seed", "prepare")}
        if options:
            yield "options", pairs_text(options)
        yield "reference", str(self.reference)
        yield from label_rows(self.name, self.tags, self.time)
        shards = f"shards: {self.shards.computed} computed, {self.shards.reused} reused"
        yield "job", f"{self.job} ({shards})"


def all_scores(
    metrics: dict[str, MetricValue], other_protocols: Sequence[ProtocolScore]
) -> dict[str, MetricValue]:
    """Join a job's scores. Those of a further protocol start with its name: "dinov2/fid"."""
    return metrics | {
        f"{each.protocol.name}/{name}": score
        for each in other_protocols
        for name, score in each.metrics.items()
    }


def label_rows(
    name: str | None, tags: dict[str, TagValue] | None, time: float | None
) -> Iterator[tuple[str, str]]:
    """Yield a line for each of a job's name, tags and time that is set."""
    rows = {"name": name, "tags": tags and pairs_text(tags), "time": time and time_text(time)}
    return ((heading, str(text)) for heading, text in rows.items() if text)
