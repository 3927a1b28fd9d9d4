"""`score` for a request with something in memory, or with several ranks."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

from fidfleet.config.option_sets import SCORE
from fidfleet.config.specs import FileSpec, GeneratorSpec, ScoreSpec
from fidfleet.config.training import TrainingSpec
from fidfleet.plan.file_sources import is_array, is_live
from fidfleet.plan.job import list_samples
from fidfleet.plan.prompt_order import check_prompt_order
from fidfleet.plan.reference import list_reference
from fidfleet.plan.requirements import check_count, check_forecast_of, check_reference
from fidfleet.run import saving
from fidfleet.run.live.generated import generate, plan_live_generator
from fidfleet.run.live.planned import PlannedSet
from fidfleet.run.live.ranks import Ranks
from fidfleet.run.live.reading import read_set
from fidfleet.run.live.session import Session
from fidfleet.run.local_executor import check_whole_reference
from fidfleet.run.rechecking import check_stored_reference
from fidfleet.run.reuse import discard_samples
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import keys
from fidfleet_storage.records.result import Result
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.live.generator import LiveGenerator, name_of


def score_live(given: Mapping[str, Any], training: TrainingSpec) -> Result:
    """Score in this process, or on all ranks. `given` has the keywords of Python's `score`."""
    ranks = Ranks(training.distributed)
    spec, generator = ranks.here(lambda: _parse(given))
    device = generator.device if generator else None
    session = ranks.here(lambda: Session(spec, training, ranks, device))
    with closing(session), GlobalRandom(session.runner.device).preserved():
        samples = spec.samples
        planned: ImageSet | None
        check_agreement(session)
        if destination := spec.outputs.save_samples:
            saving.check_destination(destination)
        if generator and isinstance(samples, GeneratorSpec):
            planned, prompts = ranks.first(partial(plan_live_generator, session, samples))
            make = partial(generate, session, generator, planned, prompts)
        elif isinstance(samples, FileSpec) and _is_streamed(session, samples):
            planned, make = None, partial(read_set, session, samples, False)
        else:
            plan = partial(list_samples, samples, session.metrics, session.stager)
            shared = PlannedSet(
                session, plan, samples.source if isinstance(samples, FileSpec) else samples.model
            )
            planned, make = shared.images, partial(_compute, session, shared)
        if planned:
            check_count(session.metrics, planned.label, planned.count)
        if planned and spec.forecast:
            check_forecast_of(planned, session.protocols, spec.forecast)
            ranks.first(partial(check_prompt_order, planned, spec.forecast, session.stager))
        # Sampling is the expensive part, so everything else that can fail comes before it.
        reference = GivenReference(session, spec.reference).compute()
        with session.recording_failure(planned, reference):
            ranks.each(lambda: session.runner.prepare(session.protocols))
            made = checked(make())
        return session.finish(made, reference)


def _parse(given: Mapping[str, Any]) -> tuple[ScoreSpec, LiveGenerator | None]:
    if given.get("broker"):
        raise BadInput("Ranks, and anything in memory, are scored in place. Leave out broker.")
    if not callable(function := given.get("generator")):
        return SCORE.parse(given, str), None
    if name := next(filter(given.get, ("checkpoint", "options", "assets", "code")), None):
        raise BadInput(f"A generator that is a function takes no {name}. Load it yourself.")
    return SCORE.parse({**given, "generator": name_of(function)}, str), LiveGenerator(function)


class GivenReference:
    """A reference of any kind, which is read or planned once for any number of scores."""

    def __init__(self, session: Session, spec: FileSpec) -> None:
        self._session, self._spec, self._planned, ranks = session, spec, None, session.ranks
        if _is_streamed(session, spec):
            self.images = checked(read_set(session, spec, is_reference=True))
        else:
            measure, protocol = session.spec.measure, session.protocols[0]
            needs_images = any(metric.needs_reference_images for metric in session.metrics)
            plan = partial(list_reference, spec, measure, protocol, session.stager, needs_images)
            self._planned = PlannedSet(session, plan, spec.source)
            self.images = self._planned.images
            ranks.first(lambda: check_stored_reference(self.images, session.stager))
        check_reference(session.metrics, session.protocols, self.images)
        self._is_checked = False

    def compute(self) -> ImageSet:
        """Compute whichever of its shards are missing, check the whole set, and return it."""
        session, images = self._session, self.images
        if self._planned:
            self._planned.compute(session.wanted(True, images.statistics))
        elif not isinstance(self._spec.source, Iterator) and session.ranks.first(self._was_deleted):
            images = self.images = checked(read_set(session, self._spec, is_reference=True))
        if not self._is_checked:
            check = partial(check_whole_reference, images, session.protocols[0], session.layered)
            session.ranks.first(check)
            self._is_checked = True
        return images

    def _was_deleted(self) -> bool:
        """Whether `gc` has taken any of a live reference's shards since it was read."""
        store = self._session.layered.store
        return not all(store.keys(keys.shard(shard.id)) for shard in self.images.shards)


def check_agreement(session: Session) -> None:
    """Refuse ranks whose requests differ in anything but where their inputs are."""
    samples, reference = session.spec.samples, session.spec.reference
    options: dict[str, object] = {
        "protocol and weights": ", ".join(map(str, session.protocols)),
        "metrics": ", ".join(metric.name for metric in session.metrics),
        "forecast": session.spec.forecast,
        "batch_size": session.spec.run.batch_size,
        "shard_size": session.spec.run.shard_size,
        "recompute": session.spec.outputs.recompute,
    }
    if isinstance(samples, GeneratorSpec):
        options |= asdict(samples.sampling) | {"value_range": samples.model.value_range}
        del options["prompts"]
    for prefix, files in (("", samples), ("reference_", reference)):
        if isinstance(files, FileSpec):
            options |= {prefix + name: v for name, v in vars(files).items() if name != "source"}
            kind = "images in memory" if _is_streamed(session, files) else "files"
            options[f"kind of {prefix.strip('_') or 'samples'}"] = kind
    session.ranks.check_same(options)


def checked(images: ImageSet) -> ImageSet:
    """Return a set that came from memory, unless it is too small to score."""
    if images.count < 2:
        count = "one image" if images.count else "no images"
        raise BadInput(
            f"{images.label} gave {count}, and a score needs at least two. "
            "An iterator can be read only once."
        )
    return images


def _is_streamed(session: Session, spec: FileSpec) -> bool:
    """Whether a set is read from memory. An array is, if each rank may have given its own part."""
    return is_live(spec.source) or (session.ranks.count > 1 and is_array(spec.source))


def _compute(session: Session, planned: PlannedSet) -> ImageSet:
    if session.spec.outputs.recompute:
        session.ranks.first(lambda: discard_samples(planned.images, session.stager.store))
    planned.compute(session.wanted(is_reference=False))
    return planned.images
