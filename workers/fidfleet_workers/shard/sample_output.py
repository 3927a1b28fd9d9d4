"""How a metric declares numbers that workers must compute from each image's pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fidfleet_storage.digest import make_id
from fidfleet_storage.records.sets import Output, Sample

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SampleOutput:
    """Numbers that workers compute from each image while they have its pixels, and then store.

    Args:
        name: Identifies the output within the module that defines `compute`.
        compute: Called as `compute(images, samples)`, without gradients. `images` is an
            (N, 3, H, W) uint8 tensor on the worker's device, which must not be changed. `samples`
            is the N `Sample` records. It is None for files, unless the metric `needs_names` and
            they are the set being scored. Returns a tensor with N rows.
        revision: Raise it whenever `compute` would give other numbers, so that the stored ones
            are not reused.
    """

    name: str
    compute: "Callable[[Tensor, Sequence[Sample] | None], Tensor]"
    revision: int = 1

    @property
    def record(self) -> Output:
        """How a job and the store refer to this output."""
        module = getattr(self.compute, "func", self.compute).__module__  # a partial has a `func`
        return Output("values", declared=make_id(module, self.name, self.revision)[:16])
