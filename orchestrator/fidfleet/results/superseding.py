"""Decides which stored results are superseded, which means known to be wrong or out of date.

Apart from --recompute, this module exists only because release 0.1.0 stored some wrong scores. Such
a result stays in the store, and is shown with the reason.

A fault is recorded against a set of images, and supersedes every result that was computed from that
set beforehand. Planning records the sets that release 0.1.0 misread. Other faults can be detected
from the stored result or from the job's uploaded inputs.
"""

import json
import uuid
from contextlib import suppress
from typing import Literal

from fidfleet.config.prompts import holds_json
from fidfleet.results.set_checks import odd_sizes
from fidfleet_storage import FIRST_RELEASE
from fidfleet_storage.backends.store import Store
from fidfleet_storage.blobs.bundles import StoredFolder
from fidfleet_storage.errors import BadInput, FidfleetError, Missing, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.result import Result, Superseded
from fidfleet_storage.records.sets import Attachment, Generator
from fidfleet_workers.generators.diffusion.planning import correction

LINES_AS_PROMPTS = "The lines of a JSON file or a table were taken for its captions."


FaultKind = Literal[
    "misread",  # release 0.1.0 scored other images than the request meant
    "refused",  # release 0.1.0 scored this set, which is now refused
    "recomputed",  # its features were deleted by --recompute, whichever release made them
]


def supersede(store: Store, set_id: str, kind: FaultKind, reason: str) -> None:
    """Record a fault against a set, which supersedes the results computed from it so far."""
    # A set can be recomputed many times. The other kinds are recorded only once.
    name = uuid.uuid4().hex if kind == "recomputed" else "0"
    documents.write(store, f"{keys.faults(set_id)}{kind}-{name}.json", Superseded(reason))


def recorded_faults(store: Store, *set_ids: str) -> list[str]:
    """Return the store keys of the faults that are recorded against the given sets."""
    return [key for each in dict.fromkeys(set_ids) for key in list_keys(store, keys.faults(each))]


def recorded_refusal(store: Store, set_id: str) -> str | None:
    """Return why a set that release 0.1.0 scored is now refused, or None if it is not."""
    found = list_keys(store, f"{keys.faults(set_id)}refused-")
    return documents.read(store, found[0], Superseded).reason if found else None


def uses_first_release(result: Result) -> bool:
    """Whether release 0.1.0 computed any of the features behind a result."""
    return FIRST_RELEASE in result.versions.get("fidfleet", ())


def why_superseded(store: Store, result: Result) -> Superseded | None:
    """Return the reason that a stored result is superseded, or None if it is still valid."""
    samples, is_old = result.samples, uses_first_release(result)
    for key in recorded_faults(store, samples.id, result.reference.id):
        if key not in result.faults_seen and (is_old or "/recomputed-" in key):
            return documents.read(store, key, Superseded)
    if not is_old:
        return None
    if not (samples.generator or samples.mixed_sizes) and odd_sizes(samples.resolutions):
        return Superseded("A few images of another size, such as contact sheets, were scored too.")
    if any(key.startswith(keys.faults(samples.id)) for key in result.faults_seen):
        return None  # it was computed after the fault in its samples was recorded
    reason = samples.generator and _fault_in_uploads(store, samples.id, samples.generator)
    return Superseded(reason) if reason else None


def refuse_superseded(result: Result, error: type[FidfleetError] = BadInput) -> None:
    """Raise `error` if a result is superseded, with the reason and what to do."""
    if result.superseded:
        raise error(
            f"The result of job {result.job} is superseded. {result.superseded.reason} "
            "Run its score command again."
        )


def has_json_as_prompts(store: Store, prompts: Attachment) -> bool:
    """Whether uploaded prompts are really the lines of a JSON file, as release 0.1.0 read it.

    Raises `Missing` if the prompts were never uploaded.
    """
    return holds_json(json.loads(StoredFolder(store, prompts).read("")))


def _fault_in_uploads(store: Store, set_id: str, generator: Generator) -> str | None:
    """Look in a generator's uploaded inputs for a fault of release 0.1.0, and describe it.

    Only jobs on a board or a fleet have uploads. Reading them is slow, so the outcome is stored.
    """
    is_diffusers = generator.name == "diffusers" and generator.revision == 1
    if not (is_diffusers or generator.prompts) or store.exists(keys.inspected(set_id)):
        return None
    reason = None
    try:
        if generator.prompts and has_json_as_prompts(store, generator.prompts):
            reason = LINES_AS_PROMPTS
        elif is_diffusers and isinstance(generator.checkpoint, Attachment):
            assets = {
                name: StoredFolder(store, asset)
                for name, asset in generator.assets.items()
                if isinstance(asset, Attachment)
            }
            checkpoint = StoredFolder(store, generator.checkpoint)
            reason = correction(checkpoint, assets, generator.options)
    except (Missing, Unreadable):
        return None
    with suppress(FidfleetError):  # the caller may have read-only access to the store
        if reason:
            supersede(store, set_id, "misread", reason)
        else:
            documents.write(store, keys.inspected(set_id), "Its uploaded inputs show no fault.")
    return reason
