"""A score that is fed batch by batch."""

import logging
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fidfleet.config import option_sets as sets
from fidfleet.config.options import check_keywords, with_keywords
from fidfleet.config.specs import FileSpec, ScoreSpec
from fidfleet.config.training import TRAINING
from fidfleet.plan.file_sources import read_options
from fidfleet.run.live.ranks import Ranks
from fidfleet.run.live.scoring import GivenReference, check_agreement
from fidfleet.run.live.session import Session
from fidfleet.run.live.streamed import ImageStream, fingerprints_of
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import Result
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.live.items import Images, ItemReader

log = logging.getLogger(__name__)

_SAMPLES = sets.SAMPLE_FILES.without("n", "seed", "exclude")
_RUN = sets.RUN.only("store", "device", "shard_size", "batch_size")
_OUTPUTS = sets.OUTPUTS.without("save_samples", "recompute")
_OPTIONS = (
    sets.REFERENCE,
    _SAMPLES.without("samples"),
    sets.MEASURE,
    sets.FORECAST,
    _RUN,
    _OUTPUTS,
    TRAINING,
)
_LABELS = {False: "update(images)", True: "update(images, real=True)"}


class Scorer:
    """Takes images batch by batch, and gives the same `Result` as `fidfleet.score`.

    The network is loaded once, on the device of the first batch, and the reference is extracted
    once. With `distributed=True`, each rank gives `update` its own images, as often as it likes,
    and all ranks call `compute`.
    """

    @with_keywords(*_OPTIONS)
    def __init__(self, reference: Any = None, **options: Any) -> None:
        """Check the options. Nothing is read or loaded until the first `update`.

        The `reference` is anything that `score` takes, or None if `update` will be given it.
        """
        check_keywords(options, *_OPTIONS)
        given = {**options, "samples": (), "reference": () if reference is None else reference}
        self._spec = ScoreSpec(
            _SAMPLES.parse(given, str),
            sets.REFERENCE.parse(given, str),
            sets.MEASURE.parse(given, str),
            _RUN.parse(given, str),
            _OUTPUTS.parse(given, str),
            sets.FORECAST.parse(given, str).forecast,
        )
        self._training, self._has_reference = TRAINING.parse(given, str), reference is not None
        if reference is None and (self._spec.reference.count or self._spec.reference.exclude):
            raise BadInput("reference_count and reference_exclude need a reference.")
        self._session: Session | None = None
        self._given: GivenReference | None = None
        self._was_read = False
        self._real_count = 0  # of the real images from `update`, at the last `reset`
        # These two are keyed by `real`.
        self._streams: dict[bool, ImageStream] = {}
        self._errors: dict[bool, Exception] = {}

    def update(self, images: Any, real: bool = False) -> None:
        """Add a batch. It stays on its device, and the caller may change it afterwards.

        It never waits for other ranks. With `distributed=True` an error is logged, and then raised
        by `compute` on every rank, since the others would wait for a rank that left early. `reset`
        clears it, along with that side's images.

        Args:
            images: An (N, 3, H, W) tensor, or anything else that a loader may yield, such as an
                array, a list of PIL images, or a pair of images and labels.
            real: Add them to the reference, and not to the samples.
        """
        ranks, real = Ranks(self._training.distributed), bool(real)
        try:
            if real not in self._errors:
                reader = ItemReader(_LABELS[real], read_options(self._options(real)))
                for each in reader.read([images], "either"):
                    self._add(each, real, ranks)
        except Exception as error:
            if ranks.count == 1:
                raise
            log.error("Rank %d: %s", ranks.rank, error)
            self._errors[real] = error

    def compute(self, name: str | None = None, tags: dict[str, Any] | None = None) -> Result:
        """Score the samples so far, record the result, and return it on every rank.

        Args:
            name: A name for this result, in place of the scorer's own.
            tags: Tags for this result, such as the step, in addition to the scorer's own.
        """
        ranks = Ranks(self._training.distributed)
        session = ranks.here(lambda: self._ready(ranks, name, tags))
        with GlobalRandom(session.runner.device).preserved():
            check_agreement(session)
            ranks.check_same({"kind of reference": "given" if self._has_reference else "none"})
            streams = (self._stream(session, real) for real in (False, True))
            samples, added = (stream.join(are_parts=True) for stream in streams)
            session.retained |= {shard.id for shard in added.shards}
            if 0 < self._real_count < added.count:
                grown = f"The reference has grown by {added.count - self._real_count:,} images."
                note = f"{grown} To give new ones each time, call reset(real=True)."
                added = replace(added, notes=(*added.notes, note))
            reference = self._with_given(session, added)
            for images, what in ((samples, "samples"), (reference, "real images")):
                if images.count < 2 and not images.statistics:
                    found = "is one" if images.count else "are none"
                    problem = f"A score needs at least two {what}, and there {found}"
                    raise BadInput(f"{problem}. Call {images.label}.")
            return session.finish(samples, reference)

    def reset(self, real: bool = False) -> None:
        """Forget the samples. The reference stays, and a real image given again counts once.

        Args:
            real: Also forget the real images that `update` was given.
        """
        for side in {False, real}:
            self._errors.pop(side, None)
            if self._session and (stream := self._streams.pop(side, None)):
                stream.collector.abandon()
                shards = {shard.id for shard in (*stream.collector.shards, *stream.joined)}
                self._session.forget(shards - self._ids_of_given())
        self._real_count = 0
        if kept := self._streams.get(True):
            known = fingerprints_of(kept.joined)
            kept.collector.skip(known)
            self._real_count = len(known)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the network and all updates, so that a model with a scorer can be copied."""
        return vars(self) | {"_session": None, "_given": None, "_streams": {}, "_errors": {}}

    def _add(self, images: Images, real: bool, ranks: Ranks) -> None:
        if self._session is None:
            self._open(ranks, images)
        assert self._session
        if ranks.count == 1 and self._has_reference and self._given is None:
            with GlobalRandom(self._session.runner.device).preserved():
                self._read_given(self._session).compute()  # fails now, not after all the sampling
        self._stream(self._session, real).add(images)

    def _open(self, ranks: Ranks, first: Images | None) -> Session:
        self._session = Session(
            self._spec, self._training, ranks, first.values.device if first else None
        )
        weakref.finalize(self, self._session.close)
        return self._session

    def _ready(self, ranks: Ranks, name: str | None, tags: dict[str, Any] | None) -> Session:
        """Raise any error of `update`, and return the session with the next result's label."""
        if self._errors:
            raise next(iter(self._errors.values()))
        own, new = self._spec.outputs, _OUTPUTS.parse({"name": name, "tags": tags}, str)
        outputs = replace(own, name=new.name or own.name, tags=own.tags | new.tags)
        session = self._session or self._open(ranks, None)
        session.spec = replace(self._spec, outputs=outputs)
        return session

    def _ids_of_given(self) -> set[str]:
        return {shard.id for shard in self._given.images.shards} if self._given else set()

    def _options(self, real: bool) -> FileSpec:
        assert isinstance(self._spec.samples, FileSpec)
        return self._spec.reference if real else self._spec.samples

    def _stream(self, session: Session, real: bool) -> ImageStream:
        if real not in self._streams:
            self._streams[real] = ImageStream(session, _LABELS[real], self._options(real), real)
        return self._streams[real]

    def _read_given(self, session: Session) -> GivenReference:
        if self._given is None:
            if self._was_read and isinstance(self._spec.reference.source, Iterator):
                raise BadInput("The reference is an iterator that failed. Make a new Scorer.")
            self._was_read = True
            self._given = GivenReference(session, self._spec.reference)
        return self._given

    def _with_given(self, session: Session, added: ImageSet) -> ImageSet:
        """Return the reference that the scorer was created with, and any `added` images."""
        if not self._has_reference:
            return added
        given = self._read_given(session).compute()
        if not added.shards:
            return given
        if given.statistics:
            raise BadInput(
                f"{given.label} holds finished statistics, so real=True cannot add to it."
            )
        shifted = tuple(replace(shard, start=shard.start + given.count) for shard in added.shards)
        both = make_id(given.id, added.id)
        if added.id in session.temporary:
            session.temporary.add(both)
        label, notes = f"{given.label} and {added.label}", given.notes + added.notes
        return replace(
            given,
            id=both,
            label=label,
            kind="live",
            shards=given.shards + shifted,
            drawn_from=None,
            notes=notes,
        )
