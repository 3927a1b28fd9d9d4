"""Downloads, against a server on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fidfleet_storage.cache import Cache
from fidfleet_storage.errors import Unfit
from fidfleet_storage.local import LocalStore
from fidfleet_workers.inputs import Inputs
from fidfleet_workers.protocols import find_protocol
from fidfleet_workers.weights import WeightsFinder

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


def finder(tmp_path, mirror, node="cache"):
    return WeightsFinder(
        Inputs(LocalStore(tmp_path / "store"), Cache(tmp_path / node, 0)), (), mirror.url
    )


def test_two_workers_download_once(tmp_path, mirror, torchvision_weights):
    with ThreadPoolExecutor(2) as pool:
        paths = set(pool.map(lambda _: finder(tmp_path, mirror).path(PINNED), range(2)))
    assert [path.read_bytes() == torchvision_weights.read_bytes() for path in paths] == [True]
    assert mirror.requests == ["/inception_v3.tv_in1k.safetensors"]


def test_half_a_download_is_never_kept(tmp_path, mirror):
    mirror.cut = 1_000_000
    with pytest.raises(Unfit, match="--weights"):
        finder(tmp_path, mirror).path(PINNED)
    assert not list((tmp_path / "cache").rglob("*/weights/*/weights"))
    mirror.cut = None
    assert finder(tmp_path, mirror).path(PINNED).stat().st_size > 90_000_000


def test_a_damaged_cached_file_is_fetched_again(tmp_path, mirror):
    finder(tmp_path, mirror).path(PINNED).write_bytes(b"rot")
    assert finder(tmp_path, mirror).path(PINNED).stat().st_size > 90_000_000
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
    assert finder(tmp_path, mirror, "offline").path(PINNED).stat().st_size > 90_000_000
    assert len(mirror.requests) == 1
