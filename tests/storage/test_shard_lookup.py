"""Finding the stored shards of a job, in a folder and on a real S3 server."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fidfleet_storage.backends.store import open_store
from fidfleet_storage.digest import make_id
from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.sets import Output, Shard
from fidfleet_storage.repositories.shard_lookup import ShardLookup, unfinished

OUTPUTS = Output("partial", "p"), Output("thumbnails")


def work_of(ids):
    return {each: ShardWork(None, Shard(each, 0, 9), OUTPUTS) for each in ids}


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_shards_are_found_across_pages_and_among_other_jobs(where, request):
    store = open_store(request.getfixturevalue("bucket") if where == "s3" else "objects")
    ids = [make_id(number) for number in range(3000)]
    stored = [keys.output(each, output) for each in ids[:500] for output in OUTPUTS]
    stored += [keys.output(each, OUTPUTS[0]) for each in ids[500:551]]
    stored += [keys.output(keys.part_id(ids[600], range(4)), output) for output in OUTPUTS]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.create(key, b""), stored))

    lookup, found = ShardLookup(store, work_of(ids)), {}
    while not lookup.is_done:
        found |= lookup.step()
    assert {each for each in ids if found[each] is not None} == set(ids[:500])
    assert lookup.requests <= 3
    for few in (ids[498:503], ids[490:530], ids[400:700]):
        assert unfinished(store, work_of(few)) == [each for each in few if each not in ids[:500]]


def test_a_folder_sees_past_a_remembered_not_found(monkeypatch):
    """As an NFS client does, this forgets that a name was absent when its folder is opened."""
    store, absent = open_store("objects"), set()
    store.create("a/first", b"")

    def remembering(function):
        def call(path, **options):
            if absent & {Path(path), *Path(path).parents}:
                raise FileNotFoundError
            if function is scandir:
                absent.difference_update([each for each in absent if each.parent == Path(path)])
            return function(path, **options)

        return call

    store.create("a/b/c", b"new")
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", remembering(scandir))
    monkeypatch.setattr(Path, "stat", remembering(Path.stat))
    monkeypatch.setattr(Path, "read_bytes", remembering(Path.read_bytes))
    for sees in (store.exists, store.get, store.keys):
        absent.add(Path(store.url, "a/b"))
        assert sees("a/b/c")
