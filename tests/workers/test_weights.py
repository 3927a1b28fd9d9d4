"""Downloads, against a server on loopback."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

from cluster import COMMAND
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.networks.weights import find_weights
from fidfleet_workers.sources.inputs import Inputs
from making import pictures

PINNED = find_protocol("torchvision").pin()


@pytest.fixture
def mirror(torchvision_weights):
    content = torchvision_weights.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if "tv_in1k" not in self.path:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: server.cut])

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.cut = [], None
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(tmp_path, mirror, node="cache"):
    store, cache = LocalStore(tmp_path / "store"), Cache(tmp_path / node, 0)
    return find_weights(PINNED, Inputs(store, cache, weights_mirror=mirror.url))


def test_two_workers_download_once(tmp_path, mirror, torchvision_weights):
    with ThreadPoolExecutor(2) as pool:
        paths = set(pool.map(lambda _: fetched(tmp_path, mirror), range(2)))
    assert [path.read_bytes() == torchvision_weights.read_bytes() for path in paths] == [True]
    assert mirror.requests == ["/inception_v3.tv_in1k.safetensors"]


def test_half_a_download_is_never_kept(tmp_path, mirror):
    mirror.cut = 1_000_000
    with pytest.raises(WorkerUnusable, match="--weights"):
        fetched(tmp_path, mirror)
    assert not list((tmp_path / "cache").rglob("*/weights/*/weights"))
    mirror.cut = None
    assert fetched(tmp_path, mirror).stat().st_size > 90_000_000


def test_a_damaged_cached_file_is_fetched_again(tmp_path, mirror):
    fetched(tmp_path, mirror).write_bytes(b"rot")
    assert fetched(tmp_path, mirror).stat().st_size > 90_000_000
    assert len(mirror.requests) == 2


def test_a_failed_download_names_the_ways_out_and_never_falls_back(
    command, real, mirror, monkeypatch
):
    monkeypatch.delenv("FIDFLEET_PROTOCOL")
    monkeypatch.setenv("FIDFLEET_WEIGHTS_MIRROR", mirror.url)
    done = command("score", real, "--reference", real)
    assert (done.returncode, done.stdout) == (2, "")
    for text in ("pt_inception-2015-12-05-6726825d.pth", "--weights", "--protocol torchvision"):
        assert text in done.stderr
    assert mirror.requests == ["/pt_inception-2015-12-05-6726825d.pth"]


def test_fetched_weights_reach_an_offline_node_through_the_store(
    command, tmp_path, mirror, monkeypatch
):
    monkeypatch.setenv("FIDFLEET_WEIGHTS_MIRROR", mirror.url)
    assert command("weights", "fetch", "--protocol", "torchvision").returncode == 0
    assert fetched(tmp_path, mirror, "offline").stat().st_size > 90_000_000
    assert len(mirror.requests) == 1


def test_hf_endpoint_serves_the_weights_that_are_on_the_hub(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"{mirror.url}/")
    inputs = Inputs(LocalStore(tmp_path / "s"), Cache(tmp_path / "c", 1 << 40))
    assert find_weights(PINNED, inputs).exists()
    assert mirror.requests == [urlsplit(find_protocol("torchvision").weights.url).path]


def test_a_read_only_cache_that_holds_the_weights(torchvision_weights, tmp_path):
    entry = tmp_path / "cache/weights" / PINNED.weights_sha256
    entry.mkdir(parents=True)
    shutil.copy(torchvision_weights, entry / "weights")
    for folder in (entry, entry.parent, tmp_path / "cache"):
        folder.chmod(0o555)
    np.savez_compressed("real.npz", pictures(2))
    Path("g.txt").write_text("0.1")
    # Root may write anywhere, unless it gives up that right.
    limited = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    line = "score --generator scripted:load --checkpoint g.txt -n 2 --reference real.npz"
    done = subprocess.run([*limited, *COMMAND, *line.split(), "--protocol", "torchvision"])
    assert done.returncode == 0
    assert os.listdir(tmp_path / "cache") == ["weights"]
