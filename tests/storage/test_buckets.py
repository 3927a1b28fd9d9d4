"""Lost replies, large objects, public buckets, and servers that ignore put-if-absent."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import botocore.endpoint
import botocore.handlers
import pytest

import fidfleet
from fidfleet.config.specs import RunSpec
from fidfleet.workspace import Workspace
from fidfleet_storage.backends import local, s3_uploads
from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.errors import BadInput, Unavailable, WorkerUnusable
from fidfleet_storage.formats import keys
from making import named_files, pictures
from oracles import tiny_fid
from relay import Relay

LARGE = os.urandom((5 << 20) + 100)  # S3 takes no part under 5 MiB but the last


@pytest.fixture
def relay(bucket, s3_server, monkeypatch):
    """New clients go through this relay, and boto retries without waiting."""
    clock = SimpleNamespace(sleep=lambda seconds: None)
    monkeypatch.setattr(botocore.endpoint, "time", clock)
    with closing(Relay(s3_server.port)) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay


@pytest.fixture
def in_parts(bucket, s3_server, monkeypatch):
    """`LARGE` is uploaded in two parts, and no upload may be left unfinished."""
    monkeypatch.setattr(s3_uploads, "MULTIPART_BYTES", 5 << 20)
    monkeypatch.setattr(s3_uploads, "PART_BYTES", 5 << 20)
    yield
    listed = s3_server.client.list_multipart_uploads(Bucket=s3_server.bucket)
    assert [each for each in listed.get("Uploads", ()) if bucket[-16:] in each["Key"]] == []


def lose_replies(relay, times, method, word=""):
    relay.lose_reply = lambda line: (
        line.startswith(method) and word in line and relay.spoiled < times
    )


def before_signing(monkeypatch, operation, change):
    """Have new clients call `change` on the request of each `operation`."""
    handler = f"before-sign.s3.{operation}", lambda request, **_: change(request)
    handlers = [*botocore.handlers.BUILTIN_HANDLERS, handler]
    monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", handlers)


def patient(url):
    return RetryingStore(open_store(url), RetryPolicy(60))


# boto makes three attempts, so the fourth is that of the RetryingStore.
@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("data", [b"small", LARGE], ids=["whole", "in parts"])
def test_a_write_whose_reply_is_lost_is_still_ours_and_no_other_is(
    bucket, relay, in_parts, data, times
):
    store, last_request = patient(bucket), ("POST", "uploadId") if data is LARGE else ("PUT",)
    for is_first in (True, False):
        relay.spoiled = 0
        lose_replies(relay, times, *last_request)
        assert store.create("k", data) is is_first
        assert relay.spoiled == times
    assert store.get("k") == data


def test_a_board_is_created_though_each_first_reply_is_lost(bucket, relay, real, command):
    relay.lose_reply = lambda line: "/boards/" in line and relay.requests.count(line) == 1
    line = ["board", "create", "b", "--reference", real, "-n", 9, "--store", bucket]
    done = command(*line)
    assert (done.returncode, relay.spoiled > 0) == (0, True), done.stderr
    assert "exists" in command(*line).stderr


@pytest.mark.parametrize("data", [b"same", LARGE], ids=["whole", "in parts"])
def test_of_writers_with_the_same_bytes_and_lost_replies_one_wins(bucket, relay, in_parts, data):
    lose_replies(relay, 3, *(("POST", "uploadId") if data is LARGE else ("PUT",)))
    store = patient(bucket)
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(lambda _: store.create("lock", data), range(3))) == 1


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO])
@pytest.mark.parametrize("outage", [False, True], ids=["at once", "after an outage"])
def test_a_link_that_nfs_reports_as_failed_is_still_ours(monkeypatch, code, outage):
    link, is_linked, outages = os.link, local._is_linked, []

    def link_and_fail(source, target):
        link(source, target)
        outages.extend([OSError(errno.EIO, "Input/output error")] * outage)
        raise OSError(code, os.strerror(code))

    def ask(path):
        if outages:
            raise outages.pop()
        return is_linked(path)

    monkeypatch.setattr(os, "link", link_and_fail)
    monkeypatch.setattr(local, "_is_linked", ask)
    store = patient("objects")
    assert [store.create("k", b"same") for _ in range(2)] == [True, False]
    assert os.listdir("objects") == ["k"]


def test_a_large_object_goes_in_parts_and_is_written_once(bucket, relay, in_parts):
    store = open_store(bucket)
    assert store.create("k", LARGE)
    assert sum("partNumber" in line for line in relay.requests) == 2
    assert not store.create("k", LARGE[::-1])
    assert store.get("k") == LARGE


def test_a_part_that_is_damaged_on_its_way_leaves_nothing(bucket, relay, in_parts, monkeypatch):
    def damage(request):
        request.data = bytes(len(request.body.getvalue()))

    before_signing(monkeypatch, "UploadPart", damage)
    store = open_store(bucket)
    with pytest.raises(Unavailable, match="BadDigest"):
        store.create("k", LARGE)
    assert not store.exists("k")


def test_a_bucket_that_ignores_put_if_absent_is_refused_and_loses_nothing(
    bucket, real, command, monkeypatch
):
    store_id = Workspace.connect(RunSpec(store=bucket)).store_id
    before_signing(
        monkeypatch, "PutObject", lambda request: request.headers.__delitem__("If-None-Match")
    )
    for url in (bucket, f"{bucket}-new"):
        with pytest.raises(BadInput, match="ignores put-if-absent"):
            fidfleet.score(real, reference=real, store=url)
        assert "ignores put-if-absent" in command("doctor", "--json", "--store", url).stdout
        assert open_store(url).keys("") == ["store.json"]
    assert Workspace(RunSpec(store=bucket)).store_id == store_id


def test_checking_a_bucket_takes_one_request(bucket, relay):
    Workspace.connect(RunSpec(store=bucket))
    relay.requests.clear()
    Workspace.connect(RunSpec(store=bucket))
    assert [line.split()[0] for line in relay.requests] == ["GET", "PUT"]


@pytest.mark.parametrize("mode", ["forbidden", "throttling"])
def test_a_bucket_that_takes_no_writes_can_still_be_opened(bucket, relay, monkeypatch, mode):
    store_id = Workspace.connect(RunSpec(store=bucket)).store_id
    before_signing(monkeypatch, "PutObject", lambda request: setattr(relay, "mode", mode))
    assert Workspace.connect(RunSpec(store=bucket)).store_id == store_id
    assert relay.spoiled


@pytest.fixture
def public(bucket, s3_server):
    """The URL of a new bucket that anyone may read."""
    name = f"public-{bucket[-16:]}"
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"],
    }
    s3_server.client.create_bucket(Bucket=name)
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3_server.client.put_bucket_policy(Bucket=name, Policy=policy)
    yield f"s3://{name}"
    s3_server.client.delete_bucket(Bucket=name)  # SeaweedFS reserves volumes for each bucket


def test_a_public_bucket_is_read_without_credentials(public, bucket, real, shown, command):
    for name, data in named_files(pictures(9)).items():
        open_store(public).create(f"set/{name}", data)
    store = f"{public}/store"
    job = fidfleet.score(pictures(9, seed=2), reference=real, store=store).job
    (factor,) = open_store(store).keys(keys.FACTORS)
    open_store(store).delete(factor)  # a cache, which a reader cannot fill again
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]

    expected = tiny_fid(pictures(9), pictures(30, seed=1))
    assert fidfleet.score(f"{public}/set", reference=real).fid == pytest.approx(expected, rel=1e-5)
    assert len(shown(f"list --store {store}")["jobs"]) == 1
    for line in (f"status {job}", f"report {job}", "store check"):
        assert command(*line.split(), "--store", store).returncode == 0

    done = command("score", real, "--reference", real, "--store", store)
    assert done.returncode == 2
    assert f"Cannot write to {store}, because no AWS credentials were found" in done.stderr
    with pytest.raises(WorkerUnusable, match=r"is not public.*AWS_PROFILE"):
        open_store(bucket).keys("")


def test_small_objects_skip_boto3_once_it_has_shown_the_way(bucket, relay, monkeypatch):
    store, calls = open_store(bucket), []
    names = ["a.png", "b c+d%20&=?#.png", "é/~x.png", "f.png"]
    for name in names:
        store.replace(name, name.encode())
    read_range = store.read_range
    monkeypatch.setattr(store, "read_range", lambda *a: calls.append(a[0]) or read_range(*a))

    def read(found):
        return store.read_small(found.key, found.etag, found.size).decode()

    listed = [store.stat(name) for name in names]
    assert (list(map(read, listed)), calls) == (names, ["a.png"])
    store.replace("f.png", b"other")
    with pytest.raises(BadInput, match="changed after the job was submitted"):
        read(listed[-1])
    relay.mode = "dropping"
    with pytest.raises(Unavailable):
        read(listed[0])
