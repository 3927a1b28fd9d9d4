"""A temporary store in front of a lasting one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing
from fidfleet_storage.records.objects import StoredObject


@dataclass(frozen=True)
class LayeredStore:
    """Implements `Store` by writing to `top`, and reading from it and then from `base`."""

    top: Store
    base: Store

    @property
    def url(self) -> str:
        return self.base.url

    def create(self, key: str, data: bytes) -> bool:
        return self.top.create(key, data)

    def replace(self, key: str, data: bytes) -> None:
        self.top.replace(key, data)

    def get(self, key: str) -> bytes:
        try:
            return self.top.get(key)
        except Missing:
            return self.base.get(key)

    def exists(self, key: str) -> bool:
        return self.top.exists(key) or self.base.exists(key)

    def keys(self, prefix: str) -> list[str]:
        return sorted({*self.top.keys(prefix), *self.base.keys(prefix)})

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        layers = self.base, self.top
        return iter({o.key: o for layer in layers for o in layer.objects(prefix)}.values())

    def scan(self, prefixes: Sequence[str]) -> dict[str, list[StoredObject]]:
        return {prefix: list(self.objects(prefix)) for prefix in prefixes}

    def delete(self, key: str) -> None:
        (self.top if self.top.exists(key) else self.base).delete(key)
