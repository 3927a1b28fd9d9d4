"""Turns a generator's record into a function that can be called."""

import inspect
import json
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from fidfleet_storage.errors import BadInput, FidfleetError, WorkerUnusable, describe
from fidfleet_storage.records.sets import Attachment, Generator, HubModel
from fidfleet_workers.checkpoints import chosen_key
from fidfleet_workers.generators import hub
from fidfleet_workers.generators.batch import Sampler
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.generators.libraries import is_library
from fidfleet_workers.generators.registry import kind_of
from fidfleet_workers.generators.user_code import fresh_imports, is_hashed
from fidfleet_workers.runtime.devices import is_out_of_memory
from fidfleet_workers.runtime.torch_settings import TorchSettings
from fidfleet_workers.sources.inputs import Inputs


@dataclass(frozen=True)
class LoadedGenerator:
    sample: Sampler
    prompts: list[str] | None
    check_imports: Callable[[], None]
    torch_settings: TorchSettings
    notes: tuple[str, ...]


def load_generator(
    generator: Generator, inputs: Inputs, device: torch.device, lifetime: ExitStack
) -> LoadedGenerator:
    """The user's modules stay imported until `lifetime` closes."""

    def local(model: Attachment | HubModel) -> Path:
        if isinstance(model, HubModel):
            return hub.download(model, generator.options.get("variant"))
        return inputs.attachment(model)

    checkpoint = local(generator.checkpoint) if generator.checkpoint else None
    assets = {name: local(asset) for name, asset in generator.assets.items()}
    listed = generator.prompts
    prompts = json.loads(inputs.attachment(listed).read_bytes()) if listed else None

    built_in, torch_settings = kind_of(generator.name).loader, TorchSettings()
    check_imports: Callable[[], None] = lambda: None  # noqa: E731
    if built_in is None:
        root = inputs.attachment(generator.snapshot) if generator.snapshot else Path.cwd()
        check_imports = lifetime.enter_context(fresh_imports(generator, root))
    with (
        reported_as_bad_input(f"Loading {generator.name}"),
        torch_settings.applied(),
        # Seeded, so that a layer that the checkpoint leaves out is the same on every worker.
        GlobalRandom(device).seeded(0),
    ):
        load = pkgutil.resolve_name(built_in or generator.name)
        if built_in is None:
            _check_is_user_code(generator, load)
        options = dict(generator.options)
        # A function with no such parameter leaves the key to the `load_weights` that it calls.
        parameters = inspect.signature(load).parameters
        key = None if "key" in parameters else options.get("key")
        if key is not None and all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            del options["key"]
        with chosen_key(key, checkpoint) as choice:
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
    notes = (*choice.notes, *getattr(sample, "notes", ()))
    return LoadedGenerator(sample, prompts, check_imports, torch_settings, notes)


def _check_is_user_code(generator: Generator, load: object) -> None:
    """Allowing a module must not allow all that it imports, as in `mine:torch.load`."""
    home = getattr(getattr(load, "func", load), "__module__", None)  # sees through a partial
    if not generator.snapshot and home not in generator.code:
        raise BadInput(
            f"{generator.name} is not a function of your own code. Define one there, and name it."
        )


@contextmanager
def reported_as_bad_input(action: str) -> Iterator[None]:
    """Report a generator's exception as bad input, unless the machine is at fault."""
    try:
        yield
    except (FidfleetError, torch.AcceleratorError):
        raise
    except SystemExit as error:
        origin = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals
        if not (is_hashed(origin) or origin.get("__name__") == "argparse"):
            raise  # a signal's handler is ending the process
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
            f"{action} failed{places[-1] if places else ''} ({describe(error)}). "
            "Check the generator, its checkpoint and its options."
        ) from error
