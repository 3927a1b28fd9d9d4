"""Hashes a job's local input files, and uploads them if workers will need them."""

import json
import shutil
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from fidfleet.config.specs import RunSpec
from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage.backends.store import Store
from fidfleet_storage.blobs.attachments import LocalAttachment, attach_file, attach_folder
from fidfleet_storage.blobs.bundles import Files, write_bundle
from fidfleet_storage.errors import BadInput
from fidfleet_storage.locks.gc_holds import hold, hold_uploads
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.sets import Attachment, ImageSet, Shard
from fidfleet_workers.sources import names
from fidfleet_workers.sources.allowlist import AllowedSources
from fidfleet_workers.sources.inputs import Inputs
from fidfleet_workers.sources.locations import File, find, open_file

T = TypeVar("T")


@dataclass
class InputStager:
    """Collects the local inputs of a job while it is planned.

    Planning `attach`es each file, which hashes it and remembers where it is. A job in this process
    then reads it in place, through `inputs`. For a fleet, `stage` uploads it to the store.

    Attributes:
        workspace: The store, cache and broker.
        progress: Shows the progress of hashing and scoring.
        lifetime: Holds open archives, scratch files, cached copies and gc holds until it closes.
        local: By digest, a function that reads each attached input.
        allowed: The locations that a board's entry may read from. None allows all.
        prompt_lines: Maps the digest of parsed prompts to the attachment that release 0.1.0 made
            from the same file's raw lines. It serves only to find that release's wrong scores.
        remembered: What `once` has worked out. None unless this is `for_many_jobs`.
    """

    workspace: Workspace
    progress: Progress
    lifetime: ExitStack
    local: dict[str, Callable[[], Files]] = field(default_factory=dict)
    allowed: AllowedSources | None = None
    prompt_lines: dict[str, Attachment] = field(default_factory=dict)
    remembered: dict[Hashable, Any] | None = None

    @cached_property
    def scratch(self) -> Path:
        """A temporary folder, which is deleted when `lifetime` closes."""
        return self.lifetime.enter_context(self.workspace.cache.scratch())

    @property
    def store(self) -> Store:
        """The workspace's store, with retries."""
        return self.workspace.retrying_store

    @property
    def inputs(self) -> Inputs:
        """Where this process finds the job's inputs: on its own disk first, then in the store."""
        return replace(self.workspace.inputs, local=self.local)

    def attach(self, location: str, keep: Callable[[str], bool] = lambda name: True) -> Attachment:
        """Hash a file, or those files of a folder that `keep` accepts, locally or on S3."""
        return self._add(self._hash(location, keep))

    def attach_copy(
        self, location: str, keep: Callable[[str], bool] = lambda name: True
    ) -> Attachment:
        """Like `attach`, but copy it into the cache now, since training may overwrite it."""
        if self.remembered is not None:
            return self.once((location, keep), lambda: self.attach(location, keep))
        original = self._hash(location, keep)
        cached = self.workspace.cache.attachment(original.record, original.files)
        copy = self.lifetime.enter_context(cached)
        paths = {name: copy / name if original.record.folder else copy for name in original.paths}
        return self._add(replace(original, paths=paths))

    def attach_json(self, name: str, value: object) -> Attachment:
        """Attach `value` as a JSON file called `name`."""
        path = self._new_path(name)
        path.write_text(json.dumps(value))
        return self._add(attach_file(path))

    @contextmanager
    def nested(self, allowed: AllowedSources | None = None) -> Iterator["InputStager"]:
        """Yield a stager for one job of several, which may read only from `allowed`.

        It inherits this stager's inputs, and releases those that it adds when the block ends.
        """
        with ExitStack() as lifetime:
            yield replace(self, lifetime=lifetime, local=dict(self.local), allowed=allowed)

    def for_many_jobs(self) -> "InputStager":
        """Return a stager that reads each input once, however many jobs are planned with it.

        It copies a checkpoint only when that is loaded, since the cache may not hold them all.
        """
        return replace(self, remembered={})

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Return `work()`. A stager `for_many_jobs` calls it only once for each `key`."""
        if self.remembered is None:
            return work()
        if key not in self.remembered:
            self.remembered[key] = work()
        found: T = self.remembered[key]
        return found

    def only_for(self, job: Job) -> "InputStager":
        """Return a stager with just those local inputs that `job` needs."""
        needed = {digest for kind, digest in job.keeps() if kind == "upload"}
        return replace(self, local={k: files for k, files in self.local.items() if k in needed})

    def hold(self, job: Job) -> None:
        """Protect a job's objects from gc until `lifetime` closes."""
        self.lifetime.enter_context(hold(self.store, job))

    def stage(self) -> None:
        """Upload the local inputs that the store does not have, for workers to read."""
        self._upload(self.local)

    def copy_from_s3(self, images: ImageSet) -> None:
        """Copy a set from S3 into the store, so that its owner may change or delete it."""

        def files(shard: Shard) -> Files:
            return ((file.name, file.pieces) for file in self.inputs.images_on_s3(images, shard))

        if images.kind == "s3":
            self._upload({str(shard.content): partial(files, shard) for shard in images.shards})

    def _upload(self, bundles: Mapping[str, Callable[[], Files]]) -> None:
        """Store bundles by digest, and protect them from gc until `lifetime` closes."""
        if bundles:
            self.lifetime.enter_context(hold_uploads(self.store, bundles))
        for digest, files in bundles.items():
            write_bundle(self.store, digest, files())

    def _hash(self, location: str, keep: Callable[[str], bool]) -> LocalAttachment:
        found = find(location, self.allowed)
        single, files = found.single, found.files
        if found.by_pattern:
            raise BadInput(f"{location} is a pattern. Give one file or folder.")
        if single is not None:
            return attach_file(self._local_copy(single, names.printable(Path(location).name)))
        # Hidden files are skipped, except the index of a torch distributed checkpoint.
        indexes = {f"{n[: n.rfind('/') + 1]}.metadata" for n in files if n.endswith(".distcp")}
        kept = sorted(n for n in files if (n in indexes or not names.is_hidden(n)) and keep(n))
        if not kept:
            raise BadInput(f"{location} holds no files that can be used. Check the path.")
        paths = {inner: self._local_copy(files[inner], "file") for inner in kept}
        return attach_folder(names.printable(Path(location).resolve().name) or "folder", paths)

    def _add(self, attachment: LocalAttachment) -> Attachment:
        self.local[attachment.record.sha256] = attachment.files
        return attachment.record

    def _local_copy(self, file: File, name: str) -> Path:
        if isinstance(file, Path):
            return file
        path = self._new_path(name)

        def download() -> None:
            with open_file(file) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, 16 << 20)

        self.workspace.cache.with_room(download)
        return path

    def _new_path(self, name: str) -> Path:
        folder = self.scratch / uuid.uuid4().hex
        folder.mkdir()
        return folder / name


@contextmanager
def open_stager(
    settings: RunSpec, progress: bool = True, check_broker: bool = True
) -> Iterator[InputStager]:
    """Yield a stager that is connected to the store and, with `check_broker`, to any broker.

    Connecting first reveals a mistyped address before a large set has been hashed.
    """
    workspace = Workspace.connect(settings)
    if check_broker and settings.broker:
        workspace.check_broker()
    with ExitStack() as lifetime:
        yield InputStager(workspace, Progress(progress), lifetime)
