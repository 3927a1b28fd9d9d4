"""One contract, kept by a folder and by a real S3 server."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.blobs import bundles
from fidfleet_storage.blobs.attachments import attach_file, attach_folder
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, Damaged, Missing, Unavailable, WorkerUnusable, redact
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Round
from making import write_files
from relay import Relay


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("bucket") if request.param == "s3" else "objects")


def test_an_object_is_written_once(store):
    assert store.create("a/b", b"first")
    assert not store.create("a/b", b"second")
    assert store.get("a/b") == b"first"


def test_of_racing_writers_exactly_one_wins(store):
    with ThreadPoolExecutor(2) as pool:
        won = list(pool.map(lambda byte: store.create("race", bytes([byte]) * 100_000), range(2)))
    assert sorted(won) == [False, True]
    assert store.get("race") == bytes([won.index(True)]) * 100_000


def test_listing_is_by_prefix_and_sorted(store):
    for key in ("x/b/2", "x/a", "x/b/1", "xy", "z"):
        store.create(key, b"1")
    assert store.keys("x/") == ["x/a", "x/b/1", "x/b/2"]
    assert store.keys("x") == ["x/a", "x/b/1", "x/b/2", "xy"]
    assert store.keys("nothing/") == []


def test_a_deleted_object_is_missing_and_can_be_written_again(store):
    store.create("k", b"old")
    store.delete("k")
    store.delete("k")
    assert not store.exists("k")
    with pytest.raises(Missing):
        store.get("k")
    assert store.create("k", b"new")


def test_an_altered_record_is_found_and_kept(store):
    documents.write(store, "r", Round("job", 7))
    assert documents.read(store, "r", Round) == Round("job", 7)
    store.create("altered", store.get("r").replace(b":7", b":8"))
    with pytest.raises(Damaged):
        documents.read(store, "altered", Round)
    assert b":8" in store.get("altered")


def test_a_folder_crosses_the_store_in_chunks_and_keeps_its_names(store, tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "CHUNK_BYTES", 1000)
    files = {"unet/wéights.bin": os.urandom(3500), "empty": b"", "z.json": b"{}"}
    folder = write_files(tmp_path / "model", files)
    local = attach_folder("model", {name: folder / name for name in files})
    bundles.write_bundle(store, local.record.sha256, local.files())
    assert len(store.keys("v1/chunks/")) == 4
    cache = Cache(tmp_path / "node", 1 << 30)
    bundle = bundles.read_bundle(store, local.record.sha256)
    with cache.attachment(local.record, lambda: bundle) as copy:
        assert copy.name == "model"
        assert {name: (copy / name).read_bytes() for name in files} == files
    with cache.attachment(local.record, lambda: pytest.fail("fetched twice")) as again:
        assert again == copy


def test_a_file_that_changes_while_it_is_staged_leaves_no_bundle(store, tmp_path):
    path = write_files(tmp_path, {"g.pt": b"one"}) / "g.pt"
    local = attach_file(path)
    path.write_bytes(b"two")
    with pytest.raises(BadInput, match="changed"):
        bundles.write_bundle(store, local.record.sha256, local.files())
    assert not store.exists(keys.manifest(local.record.sha256))


def test_staging_again_mends_a_damaged_chunk(store):
    bundles.write_bundle(store, "d", [("f", [b"content"])])
    (chunk,) = store.keys("v1/chunks/")
    store.delete(chunk)
    store.create(chunk, b"c0ntent")
    with pytest.raises(Damaged):
        [list(pieces) for _, pieces in bundles.read_bundle(store, "d")]
    bundles.write_bundle(store, "d", [("f", [b"content"])])
    assert [b"".join(pieces) for _, pieces in bundles.read_bundle(store, "d")] == [b"content"]


@pytest.mark.parametrize("mode", ["throttling", "dropping"])
def test_passing_failures_of_s3_are_waited_out(bucket, s3_server, monkeypatch, mode):
    relay = Relay(s3_server.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    store, relay.mode = open_store(bucket), mode
    with pytest.raises(Unavailable):
        store.get("k")
    patient = RetryingStore(store, RetryPolicy(60, lambda cause: setattr(relay, "mode", "up")))
    assert patient.create("k", b"kept")
    assert store.get("k") == b"kept"
    relay.close()


def test_a_key_with_an_at_sign_is_not_taken_for_a_password():
    assert redact("s3://bucket/icon@2x.png is empty") == "s3://bucket/icon@2x.png is empty"


def test_wrong_credentials_are_not_a_passing_failure_and_are_not_repeated(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(WorkerUnusable, match="credentials") as refused:
        open_store(bucket).get("k")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@h:1/0", "rediss://me:hun@ter2@h/0", "redis://h/0?password=hunter2"]
)
def test_passwords_are_hidden(url):
    assert "ter2" not in redact(f"Cannot reach {url} today")
    assert redact(f"Cannot reach {url} today").endswith(" today")
