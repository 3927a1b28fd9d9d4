"""Hub names, against a small server that answers as the Hugging Face Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import peft
import pytest
from huggingface_hub import constants

import tiny_pipelines as tiny
from fidfleet import BadInput
from fidfleet_storage.records.sets import HubModel
from fidfleet_workers.generators.diffusion import hub
from fidfleet_workers.generators.diffusion.planning import correction
from making import write_files
from tiny_pipelines import directly, loaded, same, through_fidfleet

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `served/NAME` as the repository `me/NAME`."""

    def do_GET(self):
        token = self.headers.get("Authorization")
        self.server.tokens.append(token)
        words = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")
        name, action = words[2], words[3] if len(words) > 3 else "revision"
        folder = self.server.root / name
        if not folder.is_dir() or (name == "private" and not token):
            self.send_error(401)
            return
        if action == "resolve":
            body = folder.joinpath(*words[5:]).read_bytes()
        elif action == "tree":
            files = [file for file in folder.rglob("*") if file.is_file()]
            body = json.dumps([self.entry(folder, file) for file in files]).encode()
        else:
            facts = {"private": name == "private", "gated": name == "gated" and "manual"}
            body = json.dumps({"id": f"me/{name}", "sha": COMMIT} | facts).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    @staticmethod
    def entry(folder, file):
        data, path = file.read_bytes(), file.relative_to(folder).as_posix()
        return dict(type="file", path=path, size=len(data), oid=hashlib.sha1(data).hexdigest())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch, isolated):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.root, running.tokens = tmp_path / "served", []
        url = f"http://127.0.0.1:{running.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def fetched(name):
    return hub.download(hub.resolve(name), None)


def test_a_pipeline_loads_from_the_hub_and_then_offline(server, monkeypatch):
    pipeline = tiny.sd()
    pipeline.save_pretrained("served/model")
    pipeline.save_pretrained("served/model", variant="fp16")
    write_files(Path("served/model"), {"mine.ckpt": "unread", "style_lora.safetensors": "unread"})
    folder = fetched("me/model")
    assert not [*folder.glob("*.ckpt"), *folder.rglob("*fp16*")]
    assert same(through_fidfleet(pipeline, folder), directly(pipeline))
    assert correction(hub.folder(HubModel("me/model", COMMIT)), {}, {}) is None
    (note,) = loaded(folder).notes
    assert "2 single-file copies" in note and "3 weights in another" in note

    (folder.parent / ("b" * 40)).mkdir()  # another revision, which the bare name must not mean
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    server.tokens.clear()
    assert loaded(fetched("me/model")).notes == (note,)
    assert hub.resolve(f"me/model@{COMMIT}").commit == COMMIT
    with pytest.raises(BadInput, match="hub cache"):
        hub.resolve("me/model@v2")
    assert not server.tokens


def test_a_cache_without_a_list_of_files_serves_offline(monkeypatch):
    tiny.pixels_only().save_pretrained(f"hub/models--me--model/snapshots/{COMMIT}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert loaded(fetched("me/model")).unet.config.sample_size == 8


def test_a_component_and_a_lora_load_on_a_base_from_the_hub():
    pipeline = tiny.sd()
    pipeline.save_pretrained("served/base")
    tiny.fine_tune(pipeline.vae).save_pretrained("served/vae")
    pipeline.unet.add_adapter(tiny.lora_config(lora_alpha=2))
    layers = peft.get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights("served/lora", layers, weight_name="style.safetensors")
    assets = dict(base=fetched("me/base"), lora=fetched("me/lora"))
    assert same(through_fidfleet(pipeline, fetched("me/vae"), **assets), directly(pipeline))


def test_an_outsider_reaches_only_public_models(server, monkeypatch):
    for name in "public", "private", "gated":
        tiny.pixels_only().save_pretrained(f"served/{name}")
    fetched("me/private")
    assert set(server.tokens) == {"Bearer made-up"}
    server.tokens.clear()
    assert hub.resolve("me/public", private=False).commit == COMMIT
    for name in "me/private", "me/gated":
        with pytest.raises(BadInput, match="public"):
            hub.resolve(name, private=False)
    assert set(server.tokens) == {None}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match="must be a public model"):
        hub.resolve("me/private", private=False)
