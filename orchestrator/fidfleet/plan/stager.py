"""What the parts of planning share."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage.blobs.attachments import LocalAttachment, attach_file, attach_folder
from fidfleet_storage.blobs.bundles import Files, write_bundle
from fidfleet_storage.errors import BadInput
from fidfleet_storage.locks.gc_holds import hold
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.sets import Attachment, ImageSet
from fidfleet_workers.networks.weights import WeightsFinder
from fidfleet_workers.sources import names
from fidfleet_workers.sources.inputs import Inputs
from fidfleet_workers.sources.locations import File, find, open_file
from fidfleet_workers.sources.places import AllowedSources


@dataclass
class InputStager:
    """Collects the local inputs of a job. They can be read until `lifetime` closes."""

    workspace: Workspace
    progress: Progress
    lifetime: ExitStack
    local: dict[str, Callable[[], Files]] = field(default_factory=dict)
    allowed: AllowedSources | None = (
        None  # where an outsider's inputs may be; None allows any place
    )
    # For a table of captions, by its digest: its bare lines, which release 0.1.0 took instead.
    prompt_lines: dict[str, Attachment] = field(default_factory=dict)

    @cached_property
    def scratch(self) -> Path:
        return self.lifetime.enter_context(self.workspace.cache.scratch())

    @property
    def weights(self) -> WeightsFinder:
        inputs = Inputs(self.workspace.retrying_store, self.workspace.cache, self.local)
        return WeightsFinder(inputs, mirror=self.workspace.settings.weights_mirror)

    def attach(self, location: str, keep: Callable[[str], bool] = lambda name: True) -> Attachment:
        """Hash a file, or those files of a folder that `keep` accepts, locally or on S3."""
        return self._add(self._hash(location, keep))

    def attach_copy(
        self, location: str, keep: Callable[[str], bool] = lambda name: True
    ) -> Attachment:
        """Also copy it into the cache at once, since training may overwrite it at any time."""
        original = self._hash(location, keep)
        copy = self.workspace.cache.attachment(original.record, original.files)
        paths = {name: copy / name if original.record.folder else copy for name in original.paths}
        return self._add(replace(original, paths=paths))

    def attach_json(self, name: str, value: object) -> Attachment:
        path = self._new_path(name)
        path.write_text(json.dumps(value))
        return self._add(attach_file(path))

    @contextmanager
    def aside(self, allowed: AllowedSources | None = None) -> Iterator["InputStager"]:
        """A stager that knows this one's inputs, and whose own are let go when the block ends."""
        with ExitStack() as lifetime:
            yield replace(self, lifetime=lifetime, local=dict(self.local), allowed=allowed)

    def hold(self, job: Job | None) -> None:
        """Keep gc from a job's objects, or with None from all uploads, until `lifetime` closes."""
        self.lifetime.enter_context(hold(self.workspace.retrying_store, job))

    def stage(self) -> None:
        """Upload the local inputs that the store does not have, for workers to read."""
        self.hold(None)
        for digest, files in self.local.items():
            write_bundle(self.workspace.retrying_store, digest, files())

    def copy_from_s3(self, images: ImageSet) -> None:
        """Put a set that is on S3 into the store, so that its owner may change or delete it."""
        self.hold(None)
        inputs = self.weights.inputs
        for shard in images.shards if images.kind == "s3" else ():
            assert shard.content
            files = ((file.name, [file.data]) for file in inputs.images_on_s3(images, shard))
            write_bundle(inputs.store, shard.content, files)

    def _hash(self, location: str, keep: Callable[[str], bool]) -> LocalAttachment:
        found = find(location, self.allowed)
        single, files = found.single, found.files
        if found.by_pattern:
            raise BadInput(f"{location} is a pattern. Give one file or folder.")
        name = names.printable(
            Path(location).resolve().name if single is None else Path(location).name
        )
        if single is not None:
            return attach_file(self._local_copy(single, name))
        # A distributed checkpoint of torch's keeps its index in a hidden file.
        indexes = {f"{n[: n.rfind('/') + 1]}.metadata" for n in files if n.endswith(".distcp")}
        kept = sorted(n for n in files if (n in indexes or not names.is_hidden(n)) and keep(n))
        if not kept:
            raise BadInput(f"{location} holds no files that can be used. Check the path.")
        paths = {inner: self._local_copy(files[inner], "file") for inner in kept}
        return attach_folder(name or "folder", paths)

    def _add(self, attachment: LocalAttachment) -> Attachment:
        self.local[attachment.record.sha256] = attachment.files
        return attachment.record

    def _local_copy(self, file: File, name: str) -> Path:
        if isinstance(file, Path):
            return file
        path = self._new_path(name)
        with self.workspace.cache.writing(), open_file(file) as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy, 16 << 20)
        return path

    def _new_path(self, name: str) -> Path:
        folder = self.scratch / uuid.uuid4().hex
        folder.mkdir()
        return folder / name
