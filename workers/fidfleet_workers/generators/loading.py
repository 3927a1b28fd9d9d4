"""Loads the generator that a job's record describes."""

import inspect
import pkgutil
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput, FidfleetError, WorkerUnusable, describe
from fidfleet_storage.records.sets import Attachment, Generator, HubModel
from fidfleet_workers.checkpoints import default_weights_key
from fidfleet_workers.generators.batch import Sampler
from fidfleet_workers.generators.diffusion import hub
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.generators.libraries import is_library
from fidfleet_workers.generators.options import load_options, with_other_options
from fidfleet_workers.generators.registry import kind_of
from fidfleet_workers.generators.user_code import fresh_imports, is_hashed
from fidfleet_workers.runtime.devices import is_out_of_memory
from fidfleet_workers.runtime.torch_settings import TorchSettings
from fidfleet_workers.sources.inputs import Inputs


@dataclass(frozen=True)
class LoadedGenerator:
    """A generator that is ready to sample.

    Attributes:
        sample: Maps a `Batch` to images.
        prompts: All of the job's prompts, if it has any.
        check_imports: Raises BadInput if the generator has imported user code that is not hashed.
        torch_settings: The global torch settings, such as TF32, to apply while it runs.
        notes: Remarks from loading, for the result.
        with_options: Given another request's options, returns the same model set up for them, or
            None if it must be loaded again. Only the latest that it returned may be used.
    """

    sample: Sampler
    prompts: list[str] | None
    check_imports: Callable[[], None]
    torch_settings: TorchSettings
    notes: tuple[str, ...]
    with_options: Callable[[Mapping[str, Any]], "LoadedGenerator | None"] = lambda options: None


def load_generator(
    generator: Generator, inputs: Inputs, device: torch.device, lifetime: ExitStack
) -> LoadedGenerator:
    """Fetch a generator's files and call its load function.

    Its `with_options` then applies the options that are not the load function's.
    The global random state is seeded during the call, so that a layer that the checkpoint leaves
    out is initialised identically on every worker.

    Args:
        generator: The job's generator record.
        inputs: Fetches the checkpoint, assets, prompts and shipped code.
        device: The device to load the model onto.
        lifetime: The user's modules stay imported, and its files cached, until this stack closes.
    """

    def local(model: Attachment | HubModel) -> Path:
        """Download a checkpoint, asset or code if necessary, and return its local path."""
        if isinstance(model, HubModel):
            return hub.download(model, generator.options.get("variant"))
        return lifetime.enter_context(inputs.attachment(model))

    checkpoint = local(generator.checkpoint) if generator.checkpoint else None
    assets = {name: local(asset) for name, asset in generator.assets.items()}
    prompts = inputs.prompts(generator)

    built_in, torch_settings = kind_of(generator.name).loader, TorchSettings()
    check_imports: Callable[[], None] = lambda: None  # noqa: E731
    if built_in is None:
        root = local(generator.snapshot) if generator.snapshot else Path.cwd()
        check_imports = lifetime.enter_context(fresh_imports(generator, root))
    with (
        reported_as_bad_input(f"Loading {generator.name}"),
        torch_settings.applied(),
        GlobalRandom(device).seeded(0),
    ):
        load = pkgutil.resolve_name(built_in or generator.name)
        if built_in is None:
            _check_is_user_code(generator, load)
        options = load_options(load, generator.options)
        # If `load` has no `key` parameter, --option key goes to the `load_weights` that it calls.
        key = None if "key" in inspect.signature(load).parameters else generator.options.get("key")
        with default_weights_key(key, checkpoint) as choice:
            sample = load(checkpoint, device, **options, **assets)
    if not callable(sample):
        raise BadInput(
            f"{generator.name} returned {type(sample).__name__}. "
            "It must return a function that takes a fidfleet.Batch."
        )
    if key is not None and "key" not in options and not choice.used:
        raise BadInput(
            f"{generator.name} has no parameter called key, and no call of fidfleet.load_weights "
            "that could take it. Add one, or leave --option key out."
        )
    check_imports()

    def loaded(sampler: Sampler, source: object) -> LoadedGenerator:
        notes = (*choice.notes, *getattr(source, "notes", ()))
        return LoadedGenerator(sampler, prompts, check_imports, torch_settings, notes, with_options)

    def with_options(wanted: Mapping[str, Any]) -> LoadedGenerator | None:
        if kind_of(generator.name).sampler_options:
            with reported_as_bad_input(f"Loading {generator.name}"):
                sampler = sample.with_options(wanted)
            return loaded(sampler, sampler)
        if make_id(load_options(load, wanted)) != make_id(options):  # unlike ==, tells 1 from True
            return None
        return loaded(with_other_options(sample, load, wanted, generator.name), sample)

    return loaded(sample, sample)


def _check_is_user_code(generator: Generator, load: object) -> None:
    """Refuse a load function that the user's module merely imports from a library.

    Otherwise, allowing the module `mine` on a worker would also allow `mine:torch.load`.
    """
    home = getattr(getattr(load, "func", load), "__module__", None)  # unwraps functools.partial
    if not generator.snapshot and home not in generator.code:
        raise BadInput(
            f"{generator.name} is not a function of your own code. Define one there, and name it."
        )


@contextmanager
def reported_as_bad_input(
    action: str, suspect: str = "the generator, its checkpoint and its options"
) -> Iterator[None]:
    """Convert an exception in the user's code to BadInput, unless the machine is at fault.

    `action` begins the message, as in "Loading mine:load", and `suspect` says what to check.
    A missing module becomes WorkerUnusable. Out-of-memory and accelerator errors pass through.
    """
    try:
        yield
    except (FidfleetError, torch.AcceleratorError):
        raise
    except SystemExit as error:
        origin = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals
        if not (is_hashed(origin) or origin.get("__name__") == "argparse"):
            raise  # the exit came from a signal handler, not from the generator
        raise BadInput(
            f"{action} tried to end the process. Keep sys.exit() and the parsing of arguments "
            'under `if __name__ == "__main__":`.'
        ) from error
    except ModuleNotFoundError as error:
        raise WorkerUnusable(f"{action} failed: {error}. Install it on this machine.") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        places = [
            f" at {frame.filename}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_absolute()
            and not is_library(Path(frame.filename))
            and "fidfleet_workers" not in frame.filename
        ]
        raise BadInput(
            f"{action} failed{places[-1] if places else ''} ({describe(error)}). Check {suspect}."
        ) from error
