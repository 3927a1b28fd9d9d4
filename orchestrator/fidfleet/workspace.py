"""The store, cache and broker that a command works with."""

import logging
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Self

from platformdirs import user_cache_path, user_data_path

from fidfleet.config.specs import RunSpec
from fidfleet_storage.backends.put_if_absent import check_put_if_absent
from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import Store, open_store
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, Damaged, Unavailable, WorkerUnusable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.sources.inputs import Inputs

if TYPE_CHECKING:
    from fidfleet_workers.fleet.broker import Broker

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 30


class Workspace:
    """Clients for the store, cache and broker that a `RunSpec` names.

    The constructor contacts no server. Use `connect` to also check that the store is reachable.

    Attributes:
        settings: The spec that it was made from.
        store: The store, which raises at once during an outage. For status queries and polling
            loops.
        retrying_store: The same store, retried for 30 s, for work that an outage should not abort.
        log: The submissions and events of jobs on a fleet.
        cache: This machine's disk cache.
        inputs: Where this machine finds uploaded inputs and network weights.
    """

    def __init__(self, settings: RunSpec, store: Store | None = None) -> None:
        """Create the clients. `store` takes the place of the one in the `settings`."""
        self.settings = settings
        self.store = store or open_store(
            settings.store or str(user_data_path("fidfleet") / "store")
        )
        self.retrying_store = RetryingStore(self.store, RetryPolicy(_OUTAGE_SECONDS, log.warning))
        self.log = JobLog(self.store)
        folder = (settings.cache or user_cache_path("fidfleet")).expanduser().absolute()
        self.cache = Cache(folder, int(settings.cache_gb * 1e9))
        self.inputs = Inputs(
            self.retrying_store, self.cache, weights_mirror=settings.weights_mirror
        )

    @classmethod
    def connect(cls, settings: RunSpec) -> Self:
        """Create a workspace, and check that its store is reachable and honours put-if-absent.

        A failure is not retried, because a store that fails from the start was most likely
        mistyped.
        """
        workspace = cls(settings)
        try:
            _ = workspace.store_id
        except Unavailable as error:
            raise WorkerUnusable(str(error)) from error
        except Damaged as error:  # not fatal, since only a fleet needs the id
            log.warning("%s", error)
        else:
            workspace._check_bucket()
        return workspace

    def _check_bucket(self) -> None:
        if self.store.url.startswith("s3://"):  # in a folder, a hard link never overwrites
            # A store that is read-only or full stays open for reading, and for `gc`.
            with suppress(WorkerUnusable, Unavailable):
                check_put_if_absent(self.store, keys.STORE_ID, documents.encode(self.store_id))

    def check_broker(self) -> None:
        """Raise an error unless a broker is configured and reachable."""
        try:
            self.broker.ping()
        except Unavailable as error:
            raise WorkerUnusable(str(error)) from error

    @cached_property
    def store_id(self) -> str:
        """The store's random id, which prefixes its fleet's keys in Redis."""
        return self.log.store_id()

    @cached_property
    def broker(self) -> "Broker":
        """The client for the fleet's state in Redis. Raises `BadInput` if no broker is set."""
        from fidfleet_workers.fleet.broker import Broker  # redis is slow to import

        if not self.settings.broker:
            raise BadInput(
                "This needs a fleet. Give --broker redis://HOST:6379 or FIDFLEET_BROKER."
            )
        return Broker(self.settings.broker, self.store_id, self.settings.lease_seconds)
