"""A tour through every library that the product depends on. `make test-lowest` runs it too."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import fidfleet
from fidfleet_workers.generators.dcgan import DCGAN
from making import encoded, pictures, write_files
from oracles import tiny_fid


def test_a_score_in_one_process_gives_the_known_value(cifar, torchvision_weights, shown):
    """The value is the peer's, as are those of the other protocols in test_protocols.py."""
    sets = f"{cifar('test', 20)} --reference {cifar('train', 20)}"
    result = shown(f"score {sets} --protocol torchvision --weights {torchvision_weights}")
    assert result["metrics"]["fid"]["value"] == pytest.approx(114.85769, rel=1e-5)
    assert result["protocol"]["standard_weights"]
    assert not any("not the standard file" in note for note in result["notes"])
    assert shown(f"report {result['job']}")["left_out"] == {}


def test_a_score_on_a_fleet_is_that_of_one_process(cluster, real):
    torch.manual_seed(0)
    torch.save({"gen": DCGAN(8, 4).state_dict()}, "g.pt")
    request = dict(generator="dcgan", checkpoint="g.pt", n=24, reference=real, shard_size=8)
    cluster.workers(2)
    spread = fidfleet.score(**request, **cluster.settings, metrics="kid,precision")
    assert spread.fid == pytest.approx(fidfleet.score(**request).fid, rel=1e-5)
    assert len(cluster.start("status", "--json").result()["workers"]) == 2


def test_a_table_a_watch_and_every_commands_help(real, shown, command):
    pq.write_table(pa.table({"image": list(map(encoded, pictures(9)))}), "set.parquet")
    expected = tiny_fid(pictures(9), pictures(30, seed=1))
    assert fidfleet.score("set.parquet", reference=real).fid == pytest.approx(expected, rel=1e-5)
    watch = 'name="w"\ncheckpoints="*.txt"\ngenerator="scripted:load"\nreference="real"\nsamples=9'
    write_files(Path(), {"fidfleet.toml": f"[[watch]]\n{watch}\nsettle_seconds=0", "1.txt": "0"})
    shown("nightly --once")
    assert shown("nightly history w --tensorboard logs --out history.html")["best"]["step"] == 1
    for words in ("", "score", "board submit", "store repair", "worker"):
        assert "Usage" in command(*words.split(), "--help").stdout
