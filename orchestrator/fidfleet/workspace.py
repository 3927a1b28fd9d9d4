"""The store, cache and broker that a command works with."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Self

from fidfleet.config.settings import Settings, load_settings
from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import Store, open_store
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, Damaged, Unavailable, WorkerUnusable
from fidfleet_storage.repositories.joblog import JobLog

if TYPE_CHECKING:
    from fidfleet_workers.fleet.broker import Broker

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 30


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = open_store(settings.store)
        self.log = JobLog(self.store)
        self.cache = Cache(settings.cache.expanduser().absolute(), int(settings.cache_gb * 1e9))

    @classmethod
    def connect(cls, options: Mapping[str, object]) -> Self:
        """A server that is unreachable from the start is more likely a typo than an outage."""
        workspace = cls(load_settings(options))
        try:
            _ = workspace.store_id
        except Unavailable as error:
            raise WorkerUnusable(str(error)) from error
        except Damaged as error:  # only a fleet needs the id
            log.warning("%s", error)
        return workspace

    def check_broker(self) -> None:
        try:
            self.broker.ping()
        except Unavailable as error:
            raise WorkerUnusable(str(error)) from error

    @cached_property
    def store_id(self) -> str:
        return self.log.store_id()

    @cached_property
    def retrying_store(self) -> Store:
        """For work that a short outage should not undo."""
        return RetryingStore(self.store, RetryPolicy(_OUTAGE_SECONDS, log.warning))

    @cached_property
    def broker(self) -> "Broker":
        from fidfleet_workers.fleet.broker import Broker  # redis is slow to import

        if not self.settings.broker:
            raise BadInput(
                "This needs a fleet. Give --broker redis://HOST:6379 or FIDFLEET_BROKER."
            )
        return Broker(self.settings.broker, self.store_id, self.settings.lease_seconds)
