"""Fills a model from a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch

from fidfleet_storage.errors import describe
from fidfleet_workers.checkpoints.choice import current_choice
from fidfleet_workers.checkpoints.contents import Contents, read_contents
from fidfleet_workers.checkpoints.errors import UnknownKey, WeightsRefused, unfolds
from fidfleet_workers.checkpoints.layout import Layout
from fidfleet_workers.checkpoints.names import bare
from fidfleet_workers.checkpoints.selection import does_not_fit, select
from fidfleet_workers.checkpoints.sets import WeightSet
from fidfleet_workers.checkpoints.survey import Survey
from fidfleet_workers.checkpoints.tensors import same_values

State = dict[str, torch.Tensor]
Model = TypeVar("Model", bound=torch.nn.Module)


def load_weights(model: Model, checkpoint: str | Path, key: str | None = None) -> Model:
    """Fill `model` from a checkpoint, wherever in it the weights are, and return it in eval mode.

    Where a file holds several sets of weights that fit, `key` must name one. In a generator
    function it defaults to `--option key=`, which a file with a single set need not have.
    """
    contents = read_contents(Path(checkpoint))
    return fill_model(model, contents, choose_weights(contents, [model], key))


def choose_weights(
    contents: Contents, models: Sequence[torch.nn.Module], key: str | None
) -> WeightSet:
    """The set to load, for whichever of `models` it fits."""
    layouts = [Layout(model) for model in models]
    if not layouts[0].shapes:
        raise does_not_fit(contents.path.name, models[0], "the model has no weights")
    survey, choice = Survey(contents, layouts), current_choice()
    wanted = choice.key if key is None else str(key)  # --option key=1 gives a number
    try:
        weights = select(survey, wanted)
    except UnknownKey as error:
        if key is not None or contents.path == choice.checkpoint or _offers_a_choice(survey):
            raise
        # This may be a second file, such as a VAE's, and the key meant for another.
        choice.unknown = choice.unknown or error
        name = contents.path.name
        choice.notes.append(f"{name} has one set of weights, so key={wanted} did not apply to it.")
        return select(survey, None)
    if wanted is not None and wanted == choice.key:
        choice.used = True
        choice.has_chosen |= weights.is_average or _offers_a_choice(survey)
    return weights


def _offers_a_choice(survey: Survey) -> bool:
    try:
        select(survey, None)
    except WeightsRefused:
        return True
    return False


def fill_model(model: Model, contents: Contents, weights: WeightSet) -> Model:
    layout, sources = weights.layout, weights.all_sources()
    raw = weights.base or weights
    state = {name.removeprefix(raw.prefix): contents.tensors[name] for name in raw.unexpected}
    used = set(raw.unexpected)
    for name, source in sources.items():
        tensor = contents.tensors[source]
        if tensor.shape != layout.shapes[name] and not contents.could_hold(tensor.numel()):
            raise WeightsRefused(f"{contents.path.name} {unfolds()}")
        prefix = weights.prefix if name in weights.sources else raw.prefix
        tied = {source, *(prefix + bare(real) for real in layout.real_names[name])}
        tied &= contents.tensors.keys()
        _check_agree(contents, sorted(tied), model)
        state |= dict.fromkeys(layout.real_names[name], tensor)
        used |= tied
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).partition("\n")[2].split())[:600].rstrip(
            "."
        )  # after a heading
        raise does_not_fit(contents.path.name, model, reason or describe(error)) from error
    _note_passed_over(contents, weights, used)
    return model.eval()


def _check_agree(contents: Contents, tied: list[str], model: torch.nn.Module) -> None:
    """Of several tensors for one place in the model only one is loaded, so they must be equal."""
    first, *others = (contents.tensors[name] for name in tied)
    if not all(same_values(first, other) for other in others):
        reason = f"the model ties {' and '.join(tied[:2])}, and the file has different values"
        raise does_not_fit(contents.path.name, model, reason)
    for name in tied:
        if not all(same_values(first, other) for other in contents.namesakes.get(name, ())):
            raise WeightsRefused(
                f"{contents.path.name} has different tensors that are all called {name}, once "
                "prefixes such as `module.` are dropped. Save each set under a key of its own."
            )


def _note_passed_over(contents: Contents, weights: WeightSet, used: set[str]) -> None:
    count = sum(name not in used and not place.is_array for name, place in contents.places.items())
    if not count:
        return
    loaded = (
        "the top-level weights" if weights.key == "root" else f"the weights under {weights.key}"
    )
    borrowed = weights.all_sources().keys() - weights.sources.keys()
    if weights.base and borrowed:
        frozen = len(borrowed.intersection(weights.layout.parameters))
        counts = {"parameter": frozen, "buffer": len(borrowed) - frozen}
        taken = " and ".join(_count(n, noun) for noun, n in counts.items() if n)
        loaded += f", with {taken} from {weights.base.key},"
    note = f"Loaded {loaded} and passed over {_count(count, 'other tensor')} of the checkpoint."
    current_choice().notes.append(note)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
