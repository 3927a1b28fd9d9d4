"""Loads the chosen set of weights from a checkpoint into a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

from fidfleet_storage.errors import describe
from fidfleet_workers.checkpoints.analysis import CheckpointAnalysis
from fidfleet_workers.checkpoints.contents import Contents, read_contents
from fidfleet_workers.checkpoints.errors import UnknownKey, WeightsRefused, expands_too_much
from fidfleet_workers.checkpoints.layout import Layout
from fidfleet_workers.checkpoints.names import strip_wrappers
from fidfleet_workers.checkpoints.selection import does_not_fit, select
from fidfleet_workers.checkpoints.sets import WeightSet
from fidfleet_workers.checkpoints.tensors import same_values

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass
class KeyChoice:
    """The user's `--option key=`, and how the `load_weights` calls of a generator used it.

    Attributes:
        key: The name of the set of weights to load, or None if the user gave none.
        checkpoint: The job's `--checkpoint`. Unlike any other file, it must contain the key.
        used: Whether some call loaded the set that the key names.
        notes: Remarks for the result, such as which set was loaded.
        deferred_error: The error from the first file that lacked the key and was loaded without it.
            It is raised when the `default_weights_key` block ends, unless `was_effective`.
        was_effective: Whether the key selected an average, or a set in a file that requires a key.
    """

    key: str | None
    checkpoint: Path | None = None
    used: bool = False
    notes: list[str] = field(default_factory=list)
    deferred_error: UnknownKey | None = None
    was_effective: bool = False


_CURRENT: ContextVar[KeyChoice | None] = ContextVar("default_weights_key", default=None)


@contextmanager
def default_weights_key(key: str | None, checkpoint: Path | None = None) -> Iterator[KeyChoice]:
    """Make `key` the default for every `load_weights` call inside the block.

    That is how `--option key=` reaches a call inside the user's own generator function.

    `checkpoint` is the job's main file, which must contain the key. Any other file that has a
    single set of weights may lack it, provided that the key takes effect in some file.
    """
    choice = KeyChoice(None if key is None else str(key), checkpoint)  # key=1 parses as an int
    token = _CURRENT.set(choice)
    try:
        yield choice
    finally:
        _CURRENT.reset(token)
    if choice.deferred_error and not choice.was_effective:
        raise choice.deferred_error


def _current_choice() -> KeyChoice:
    """The `KeyChoice` of the enclosing `default_weights_key` block, or else an empty one."""
    return _CURRENT.get() or KeyChoice(None)


def load_weights(model: Model, checkpoint: str | Path, key: str | None = None) -> Model:
    """Load a checkpoint's weights into `model`, wherever in the checkpoint they are stored.

    Loading is strict, and nothing in the file is imported or run. Wrapper prefixes such as
    `module.` are ignored. A parameter-only EMA takes its buffers and frozen parameters from
    the raw weights that were saved with it.

    Args:
        model: The module to load into. It is changed in place.
        checkpoint: A torch.save, pickle or safetensors file, the index of a sharded checkpoint, a
            folder of such files, or a torch.distributed.checkpoint folder.
        key: Which set of weights to load, if several fit: a full key such as
            `state_dict.model_ema`, a part of one such as `model_ema`, or `ema` or `raw`. A plain
            state dict has the key `root`. In a generator function the default is `--option key=`. A
            file other than `--checkpoint` may lack that default key if it has a single set of
            weights.

    Returns:
        `model`, in eval mode.

    Raises:
        BadInput: The checkpoint cannot be read, does not fit the model, lacks `key`, or has several
            sets of weights and `key` does not identify one.
    """
    contents = read_contents(Path(checkpoint))
    return load_into_model(model, contents, choose_weights(contents, [model], key))


def choose_weights(
    contents: Contents, models: Sequence[torch.nn.Module], key: str | None
) -> WeightSet:
    """Choose the set of weights to load, and record how `--option key=` was used.

    Args:
        contents: The checkpoint's tensors.
        models: One model for each size that the architecture might have. The `layout` of the result
            says which of them it was matched to.
        key: The set to choose, or None for that of any enclosing `default_weights_key` block.
    """
    layouts = [Layout(model) for model in models]
    if not layouts[0].shapes:
        raise does_not_fit(contents.path.name, models[0], "the model has no weights")
    analysis, choice = CheckpointAnalysis(contents, layouts), _current_choice()
    wanted = choice.key if key is None else str(key)  # --option key=1 parses as an int
    try:
        weights = select(analysis, wanted)
    except UnknownKey as error:
        if key is not None or contents.path == choice.checkpoint or _requires_key(analysis):
            raise
        # The key may be meant for another file, with this one holding a second model such as a VAE.
        choice.deferred_error = choice.deferred_error or error
        name = contents.path.name
        choice.notes.append(f"{name} has one set of weights, so key={wanted} did not apply to it.")
        return select(analysis, None)
    if wanted is not None and wanted == choice.key:
        choice.used = True
        choice.was_effective |= weights.is_average or _requires_key(analysis)
    return weights


def _requires_key(analysis: CheckpointAnalysis) -> bool:
    try:
        select(analysis, None)
    except WeightsRefused:
        return True
    return False


def load_into_model(model: Model, contents: Contents, weights: WeightSet) -> Model:
    """Load the chosen `weights` into `model` strictly, and return the model in eval mode.

    If the checkpoint has other tensors too, their number is added to the result's notes.
    """
    layout, sources = weights.layout, weights.all_sources()
    raw = weights.base or weights
    state = {name.removeprefix(raw.prefix): contents.tensors[name] for name in raw.unexpected}
    used = set(raw.unexpected)
    for name, source in sources.items():
        tensor = contents.tensors[source]
        if tensor.shape != layout.shapes[name] and not contents.could_hold(tensor.numel()):
            raise WeightsRefused(f"{contents.path.name} {expands_too_much()}")
        prefix = weights.prefix if name in weights.sources else raw.prefix
        tied = {source, *(prefix + strip_wrappers(key) for key in layout.state_dict_keys[name])}
        tied &= contents.tensors.keys()
        _check_tied_equal(contents, sorted(tied), model)
        state |= dict.fromkeys(layout.state_dict_keys[name], tensor)
        used |= tied
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        details = str(error).partition("\n")[2]  # torch's first line is only a heading
        reason = " ".join(details.split())[:600].rstrip(".")
        raise does_not_fit(contents.path.name, model, reason or describe(error)) from error
    _note_unused_tensors(contents, weights, used)
    return model.eval()


def _check_tied_equal(contents: Contents, tied: list[str], model: torch.nn.Module) -> None:
    """Check that tied or duplicate tensors are equal, since only one of them is loaded."""
    first, *others = (contents.tensors[name] for name in tied)
    if not all(same_values(first, other) for other in others):
        reason = f"the model ties {' and '.join(tied[:2])}, and the file has different values"
        raise does_not_fit(contents.path.name, model, reason)
    for name in tied:
        if not all(same_values(first, other) for other in contents.duplicates.get(name, ())):
            raise WeightsRefused(
                f"{contents.path.name} has different tensors that are all called {name}, once "
                "prefixes such as `module.` are dropped. Save each set under a key of its own."
            )


def _note_unused_tensors(contents: Contents, weights: WeightSet, used: set[str]) -> None:
    count = sum(name not in used and not at.is_array for name, at in contents.locations.items())
    if not count:
        return
    is_root = weights.key == "root"
    loaded = "the top-level weights" if is_root else f"the weights under {weights.key}"
    borrowed = weights.all_sources().keys() - weights.sources.keys()
    if weights.base and borrowed:
        frozen = len(borrowed.intersection(weights.layout.parameters))
        counts = {"parameter": frozen, "buffer": len(borrowed) - frozen}
        taken = " and ".join(_count(n, noun) for noun, n in counts.items() if n)
        loaded += f", with {taken} from {weights.base.key},"
    note = f"Loaded {loaded} and ignored {_count(count, 'other tensor')} of the checkpoint."
    _current_choice().notes.append(note)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
