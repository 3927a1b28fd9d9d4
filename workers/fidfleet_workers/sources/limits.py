"""Limits on an image set. docs/inputs.md states them for users."""

from fidfleet_storage.errors import BadInput

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_METADATA_BYTES = 64 << 20  # a PNG's text and colour profiles, after decompression
MAX_IMAGES = 20_000_000
MAX_SHARDS = 100_000
MAX_UNPACKED_BYTES = 1 << 40
MAX_BLOCK_BYTES = 4 << 30  # an HDF5 chunk or a Parquet row group, which is unpacked whole


def check_count(label: str, count: int) -> None:
    """Refuse the set `label` if it has more than `MAX_IMAGES` images."""
    if count > MAX_IMAGES:
        raise BadInput(f"{label} has more than {MAX_IMAGES:,} images, the limit. Use a subset.")


def check_pixels(name: str, width: int, height: int) -> None:
    """Refuse the image `name` if it has more than `MAX_PIXELS` pixels."""
    if width * height > MAX_PIXELS:
        raise BadInput(
            f"{name} is {width}×{height}, past the limit of {MAX_PIXELS:,} pixels. Shrink it."
        )


def check_bytes(name: str, size: int, limit: int) -> None:
    """Refuse `name` if its unpacked `size` is over `limit`. Both are in bytes."""
    if size > limit:
        raise BadInput(
            f"{name} holds {size / (1 << 30):,.1f} GiB when unpacked, past the limit of "
            f"{limit >> 30:,} GiB. Save it in smaller pieces."
        )


def check_shards(label: str, count: int, shard_size: int) -> None:
    """Refuse a set of `count` images if it would need more than `MAX_SHARDS` shards."""
    if count > MAX_SHARDS * shard_size:
        raise BadInput(f"{label} would make more than {MAX_SHARDS:,} shards. Raise --shard-size.")
