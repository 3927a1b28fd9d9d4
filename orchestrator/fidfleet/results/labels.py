"""Works out a job's name, tags and time from its labels, and matches them against a filter."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from fidfleet.results.options import options_of
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.records.labels import JobLabel, TagValue, value_text
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.labels import normalised, read_labels


def accumulated(labels: Sequence[JobLabel]) -> list[JobLabel]:
    """Return what a job was called after each of its labels, which come oldest first.

    A label without a name keeps the job's name, and tags add to those given under the same name.
    So the tags of two training runs that happen to share a job are not mixed.
    """
    states: list[JobLabel] = []
    for label in labels:
        name = label.name or (states[-1].name if states else None)
        before = next((each.tags for each in reversed(states) if each.name in (name, None)), {})
        states.append(replace(label, name=name, tags=before | label.tags))
    return states


def label_history(store: Store, job: str) -> list[JobLabel]:
    """Return what a job has been called, oldest first. The last item is what it is called now.

    A job of an earlier release has no labels, and gets one with the time of its oldest object.
    """
    if labels := read_labels(store, job):
        return accumulated(labels)
    times = (each.modified for each in store.objects(f"{keys.JOBS}{job}/"))
    return [JobLabel(time=min(times, default=0))]


def label_for(history: Sequence[JobLabel], asked: str) -> JobLabel:
    """Choose the label to show: the last that fits `asked`, if that is a name, or else the last.

    Either way it has the job's time.
    """
    for name, tags in readings_of(asked):
        for label in reversed(history):
            if normalised(label.name or "") == normalised(name) and has_tags(label, tags):
                return replace(label, time=history[-1].time)
    return history[-1]


def other_labels(history: Sequence[JobLabel], shown: JobLabel) -> tuple[JobLabel, ...]:
    """Return the labels of a history, newest first, that say something which `shown` does not."""
    kept = [shown]
    for label in reversed(history):
        if not any(label.name in (k.name, None) and has_tags(k, label.tags) for k in kept):
            kept.append(label)
    return tuple(kept[1:])


def labelled(result: Result, label: JobLabel) -> Result:
    """Fill in a result's name, tags, time and options."""
    options = options_of(result.samples, label)
    return replace(result, name=label.name, tags=label.tags, time=label.time, options=options)


def readings_of(text: str) -> Iterator[tuple[str, dict[str, TagValue]]]:
    """Yield the name and tags that text may stand for: all of it, and then NAME@KEY=VALUE,…"""
    yield text, {}
    for at in (found.start() for found in re.finditer("@", text)):
        pairs = [pair.partition("=") for pair in text[at + 1 :].split(",")]
        if at and all(key and equals for key, equals, _ in pairs):
            yield text[:at], {key: value for key, _, value in pairs}


def has_tags(label: JobLabel, wanted: Mapping[str, TagValue]) -> bool:
    """Whether a label has every one of some tags."""
    tags = {normalised(key): value for key, value in label.tags.items()}
    return all(_is_same(tags.get(normalised(key)), value) for key, value in wanted.items())


def name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for `normalised` names. Only * and ? are special, and brackets are text."""
    return re.compile(fnmatch.translate(normalised(pattern).replace("[", "[[]")))


def _is_same(stored: TagValue | None, wanted: TagValue) -> bool:
    """Compare values as they would be typed, so that 1e-4 finds 0.0001, and True finds true."""
    if stored is None:
        return False
    found, typed = (normalised(value_text(each)) for each in (stored, wanted))
    if isinstance(stored, bool):
        return found == typed.lower()
    with suppress(ArithmeticError):  # the typed value is not a number
        # Text such as 1.10 may be a version, but 1e-4 is a number that was kept as it was typed.
        if not isinstance(stored, str) or re.fullmatch(r"[\d.]+[eE]-\d+", stored):
            return Decimal(found) == Decimal(typed)
    return found == typed
