"""Checks each thing that a job depends on. A failed check says how to fix it."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from fidfleet.config.specs import MeasureSpec, RunSpec
from fidfleet.plan.job import pin_protocols
from fidfleet.plan.stager import InputStager
from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage import FORMAT, VERSION
from fidfleet_storage.backends.put_if_absent import check_put_if_absent
from fidfleet_storage.errors import FidfleetError, WorkerUnusable
from fidfleet_storage.formats import keys
from fidfleet_workers.networks.weights import find_weights


@dataclass(frozen=True)
class Finding:
    """The outcome of one check: what was found, or what is wrong and how to fix it."""

    check: str
    ok: bool
    message: str


def run_checks(settings: RunSpec, measure: MeasureSpec) -> list[Finding]:
    """Check the store, broker, workers, weights and device, as far as each can be reached."""
    workspace = Workspace(settings)
    findings = [_finding("store", _store, workspace)]
    if findings[0].ok:  # the broker, worker and weights checks all need the store
        findings.append(_finding("broker", _broker, workspace))
        if workspace.settings.broker and findings[-1].ok:
            findings.append(_finding("workers", _workers, workspace))
        findings.append(_finding("weights", partial(_weights, measure), workspace))
    return [*findings, _finding("device", _device, workspace)]


def _finding(name: str, check: Callable[[Workspace], str], workspace: Workspace) -> Finding:
    try:
        return Finding(name, True, check(workspace))
    except FidfleetError as error:
        return Finding(name, False, str(error))


def _store(workspace: Workspace) -> str:
    store, key = workspace.store, keys.PROBES + uuid.uuid4().hex
    store.create(key, b"first")
    try:
        check_put_if_absent(store, key, b"second")
        content, listed = store.get(key), store.keys(key)
    finally:
        store.delete(key)
    if content != b"first":
        raise WorkerUnusable(
            f"{store.url} does not return the bytes that were just written. Use another store."
        )
    if listed != [key]:
        raise WorkerUnusable(
            f"{store.url} does not list an object that was just written. Use another store."
        )
    return f"{store.url} reads, writes, lists, deletes and honours put-if-absent."


def _broker(workspace: Workspace) -> str:
    if not workspace.settings.broker:
        return "None is set, so jobs run in one process."
    workspace.broker.ping()
    workspace.broker.check_room()
    if workspace.broker.has_dispatcher():
        return "Redis answers, and jobs are being dispatched."
    return "Redis answers. Detached jobs will need `fidfleet orchestrator`."


def _workers(workspace: Workspace) -> str:
    fleet = workspace.broker.fleet()
    workers = [worker.info for worker in fleet.workers]
    if not workers:
        raise WorkerUnusable(
            "There are none. Start `fidfleet worker` with the same store and broker."
        )
    others = [w for w in workers if (w.version, w.format) != (VERSION, FORMAT)]
    if others:
        listed = ", ".join(f"{worker.name} has {worker.version}" for worker in others[:5])
        raise WorkerUnusable(f"This is {VERSION}, but {listed}. Install one version everywhere.")
    if unwell := [f"{each.name}: {each.trouble.message}" for each in fleet.workers if each.trouble]:
        raise WorkerUnusable(f"{len(unwell)} of {len(workers)} set aside. {' '.join(unwell[:5])}")
    return f"{len(workers)} running, all of version {VERSION}."


def _weights(measure: MeasureSpec, workspace: Workspace) -> str:
    with ExitStack() as lifetime:
        stager = InputStager(workspace, Progress(False), lifetime)
        protocols = pin_protocols(measure, stager)
        for protocol in protocols:
            find_weights(protocol, stager.inputs)
    return f"Here and checked by hash: {'; '.join(map(str, protocols))}."


def _device(workspace: Workspace) -> str:
    from fidfleet_workers.runtime.cpus import usable_cpus
    from fidfleet_workers.runtime.devices import device_name, open_device  # torch is slow to import

    name = device_name(open_device(workspace.settings.device))
    return f"{name} works, with {usable_cpus()} CPU cores."
