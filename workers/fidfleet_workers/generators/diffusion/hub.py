"""Resolves and downloads models on the Hugging Face Hub, using this machine's hub cache."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fidfleet_storage.errors import BadInput, WorkerUnusable, describe
from fidfleet_storage.records.sets import HubModel
from fidfleet_workers.generators.diffusion.folders import Folder, LocalFolder, Source
from fidfleet_workers.generators.diffusion.layout import classify_files
from fidfleet_workers.generators.diffusion.model_index import DISABLED, declared_components

INSTALL_HINT = "--generator diffusers needs more packages: pip install 'fidfleet[diffusers]'"
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class _HubFolder:
    """A `Folder` that lists every file of a hub commit, whether downloaded or not."""

    model: HubModel
    on_hub = True

    @cached_property
    def names(self) -> list[str]:
        """The commit's file names, from the cache if possible and otherwise from the hub."""
        hub, (repository, commit) = _library(), (self.model.repository, self.model.commit)
        with suppress(hub.errors.CachedRepoTreeNotFoundError):
            return [file.path for file in hub.get_cached_repo_tree(repository, revision=commit)]
        if hub.is_offline_mode() and _snapshot(self.model).is_dir():
            return LocalFolder(_snapshot(self.model)).names
        with _reported_as_download_error(self.model):
            return list(hub.HfApi().list_repo_files(repository, revision=commit))

    def read(self, name: str) -> bytes:
        """Read a file, downloading it first if it is not cached."""
        path, model = _snapshot(self.model) / name, self.model
        if not path.is_file():
            with _reported_as_download_error(model):
                path = _library().hf_hub_download(model.repository, name, revision=model.commit)
        return Path(path).read_bytes()


def resolve(name: str, private: bool = True) -> HubModel:
    """Pin `owner/model` or `owner/model@revision` to a commit.

    With `private=False`, no token is sent, and only a model that anyone can download is accepted.
    """
    hub = _library()
    repository, _, revision = name.partition("@")
    if hub.is_offline_mode():
        if private:
            return _resolve_offline(name, repository, revision)
        raise BadInput(
            f"{name} must be a public model, which cannot be checked while HF_HUB_OFFLINE is set. "
            "Unset that, or give the model as a folder."
        )
    try:
        token = None if private else False
        found = hub.HfApi().model_info(repository, revision=revision or None, token=token)
    except Exception as error:
        advice = ", and HF_TOKEN if it is private" if private else ", and that it is public"
        raise BadInput(
            f"{name} is neither a folder nor a model accessible on the Hugging Face Hub "
            f"({describe(error)[:200]}). Check the name{advice}."
        ) from error
    if not private and (found.private or found.gated):
        raise BadInput(f"{name} is private or gated. Give a public model, or a folder.")
    model = HubModel(repository, str(found.sha))
    # Record the branch's commit for later offline runs, since downloading by commit does not.
    if (ref := _ref(repository, revision)) and revision != model.commit:
        with suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(model.commit)
    return model


def _resolve_offline(name: str, repository: str, revision: str) -> HubModel:
    cached = sorted(path.name for path in _cache_of(repository).glob("snapshots/*"))
    ref = _ref(repository, revision)
    commit = ref.read_text().strip() if ref and ref.is_file() else revision
    if not commit and len(cached) == 1:
        commit = cached[0]
    if commit in cached:
        return HubModel(repository, commit)
    advice = f", or name a commit that is there: {repository}@{cached[0]}" if cached else ""
    raise BadInput(
        f"{name} is neither a folder nor in this machine's hub cache, and HF_HUB_OFFLINE is set. "
        f"Download it first with `hf download {repository}`{advice}."
    )


def folder(model: HubModel) -> Folder:
    """Open a hub model as a `Folder`, without downloading its weights."""
    return _HubFolder(model)


def folder_at(path: Path) -> Folder:
    """Open a local file or folder as a `Folder`.

    A path that `download` returned lists its whole repository, not only the downloaded files.
    """
    owner = path.parent.parent.name
    if path.parent.name == "snapshots" and owner.startswith("models--"):
        model = HubModel(owner.removeprefix("models--").replace("--", "/"), path.name)
        if _COMMIT.fullmatch(model.commit) and path == _snapshot(model):
            return _HubFolder(model)
    return LocalFolder(path)


def download(model: HubModel, variant: str | None) -> Path:
    """Download the files that loading will read, and return their folder in the hub cache.

    `model` may be a pipeline, a component or a LoRA. `variant` selects weights, such as "fp16".
    """
    layout = classify_files(Source("checkpoint", folder(model)))
    parts = [part for part in layout.parts if part.subfolder not in DISABLED]
    if layout.index is not None:
        declared = declared_components(layout.index).keys()
        named = [part for part in parts if part.subfolder.removesuffix("_ema") in declared]
        flat = declared - {part.subfolder for part in named}
        parts = named + [part for part in parts if flat and not part.subfolder]
    needed = [part.path(file) for part in parts for file in part.select_files(variant).files]
    needed += [file for lora in layout.loras for file in lora.files]
    if missing := [name for name in needed if not (_snapshot(model) / name).is_file()]:
        with _reported_as_download_error(model):
            patterns = [glob.escape(name) for name in missing]
            _library().snapshot_download(
                model.repository, revision=model.commit, allow_patterns=patterns
            )
    return _snapshot(model)


def _library() -> Any:
    """Import huggingface_hub, which is an optional dependency."""
    try:
        import huggingface_hub.errors
    except ImportError:
        raise WorkerUnusable(INSTALL_HINT) from None
    return huggingface_hub


def _cache_of(repository: str) -> Path:
    root = Path(_library().constants.HF_HUB_CACHE).expanduser()
    return root / f"models--{repository.replace('/', '--')}"


def _snapshot(model: HubModel) -> Path:
    return _cache_of(model.repository) / "snapshots" / model.commit


def _ref(repository: str, revision: str) -> Path | None:
    """Locate the cache file that holds a branch's or tag's commit; None for an unsafe name."""
    if revision.startswith("/") or ".." in revision:
        return None
    return _cache_of(repository) / "refs" / (revision or "main")


@contextmanager
def _reported_as_download_error(model: HubModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise WorkerUnusable(
            f"Cannot download {model.repository} ({describe(error)[:200]}). "
            "Download it yourself and give its folder in place of its name."
        ) from error
