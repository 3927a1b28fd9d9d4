"""Checks that a store refuses to overwrite, which locks and event logs depend on."""

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput


def check_put_if_absent(store: Store, key: str, data: bytes) -> None:
    """Write `data` over the existing object `key`, and raise `BadInput` if the store allows it.

    It takes one request. Pass the object's own bytes, and a faulty store loses nothing.
    """
    if store.create(key, data):
        raise BadInput(
            f"{store.url} ignores put-if-absent (If-None-Match), so simultaneous writers can lose "
            "each other's records. Update the S3 server, or use a shared folder."
        )
