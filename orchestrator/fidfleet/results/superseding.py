"""Tells which stored results are wrong. They stay in the store, and say why.

A fault belongs to a set, and so to every result that was made from that set before the fault was
recorded. Planning records the sets that release 0.1.0 read wrongly. Some faults also show in what
the store itself holds.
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
from fidfleet_storage.errors import FidfleetError, Missing, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.result import Result, Superseded
from fidfleet_storage.records.sets import Attachment, Generator
from fidfleet_workers.generators.diffusion.planning import correction

LINES_AS_PROMPTS = "The lines of a JSON file or a table were taken for its captions."


FaultKind = Literal[
    "misread",  # release 0.1.0 took another request for this set
    "refused",  # release 0.1.0 scored this set, which is now refused
    "recomputed",  # its features were deleted by --recompute, whichever release made them
]


def supersede(store: Store, set_id: str, kind: FaultKind, reason: str) -> None:
    name = uuid.uuid4().hex if kind == "recomputed" else "0"
    documents.write(store, f"{keys.faults(set_id)}{kind}-{name}.json", Superseded(reason))


def recorded_faults(store: Store, *set_ids: str) -> list[str]:
    """Their keys."""
    return [key for each in dict.fromkeys(set_ids) for key in list_keys(store, keys.faults(each))]


def recorded_refusal(store: Store, set_id: str) -> str | None:
    found = list_keys(store, f"{keys.faults(set_id)}refused-")
    return documents.read(store, found[0], Superseded).reason if found else None


def uses_first_release(result: Result) -> bool:
    return FIRST_RELEASE in result.versions.get("fidfleet", ())


def why_superseded(store: Store, result: Result) -> Superseded | None:
    samples, is_old = result.samples, uses_first_release(result)
    for key in recorded_faults(store, samples.id, result.reference.id):
        if key not in result.faults_seen and (is_old or "/recomputed-" in key):
            return documents.read(store, key, Superseded)
    if not is_old:
        return None
    if not (samples.generator or samples.mixed_sizes) and odd_sizes(samples.resolutions):
        return Superseded("A few images of another size, such as contact sheets, were scored too.")
    is_new = any(key.startswith(keys.faults(samples.id)) for key in result.faults_seen)
    if (
        samples.generator
        and not is_new
        and (reason := _fault_in_uploads(store, samples.id, samples.generator))
    ):
        return Superseded(reason)
    return None


def superseded_message(result: Result) -> str:
    """Why a superseded result is refused, and what to do about it."""
    assert result.superseded
    return (
        f"The result of job {result.job} is superseded. {result.superseded.reason} "
        "Run its score command again."
    )


def has_json_as_prompts(store: Store, prompts: Attachment) -> bool:
    """Raises `Missing` unless the prompts have been uploaded."""
    return holds_json(json.loads(StoredFolder(store, prompts).read("")))


def _fault_in_uploads(store: Store, set_id: str, generator: Generator) -> str | None:
    """Boards and fleets keep a job's inputs. The answer is stored, since reading them is slow."""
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
            reason = correction(
                StoredFolder(store, generator.checkpoint), assets, generator.options
            )
    except (Missing, Unreadable):
        return None
    with suppress(FidfleetError):  # a reader may have no right to write
        if reason:
            supersede(store, set_id, "misread", reason)
        else:
            documents.write(store, keys.inspected(set_id), "Its uploaded inputs show no fault.")
    return reason
