"""The store and Redis, as each simulated machine reaches them.

Redis is real, and runs the product's own scripts. Only its clock and its links are simulated.
"""

import hashlib
import json
from bisect import bisect_left, insort
from dataclasses import asdict

import redis

from fidfleet_storage.errors import Missing, Unavailable, WorkerUnusable
from fidfleet_storage.records.objects import StoredObject
from fidfleet_workers.fleet.connection import Connection
from simulation.clock import EPOCH, Machine, clock

_REQUEST_SECONDS = 0.02
_SILENCE_SECONDS = 180  # after which an S3 client gives up


class Services:
    """A `Store` in memory, which keeps a hash of all that is asked of it.

    A link is "up", "down", "silent", "forbidden", or "lossy", which drops the replies to writes.

    Attributes:
        everyone: Stands for the servers' own ends of their links.
    """

    url = "simulated"

    def __init__(self):
        self.everyone, self.trace = Machine("everyone"), hashlib.sha256()
        self.data, self._times, self._keys = {}, {}, []
        self.requests = []

    def link(self, service):
        machine = clock.process.machine
        if machine.name == "operator":
            return "up"
        shared = self.everyone.links[service]
        return machine.links[service] if shared == "up" else shared

    def note(self, *what):
        self.trace.update(repr((clock.now, clock.process.machine.name, *what)).encode())

    def create(self, key, data):
        self._request("create", key)
        if is_new := key not in self.data:
            self.data[key], self._times[key] = data, clock.now
            insort(self._keys, key)
        if self.link("store") == "lossy":
            raise Unavailable("The reply was lost.")
        return is_new

    def get(self, key):
        self._request("get", key)
        if key not in self.data:
            raise Missing(f"{key} is not in the store.")
        return self.data[key]

    def exists(self, key):
        self._request("exists", key)
        return key in self.data

    def keys(self, prefix):
        return [each.key for each in self.objects(prefix)]

    def objects(self, prefix):
        return iter(self.scan([prefix])[prefix])

    def scan(self, prefixes):
        self._request("list", prefixes[0])
        return {prefix: self._under(prefix) for prefix in prefixes[:100]}

    def delete(self, key):
        self._request("delete", key)
        if self.data.pop(key, None) is not None:
            self._keys.remove(key)

    def _under(self, prefix):
        found = self._keys[bisect_left(self._keys, prefix) : bisect_left(self._keys, prefix + "~")]
        return [StoredObject(key, len(self.data[key]), self._times[key]) for key in found]

    def _request(self, verb, key):
        self.note(verb, key)
        self.requests.append((clock.process.machine.name, verb, key))
        clock.sleep(_REQUEST_SECONDS)
        for _ in range(_SILENCE_SECONDS):
            if self.link("store") != "silent":
                break
            clock.sleep(1)
        if self.link("store") == "forbidden":
            raise WorkerUnusable("The store refused access (403 ExpiredToken).")
        if self.link("store") in ("down", "silent"):
            raise Unavailable("Cannot reach the store.")

    def connect(self, pool):
        """Return what stands for `fleet.connection.connect`."""

        def connection(url):
            client = _Connection(connection_pool=pool)
            client.url, client.services = url, self
            return client

        return connection

    def send(self, app, broker, worker, task, time_limit):
        """Stands for Celery."""
        self.note("send", worker, task)
        broker._redis.lpush(broker.inbox(worker), json.dumps([asdict(task), time_limit]))


class _Connection(Connection):
    def execute_command(self, *args, **options):
        self._cross_link()
        if args == ("TIME",):
            return divmod(round((EPOCH + clock.now) * 1e6), 1_000_000)
        return super().execute_command(*args, **options)

    def execute(self, pipeline):
        self._cross_link()
        return super().execute(pipeline)

    def _cross_link(self):
        if (link := self.services.link("redis")) != "up":
            clock.sleep(5 if link == "silent" else 0.01)
            with self._translating_errors():
                raise redis.ConnectionError(link)
