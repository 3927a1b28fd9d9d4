"""Refuses a forecast from the first prompts of a file that is sorted, such as by category."""

import re
from collections import Counter

import numpy as np

from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import ImageSet

_WORDS = 100
_LIMIT = 10  # on the mean squared z-score of the words' shares, which is about 1 once shuffled


def check_prompt_order(samples: ImageSet, target: int | None, stager: InputStager) -> None:
    """Raise `BadInput` unless a set's prompts are like those that `target` samples would have."""
    generator, count = samples.generator, samples.count
    if not (generator and generator.prompts and target and target > count):
        return
    key = "prompt order", generator.prompts, count, target
    if (
        stager.once(key, lambda: _drift(stager.inputs.prompts(generator) or [], count, target))
        > _LIMIT
    ):
        raise BadInput(
            f"The prompts of the first {count:,} samples are unlike those of all {target:,}, as in "
            "a file that is sorted, so a forecast from them would be wrong. Shuffle the file."
        )


def _drift(prompts: list[str], count: int, target: int) -> float:
    """Compare the shares of the commonest words among the first `count` and `target` samples."""
    words = [set(re.findall(r"\w+", prompt.lower())) for prompt in prompts[:target]]
    common = [w for w, _ in Counter(w for each in words for w in sorted(each)).most_common(_WORDS)]
    has = np.array([[word in each for word in common] for each in words], bool)

    def shares(samples: int) -> np.ndarray:
        passes, rest = divmod(samples, len(prompts))  # the prompts go round in order
        return np.asarray((passes * has.sum(axis=0) + has[:rest].sum(axis=0)) / samples)

    early, whole = shares(count), shares(target)
    variance = whole * (1 - whole) * (1 / count - 1 / target)
    varies = variance > 0
    return float(np.mean((early - whole)[varies] ** 2 / variance[varies])) if varies.any() else 0.0
