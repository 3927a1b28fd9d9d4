"""Picks the one set of weights to load, or explains why none can be picked."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

from fidfleet_storage.errors import unknown
from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.analysis import CheckpointAnalysis
from fidfleet_workers.checkpoints.errors import LOAD_IT_YOURSELF, UnknownKey, WeightsRefused
from fidfleet_workers.checkpoints.sets import WeightSet
from fidfleet_workers.checkpoints.shards import GIVE_THE_FOLDER, SHARD

_CHECK_ARCHITECTURE = "Check that it was saved from this architecture, with the same settings."


def select(analysis: CheckpointAnalysis, key: str | None) -> WeightSet:
    """Pick the set of weights that `key` names, or the only set if `key` is None.

    The result may be a whole state dict that appears not to fit, because the model's
    `load_state_dict` hooks may still accept it.

    Raises:
        UnknownKey: `key` matches no set.
        WeightsRefused: No set can be loaded, or the choice is ambiguous.
    """
    name = analysis.contents.path.name
    if SHARD.fullmatch(name) and (key is None or not analysis.usable):
        raise WeightsRefused(f"{name} is one shard of a checkpoint. {GIVE_THE_FOLDER}")
    return _only_set(analysis) if key is None else _named_set(analysis, key)


def does_not_fit(checkpoint: str, model: object, reason: str) -> WeightsRefused:
    """Build the error for a checkpoint, given by its file name, that does not match `model`."""
    return WeightsRefused(
        f"{checkpoint} does not fit {type(model).__name__}: {reason}. {_CHECK_ARCHITECTURE}"
    )


def _only_set(analysis: CheckpointAnalysis) -> WeightSet:
    name, usable = analysis.contents.path.name, analysis.usable
    mismatched = [each for each in analysis.plain_sets if each.is_state_dict and each not in usable]
    if not usable:
        is_alone = len(mismatched) == len(analysis.sets) == 1
        if is_alone and (mismatched[0].is_average or not analysis.unusable):
            return mismatched[0]
        raise _nothing_fits(analysis)
    keys = _format_keys(usable)
    others = [s for s in mismatched if not s.is_average and not names.is_training_network(s.key)]
    if (others and len(usable) == 1) or _are_numbered_blocks(analysis):
        raise WeightsRefused(
            f"{name} does not fit {type(usable[0].layout.model).__name__} as a whole. If a part "
            f"of it is the generator, choose that with --option key=NAME, from: {keys}."
        )
    if len(usable) > 1:
        raise WeightsRefused(
            f"{name} holds several sets of weights: {keys}. "
            f"Choose one with --option key=NAME.{_average_hint(usable)}"
            + (f" {_why_unusable(analysis, analysis.unusable[0])}" if analysis.unusable else "")
        )
    if analysis.unusable and not usable[0].is_average:
        raise WeightsRefused(
            f"{name} holds several sets of weights, and only one can be loaded. Choose it with "
            f"--option key={keys} if it is the one that you want. "
            + _why_unusable(analysis, analysis.unusable[0])
        )
    return usable[0]


def _named_set(analysis: CheckpointAnalysis, key: str) -> WeightSet:
    name = analysis.contents.path.name
    wanted = names.strip_wrappers(f"{key}.").rstrip(".") or "root"
    for each in analysis.plain_sets:
        if each.key == wanted and each.is_state_dict:
            return each
    if not analysis.usable:
        raise _nothing_fits(analysis)
    is_average = dict.fromkeys(analysis.unusable, True)
    is_average |= {each.key: each.is_average for each in analysis.sets}
    matches = _matching_keys(wanted, is_average)
    chosen = [each for each in analysis.usable if each.key in matches]
    if len(matches) == len(chosen) == 1:
        return chosen[0]
    choices = f"Choose from: {_format_keys(analysis.usable)}."
    if chosen:
        raise WeightsRefused(f"The key {key!r} could mean several sets of {name}. {choices}")
    if matches:
        raise WeightsRefused(f"In {name}: {_why_unusable(analysis, matches[0])} {choices}")
    raise UnknownKey(str(unknown(f"key of {name}", key, [s.key for s in analysis.usable])))


def _matching_keys(key: str, is_average: dict[str, bool]) -> list[str]:
    """List the full keys that the user's `key` could mean, from among those of `is_average`."""
    if key in is_average:
        return [key]
    pool = [full for full in is_average if is_average[full] or not names.is_average_name(key)]
    if within := [full for full in pool if f".{key}." in f".{full}.".replace("+", ".")]:
        return within
    if key.lower() in ("ema", "raw"):
        return [full for full in pool if is_average[full] == (key.lower() == "ema")]
    return [full for full in pool if _as_option(full) == key]


def _as_option(key: str) -> str:
    """Normalise a numeric key as --option does: it parses JSON, so 0.9990 arrives as 0.999."""
    with suppress(ValueError):
        return str(float(key))
    return key


def _are_numbered_blocks(analysis: CheckpointAnalysis) -> bool:
    """Return whether the sets are numbered blocks inside one larger network's state dict."""
    usable = analysis.usable
    return (
        len(usable) > 1
        and len({each.location.container for each in usable}) == 1
        and all(not s.is_average and any(map(str.isdigit, s.key.split("."))) for s in usable)
    )


def _format_keys(sets: Iterable[WeightSet]) -> str:
    return ", ".join(shlex.quote(each.key) for each in list(sets)[:20])


def _average_hint(sets: list[WeightSet]) -> str:
    unmarked = [each for each in sets if each.is_average and not names.is_average_name(each.key)]
    return f" The averaged weights are {_format_keys(unmarked)}." if unmarked else ""


def _why_unusable(analysis: CheckpointAnalysis, key: str) -> str:
    found = next((each for each in analysis.sets if each.key == key), None)
    if found and (reason := found.mismatch()):
        return f"What is under {key} does not fit the model: {reason}."
    locations = analysis.contents.locations.values()
    if found or any(each.in_module and each.object_name == key for each in locations):
        return (
            f"What is under {key} is a whole pickled module, and loading it could run any code. "
            f"Save its state_dict; or, {LOAD_IT_YOURSELF}"
        )
    return (
        f"What is under {key} looks like weights or their average, but does not fit the model's "
        "parameters. Call requires_grad_(False) on any that were frozen in training, or save it "
        f"as a state_dict; or, {LOAD_IT_YOURSELF}"
    )


def _nothing_fits(analysis: CheckpointAnalysis) -> WeightsRefused:
    contents, layout = analysis.contents, analysis.layouts[0]
    if analysis.plain_sets:
        nearest = min(analysis.plain_sets, key=lambda each: not each.is_state_dict)
        return does_not_fit(contents.path.name, layout.model, str(nearest.mismatch()))
    if module := next((each for each in contents.locations.values() if each.in_module), None):
        return WeightsRefused(
            f"{contents.path.name} has no state_dict that fits. It holds a whole pickled module "
            f"under {module.object_name}, and loading that could run any code. Save the "
            f"state_dict alone; or, {LOAD_IT_YOURSELF}"
        )
    first = next(iter(layout.required or layout.shapes))
    prefix = next((n.removesuffix(first) for n in contents.tensors if n.endswith(first)), "")
    missing = next((n for n in layout.required if prefix + n not in contents.tensors), first)
    has = ", ".join(name[:100] for name in list(contents.tensors)[:5]) or "no tensors"
    return WeightsRefused(
        f"{contents.path.name} does not hold the expected weights, such as {missing}, so it does "
        f"not fit {type(layout.model).__name__}. It has: {has}. {_CHECK_ARCHITECTURE}"
    )
