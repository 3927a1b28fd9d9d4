"""A view of a store that lists some prefixes once, for reading many jobs with few requests."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing
from fidfleet_storage.records.objects import StoredObject


class ListedStore:
    """Implements `Store`, and answers from one listing which keys exist under `prefixes`.

    Under those, it does not see what is written later, even through itself.
    """

    def __init__(self, store: Store, prefixes: tuple[str, ...]) -> None:
        self._store, self._prefixes, self.url = store, prefixes, store.url
        self._objects = {each.key: each for prefix in prefixes for each in store.objects(prefix)}
        self._keys = sorted(self._objects)

    def create(self, key: str, data: bytes) -> bool:
        return self._store.create(key, data)

    def replace(self, key: str, data: bytes) -> None:
        self._store.replace(key, data)

    def get(self, key: str) -> bytes:
        if key.startswith(self._prefixes) and key not in self._objects:
            raise Missing(f"{key} is not in the store {self.url}.")
        return self._store.get(key)

    def exists(self, key: str) -> bool:
        return key in self._objects if key.startswith(self._prefixes) else self._store.exists(key)

    def keys(self, prefix: str) -> list[str]:
        if not prefix.startswith(self._prefixes):
            return self._store.keys(prefix)
        past_the_end = prefix + chr(0x10FFFF)
        return self._keys[bisect_left(self._keys, prefix) : bisect_left(self._keys, past_the_end)]

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        if not prefix.startswith(self._prefixes):
            return self._store.objects(prefix)
        return (self._objects[key] for key in self.keys(prefix))

    def scan(self, prefixes: Sequence[str]) -> dict[str, list[StoredObject]]:
        return {prefix: list(self.objects(prefix)) for prefix in prefixes}

    def delete(self, key: str) -> None:
        self._store.delete(key)
