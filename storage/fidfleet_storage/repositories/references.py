"""References that have a name in the store."""

import re

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.sets import ImageSet

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


def check_name(what: str, name: str) -> None:
    """Refuse a name that is unsafe in a key or a file name. `what` is the kind of thing named."""
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name!r} cannot name a {what}. Use up to 100 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )


def find_reference(store: Store, name: str) -> ImageSet | None:
    """Return the reference called `name`, or None if there is none."""
    return documents.find(store, keys.reference(name), ImageSet) if _NAME.fullmatch(name) else None


def get_reference(store: Store, name: str) -> ImageSet:
    """Return the reference called `name`, or raise `BadInput` with the names that exist."""
    if found := find_reference(store, name):
        return found
    raise unknown("reference", name, reference_names(store) or ["(there are none)"])


def reference_names(store: Store) -> list[str]:
    """Return the names of the store's references."""
    return [key[len(keys.REFERENCES) : -len(".json")] for key in list_keys(store, keys.REFERENCES)]


def check_free(store: Store, images: ImageSet) -> None:
    """Refuse a set whose label already names a different reference.

    A name must keep its meaning, because earlier scores were computed against it.
    """
    existing = find_reference(store, images.label)
    if existing and (existing.id, existing.statistics) != (images.id, images.statistics):
        raise BadInput(
            f"The reference {images.label!r} exists, with other contents. Choose another name, "
            f"or first run: fidfleet reference remove {images.label}"
        )


def save_reference(store: Store, images: ImageSet) -> None:
    """Store a set under its label."""
    if not documents.write(store, keys.reference(images.label), images):
        check_free(store, images)
