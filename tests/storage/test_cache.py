"""The cache stays within its limit and its disk, and keeps what a live process is using."""

import errno
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fidfleet
from fidfleet.config.specs import RunSpec
from fidfleet.plan.stager import open_stager
from fidfleet.run import jobs
from fidfleet.run.local_executor import open_runner
from fidfleet_storage.blobs import eviction
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_storage.records.sets import Attachment, Generator
from fidfleet_workers.generators.dcgan import DCGAN
from making import named_files, pictures, write_files, write_tar

HOLDER = """
from pathlib import Path
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.records.sets import Attachment

def stalled():
    yield bytes(100)
    print(flush=True)
    input()

cache = Cache(Path("cache"), 1000)
with cache.attachment(Attachment("used", "used.pt"), lambda: [("f", [bytes(100)])]):
    cache.attachment(Attachment("half", "half.pt"), lambda: [("f", stalled())]).__enter__()
"""


def holding(cache, name, pieces=(bytes(100),)):
    return cache.attachment(Attachment(name, f"{name}.pt"), lambda: [("f", pieces)])


def use(cache, *names):
    for name in names:
        with holding(cache, name):
            pass


def cached():
    """The names of the checkpoints in the cache, half-written ones included."""
    return sorted(path.stem for path in Path("cache").rglob("*.pt"))


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    """A disk whose `room`, beyond what is always kept free, only the cached checkpoints take."""
    disk = SimpleNamespace(room=1 << 40)

    def usage(path):
        taken = 100 * len(cached()) if disk.room < 1 << 40 else 0
        return SimpleNamespace(free=eviction.MIN_FREE_BYTES + disk.room - taken)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def test_the_least_recently_used_entry_goes_before_a_new_one_is_written():
    cache = Cache(Path("cache"), 250)
    use(cache, "a", "b")
    for age, name in enumerate("ba"):
        os.utime(next(cache.root.rglob(f"{name}.pt")).parent, (1000 - age,) * 2)
    use(cache, "a")

    def pieces():
        yield bytes(60)
        assert cached() == ["a", "c"]
        yield bytes(40)

    with holding(cache, "c", pieces()) as path:
        assert path.stat().st_size == 100


def test_an_entry_stays_until_its_last_user_is_done():
    cache = Cache(Path("cache"), 0)
    with holding(cache, "a"):
        use(cache, "a", "b", "c")
        assert cached() == ["a", "c"]
    use(cache, "d")
    assert cached() == ["d"]


def test_another_process_keeps_its_entries_until_it_is_killed():
    cache, pipes = Cache(Path("cache"), 0), dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        use(cache, "a")
        assert cached() == ["a", "half", "used"]
        holder.kill()
    use(cache, "b")
    assert cached() == ["b"]
    assert not list(cache.root.rglob("*.hold"))


def test_users_that_evict_each_others_entries_always_find_their_own():
    def read(number):
        name = str(number % 5)
        with holding(Cache(Path("cache"), 0), name, [name.encode()]) as path:
            return path.read_text() == name

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, range(60)))


def test_entries_are_measured_only_now_and_then(monkeypatch):
    cache, measured, size = Cache(Path("cache"), 100 * 100), [], eviction._size
    monkeypatch.setattr(eviction, "_size", lambda path: measured.append(path) or size(path))
    use(cache, *map(str, range(100)), "0")
    assert len(measured) <= 2  # the first entry and its draft
    use(cache, *map(str, range(100, 150)))
    assert 85 <= len(cached()) <= 100
    assert len(measured) < 50 * 15  # a scan for each write would take 50 * 100
    assert len(os.listdir("cache/attachments")) <= 2 * 100 + 2  # no lock outlives its entry


def test_a_nearly_full_disk_takes_only_as_many_entries_as_it_needs(disk):
    cache, disk.room = Cache(Path("cache"), 1 << 30), 450
    use(cache, *"abcdef")
    assert len(cached()) == 3
    disk.room = 150
    with cache.scratch():
        assert len(cached()) == 1


def test_a_quota_takes_the_idle_entries_and_only_then_fails():
    cache = Cache(Path("cache"), 1 << 30)

    def files():
        if len(cached()) > 1:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return [("f", [b"new"])]

    use(cache, "idle")
    with holding(cache, "held"), cache.attachment(Attachment("b", "b.pt"), files):
        assert cached() == ["b", "held"]
        with pytest.raises(WorkerUnusable, match=r"quota exceeded.*FIDFLEET_CACHE"):
            cache.attachment(Attachment("c", "c.pt"), files).__enter__()


def test_unpacking_an_archive_takes_the_room_of_idle_entries(real, monkeypatch):
    use(Cache(Path("cache"), 1000), "idle")

    def usage(path):  # the disk fills once unpacking has begun
        is_full = cached() and list(Path("cache").glob("scratch-*/*.tar"))
        return SimpleNamespace(free=0 if is_full else 1 << 40)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    write_tar("set.tar.gz", named_files(pictures(9)), "w:gz")
    assert fidfleet.score("set.tar.gz", reference=real).samples.count == 9
    assert cached() == []


def test_the_cache_writes_nothing_outside_itself(tmp_path):
    wanted, files = Attachment("x", "model", folder=True), [("../../../../escaped", [b"x"])]
    with pytest.raises(BadInput, match="unsafe"):
        Cache(tmp_path / "node", 1 << 30).attachment(wanted, lambda: files).__enter__()
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    "line",
    ["nightly --once", "sweep --generator scripted:load --checkpoint *.pt -n 9 --reference real"],
    ids=["watch", "sweep"],
)
def test_a_command_holds_one_of_its_many_checkpoints_at_a_time(line, real, shown, monkeypatch):
    monkeypatch.setenv("FIDFLEET_CACHE_GB", "1e-7")
    watch = 'name="w"\ncheckpoints="*.pt"\ngenerator="scripted:load"\nreference="real"\nsamples=9'
    write_files(Path(), {"fidfleet.toml": f"[[watch]]\n{watch}\nsettle_seconds=0\nmargin=1000"})
    write_files(Path(), {f"{step}.pt": f"0.{step}".ljust(100) for step in range(4)})
    shown(line)
    assert len(shown("list")["jobs"]) == 4
    assert len(cached()) == 1


def evict_all():
    eviction.Evictor(Path("cache")).free_disk(math.inf)


def test_a_snapshot_outlasts_evictions_while_training_overwrites_its_file(real, monkeypatch):
    def overwriting(*arguments, work_left=jobs.work_left):
        Path("last.pt").write_text("not a number")
        evict_all()
        return work_left(*arguments)

    Path("last.pt").write_text("0.5")
    monkeypatch.setattr(jobs, "work_left", overwriting)
    request = dict(generator="scripted:load", checkpoint="last.pt", n=9, reference=real)
    assert fidfleet.score(**request).samples.count == 9


def test_a_runner_holds_only_the_checkpoint_that_it_has_loaded():
    torch.save({"gen": DCGAN(8, 4).state_dict()}, "good.pt")
    Path("bad.pt").write_text("no weights")
    run = RunSpec(store="store", cache=Path("cache"), device="cpu")
    with open_stager(run) as stager:
        good, bad = (
            Generator("dcgan", 0, checkpoint=stager.attach(n)) for n in ("good.pt", "bad.pt")
        )
        with open_runner(stager) as runner:
            runner.try_generator(good)
            evict_all()
            assert cached() == ["good"]
            with pytest.raises(BadInput):
                runner.try_generator(bad)
            evict_all()
            assert cached() == []
