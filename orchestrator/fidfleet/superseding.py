"""Tells which of release 0.1.0's results are wrong. They stay in the store, and say why.

A fault belongs to a set, and so to every job that used it. Planning records the sets that it
finds to have been read wrongly. Some faults also show in what the store itself holds.
"""

import json
from contextlib import suppress

from fidfleet.plan.prompts import is_json_document
from fidfleet.set_checks import odd_sizes
from fidfleet_storage import FIRST_RELEASE, documents, keys
from fidfleet_storage.bundles import StoredFolder
from fidfleet_storage.errors import FidfleetError, Missing, Unreadable
from fidfleet_storage.records.result import Result, Superseded
from fidfleet_storage.records.sets import Attachment, Generator
from fidfleet_storage.store import Store
from fidfleet_workers.generators.diffusion.planning import correction

LINES_AS_PROMPTS = "The lines of a JSON file or a table were taken for its captions."


def supersede(store: Store, set_id: str, reason: str) -> None:
    documents.write(store, keys.superseded(set_id), Superseded(reason))


def recorded_fault(store: Store, set_id: str) -> Superseded | None:
    try:
        return documents.read(store, keys.superseded(set_id), Superseded)
    except Missing:
        return None


def uses_first_release(result: Result) -> bool:
    return FIRST_RELEASE in result.versions.get("fidfleet", ())


def fault_of(store: Store, result: Result) -> Superseded | None:
    """It costs no request for a result that no part of the first release went into."""
    if not uses_first_release(result):
        return None
    samples = result.samples
    if found := recorded_fault(store, samples.id) or recorded_fault(store, result.reference.id):
        return found
    if not (samples.generator or samples.mixed_sizes) and odd_sizes(samples.resolutions):
        return Superseded("A few images of another size, such as contact sheets, were scored too.")
    if samples.generator and (reason := _fault_in_uploads(store, samples.id, samples.generator)):
        return Superseded(reason)
    return None


def has_json_as_prompts(store: Store, prompts: Attachment) -> bool:
    """Raises `Missing` unless the prompts have been uploaded."""
    return is_json_document(json.loads(StoredFolder(store, prompts).read("")))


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
            supersede(store, set_id, reason)
        else:
            documents.write(store, keys.inspected(set_id), "Its uploaded inputs show no fault.")
    return reason
