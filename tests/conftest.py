"""Servers are real and required. Only outside data may be absent, and not in CI."""

import gc
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

# Idle BLAS threads would spin, on cores that other test processes need. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import hypothesis
import pytest

import making

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("FIDFLEET_TEST_DATA", ROOT.parent / "shared" / "data"))

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup():
    """Hides what is alive between tests from the garbage collector.

    Each job collects garbage when it unloads its models. Walking the libraries that all the tests
    have imported would take far longer than a small job itself.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's settings, store or cloud account."""
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FIDFLEET_"))]:
        if not name.startswith("FIDFLEET_TEST_"):
            del os.environ[name]
    os.environ.update(
        FIDFLEET_STORE=str(tmp_path / "store"),
        FIDFLEET_CACHE=str(tmp_path / "cache"),
        FIDFLEET_PROTOCOL="tiny",
        FIDFLEET_DEVICE="cpu",
        FIDFLEET_WEIGHTS_MIRROR=(tmp_path / "no-mirror").as_uri(),
        AWS_ACCESS_KEY_ID="unset",
        AWS_SECRET_ACCESS_KEY="unset",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        HF_HUB_DISABLE_TELEMETRY="1",
        PYTHONPATH=os.pathsep.join(
            [str(ROOT / "tests/support"), before.get("PYTHONPATH", "")]
        ).rstrip(os.pathsep),
    )
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    import servers

    server = servers.Redis(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    import servers

    server = servers.S3(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def bucket(s3_server, tmp_path, isolated):
    """The URL of an empty prefix on the S3 server."""
    os.environ.update(s3_server.environment)
    return f"s3://{s3_server.bucket}/{os.urandom(8).hex()}"


@pytest.fixture
def cluster(tmp_path, redis_server, s3_server, isolated):
    from cluster import Cluster

    running = Cluster(tmp_path / "cluster", redis_server, s3_server)
    yield running
    running.close()
    for process in running.processes:
        print(f"--- {process.log.name}\n{process.said()[-3000:]}")  # shown if the test fails


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, which spares each test importing torch anew."""
    from fidfleet.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["fidfleet", *map(str, arguments)])
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            main()
        signal.signal(signal.SIGTERM, on_sigterm)
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def shown(command):
    """What a command that must succeed prints as JSON."""

    def run(line):
        done = command(*line.split(), "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def real(tmp_path):
    """A folder of reference images, which are `making.pictures(30, seed=1)`."""
    return making.write_folder(tmp_path / "real", making.pictures(30, seed=1))


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """Unpacks the first `count` images of each class of a split, and returns the folder."""
    if not DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no CIFAR data in {DATA}")

    def unpack(split, count):
        folder = tmp_path_factory.mktemp(f"cifar-{split}")
        with zipfile.ZipFile(DATA / f"cifar10-{split}-5k.zip") as archive:
            names = [n for n in archive.namelist() if n.endswith(".jpg") and int(n[-8:-4]) < count]
            archive.extractall(folder, names)
        return folder

    return unpack


@pytest.fixture(scope="session")
def torchvision_weights():
    """The real file, downloaded once into the user's own cache."""
    import platformdirs

    from fidfleet_storage.backends.local import LocalStore
    from fidfleet_storage.blobs.cache import Cache
    from fidfleet_workers.networks.protocols import find_protocol
    from fidfleet_workers.networks.weights import find_weights
    from fidfleet_workers.sources.inputs import Inputs

    cache = Cache(platformdirs.user_cache_path("fidfleet"), 1 << 40)
    inputs = Inputs(LocalStore(cache.root / "no-store"), cache)
    return find_weights(find_protocol("torchvision").pin(), inputs)


@pytest.fixture(scope="session")
def standin_weights(torchvision_weights, tmp_path_factory):
    from peers import write_standin

    return write_standin(torchvision_weights, tmp_path_factory.mktemp("weights") / "standin.pth")


@pytest.fixture(scope="session")
def program():
    """Finds a program that only some tests need."""
    import servers

    def find(name):
        try:
            return servers.program(name)
        except RuntimeError:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find


@pytest.fixture
def page(program):
    """A tab in a real browser."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=quiet)
        yield browser.new_page()
        browser.close()
