"""The models that a process keeps loaded from one shard to the next."""

import gc
import logging
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from fidfleet_storage.digest import make_id
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators.loading import LoadedGenerator, load_generator
from fidfleet_workers.generators.registry import model_id
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.networks.extractor import Extractor
from fidfleet_workers.networks.protocols import protocol_of
from fidfleet_workers.networks.weights import find_weights
from fidfleet_workers.sources.inputs import Inputs

log = logging.getLogger(__name__)


class Models:
    """Caches one job's feature extractors and one generator on a device.

    Each is freed before its replacement loads, so that the two never need memory together.
    """

    def __init__(
        self, device: torch.device, inputs: Inputs, policy: CodePolicy, cuda_graphs: bool
    ) -> None:
        self._cuda_graphs = cuda_graphs
        self._device, self._inputs, self._policy = device, inputs, policy
        self._extractors: dict[str, Extractor] = {}
        self._protocols: tuple[PinnedProtocol, ...] = ()
        self._generator: LoadedGenerator | None = None
        self._model_id: str | None = None
        self._options: str | None = None  # the hash of those that the generator is set up for
        self._lifetime = ExitStack()  # of the generator's modules and cached files

    def extractors(self, protocols: Sequence[PinnedProtocol]) -> dict[str, Extractor]:
        """Return the extractors by protocol id, loading them if necessary."""
        if not (self._extractors and set(protocols) <= set(self._protocols)):
            if [each.id for each in self._protocols] != [each.id for each in protocols]:
                self.free_generator()  # it is an earlier job's, and may have filled the device
            self._protocols = tuple(protocols)
            self.free_extractors()
            self._extractors = {pinned.id: self._load_extractor(pinned) for pinned in protocols}
        return self._extractors

    def generator(self, record: Generator) -> LoadedGenerator:
        """Return a generator, loading it if necessary. Refuse code that the policy forbids."""
        self._policy.check(record)
        model, options = model_id(record), make_id(record.options)
        if self._generator and (self._model_id, self._options) == (model, options):
            return self._generator
        self._options = None  # if setting them up fails, the model stays for the next job
        ready = None
        if self._generator and self._model_id == model:
            ready = self._generator.with_options(record.options)
        if ready is None:
            self.free_generator()
            log.debug("Loading the generator %s", record.name)
            with ExitStack() as lifetime:  # so that a failed load holds nothing
                self._generator = load_generator(record, self._inputs, self._device, lifetime)
                self._lifetime = lifetime.pop_all()
            self._model_id = model
            ready = self._generator.with_options(record.options)
        assert ready
        self._generator, self._options = ready, options
        return ready

    @property
    def holds_generator(self) -> bool:
        """Whether a generator is loaded."""
        return self._generator is not None

    def free_generator(self) -> None:
        """Unload the generator and the user's modules, and let the cache evict its files."""
        was_loaded, self._generator = self._generator is not None, None
        self._lifetime.close()
        if was_loaded:
            self._reclaim()

    def free_extractors(self) -> None:
        """Unload the feature extractors."""
        if self._extractors:
            self._extractors = {}
            if self._device.type != "cpu":  # where the memory is scarce enough to be worth the time
                self._reclaim()

    def free_all(self) -> None:
        """Unload every model, with one garbage collection, which is slow in a large process."""
        if self.holds_generator:
            self._extractors = {}  # reclaimed together with the generator
        self.free_generator()
        self.free_extractors()

    def _load_extractor(self, pinned: PinnedProtocol) -> Extractor:
        protocol, weights = protocol_of(pinned), find_weights(pinned, self._inputs)
        return Extractor(protocol, weights, self._device, pinned.precision, self._cuda_graphs)

    def _reclaim(self) -> None:
        gc.collect()  # modules and their hooks form cycles
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
