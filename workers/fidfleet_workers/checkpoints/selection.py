"""Picks the one set of weights to load, or says why none can be picked."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

from fidfleet_storage.errors import unknown
from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.errors import LOAD_IT_YOURSELF, UnknownKey, WeightsRefused
from fidfleet_workers.checkpoints.sets import WeightSet
from fidfleet_workers.checkpoints.shards import GIVE_THE_FOLDER, SHARD
from fidfleet_workers.checkpoints.survey import Survey

_CHECK_ARCHITECTURE = "Check that it was saved from this architecture, with the same settings."


def select(survey: Survey, key: str | None) -> WeightSet:
    """A whole state dict that seems not to fit may be returned, for the model's hooks to judge."""
    name = survey.contents.path.name
    if SHARD.fullmatch(name) and (key is None or not survey.usable):
        raise WeightsRefused(f"{name} is one shard of a checkpoint. {GIVE_THE_FOLDER}")
    return _only_set(survey) if key is None else _named_set(survey, key)


def does_not_fit(checkpoint: str, model: object, reason: str) -> WeightsRefused:
    return WeightsRefused(
        f"{checkpoint} does not fit {type(model).__name__}: {reason}. {_CHECK_ARCHITECTURE}"
    )


def _only_set(survey: Survey) -> WeightSet:
    name, usable = survey.contents.path.name, survey.usable
    misfits = [
        each
        for each in survey.sets
        if each.is_state_dict and each not in usable and not survey.place(each).in_module
    ]
    if not usable:
        if len(misfits) == len(survey.sets) == 1 and (misfits[0].is_average or not survey.unusable):
            return misfits[0]
        raise _nothing_fits(survey)
    others = [s for s in misfits if not s.is_average and not names.is_training_network(s.key)]
    if (others and len(usable) == 1) or _are_blocks(survey):
        raise WeightsRefused(
            f"{name} does not fit {type(usable[0].layout.model).__name__} as a whole. If a part "
            f"of it is the generator, choose that with --option key=NAME, from: {_keys(usable)}."
        )
    if len(usable) > 1:
        raise WeightsRefused(
            f"{name} holds several sets of weights: {_keys(usable)}. "
            f"Choose one with --option key=NAME.{_which_is_the_average(usable)}"
            + (f" {_cannot_load(survey, survey.unusable[0])}" if survey.unusable else "")
        )
    if survey.unusable and not usable[0].is_average:
        raise WeightsRefused(
            f"{name} holds several sets of weights, and only one can be loaded. Choose it with "
            f"--option key={_keys(usable)} if it is the one that you want. "
            + _cannot_load(survey, survey.unusable[0])
        )
    return usable[0]


def _named_set(survey: Survey, key: str) -> WeightSet:
    name = survey.contents.path.name
    wanted = names.bare(f"{key}.").rstrip(".") or "root"
    for each in survey.sets:
        if each.key == wanted and each.is_state_dict and not survey.place(each).in_module:
            return each
    if not survey.usable:
        raise _nothing_fits(survey)
    is_average = dict.fromkeys(survey.unusable, True) | {s.key: s.is_average for s in survey.sets}
    meant = _meanings(wanted, is_average)
    chosen = [each for each in survey.usable if each.key in meant]
    if len(meant) == len(chosen) == 1:
        return chosen[0]
    choices = f"Choose from: {_keys(survey.usable)}."
    if chosen:
        raise WeightsRefused(f"The key {key!r} could mean several sets of {name}. {choices}")
    if meant:
        raise WeightsRefused(f"In {name}: {_cannot_load(survey, meant[0])} {choices}")
    raise UnknownKey(str(unknown(f"key of {name}", key, [s.key for s in survey.usable])))


def _meanings(key: str, is_average: dict[str, bool]) -> list[str]:
    """The full keys that `key` may stand for."""
    if key in is_average:
        return [key]
    pool = [full for full in is_average if is_average[full] or not names.names_average(key)]
    if within := [full for full in pool if f".{key}." in f".{full}.".replace("+", ".")]:
        return within
    if key.lower() in ("ema", "raw"):
        return [full for full in pool if is_average[full] == (key.lower() == "ema")]
    return [full for full in pool if _as_option(full) == key]


def _as_option(key: str) -> str:
    """--option reads its value as JSON, so the key 0.9990 arrives as 0.999."""
    with suppress(ValueError):
        return str(float(key))
    return key


def _are_blocks(survey: Survey) -> bool:
    """Whether the sets are numbered blocks inside one larger network's state dict."""
    usable = survey.usable
    return (
        len(usable) > 1
        and len({survey.place(each).holder for each in usable}) == 1
        and all(not s.is_average and any(map(str.isdigit, s.key.split("."))) for s in usable)
    )


def _keys(sets: Iterable[WeightSet]) -> str:
    return ", ".join(shlex.quote(each.key) for each in list(sets)[:20])


def _which_is_the_average(sets: list[WeightSet]) -> str:
    unmarked = [each for each in sets if each.is_average and not names.names_average(each.key)]
    return f" The averaged weights are {_keys(unmarked)}." if unmarked else ""


def _cannot_load(survey: Survey, key: str) -> str:
    found = next((each for each in survey.sets if each.key == key), None)
    if found and (reason := survey.misfit(found)):
        return f"What is under {key} does not fit the model: {reason}."
    if any(p.in_module and p.object_name == key for p in survey.contents.places.values()) or found:
        return (
            f"What is under {key} is a whole pickled module, and loading it could run any code. "
            f"Save its state_dict; or, {LOAD_IT_YOURSELF}"
        )
    return (
        f"What is under {key} looks like weights or their average, but does not fit the model's "
        "parameters. Call requires_grad_(False) on any that were frozen in training, or save it "
        f"as a state_dict; or, {LOAD_IT_YOURSELF}"
    )


def _nothing_fits(survey: Survey) -> WeightsRefused:
    contents, layout = survey.contents, survey.layouts[0]
    plain = [each for each in survey.sets if not survey.place(each).in_module]
    if plain:
        nearest = min(plain, key=lambda each: not each.is_state_dict)
        return does_not_fit(contents.path.name, layout.model, str(survey.misfit(nearest)))
    if module := next((place for place in contents.places.values() if place.in_module), None):
        return WeightsRefused(
            f"{contents.path.name} has no state_dict that fits. It holds a whole pickled module "
            f"under {module.object_name}, and loading that could run any code. Save the "
            f"state_dict alone; or, {LOAD_IT_YOURSELF}"
        )
    first = next(iter(layout.needed or layout.shapes))
    prefix = next((n.removesuffix(first) for n in contents.tensors if n.endswith(first)), "")
    lacking = next((n for n in layout.needed if prefix + n not in contents.tensors), first)
    has = ", ".join(name[:100] for name in list(contents.tensors)[:5]) or "no tensors"
    return WeightsRefused(
        f"{contents.path.name} does not hold the expected weights, such as {lacking}, so it does "
        f"not fit {type(layout.model).__name__}. It has: {has}. {_CHECK_ARCHITECTURE}"
    )
