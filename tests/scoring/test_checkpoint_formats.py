"""Checkpoint files and folders are read without running anything, in bounded time and memory."""

import enum
import functools
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_ema import ExponentialMovingAverage

from fidfleet_workers.checkpoints import read_checkpoint
from saved_models import assert_loads, net, parameters, refusal, saved

RAW = net(1).state_dict()


class Calls:
    """Unpickling this calls `function`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class Touches:
    """Building one, or setting its state, leaves a file."""

    def __init__(self, name):
        Path(name).touch()

    def __setstate__(self, state):
        Path("ran").touch()


class Settings(dict):
    pass


Stage = enum.Enum("Stage", ["FIT"])


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_come_back_as_saved(protocol, zipped):
    grid = torch.arange(24.0).reshape(4, 6)
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    tensors = {
        "view": grid.T[1:, ::2],
        "parameter": nn.Parameter(grid),
        "empty": torch.ones(0, 3),
        "odd_bytes": torch.tensor([True, False, True]),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": grid.to_sparse(),
        "rows": grid.to_sparse_csr(),
        "tagged": tagged,
        **{str(kind): grid.to(kind) for kind in (torch.half, torch.bfloat16, torch.int64)},
        **({"uint16": grid.to(torch.uint16)} if zipped else {}),
    }
    torch.save(tensors, "g.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_checkpoint(Path("g.pt")), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dump", [torch.save, None])
def test_objects_are_passed_over_and_nothing_runs(protocol, dump):
    from omegaconf import OmegaConf

    with_state = Touches("made")
    with_state.name = "state"
    content = Settings(
        state_dict=RAW,
        hyper_parameters={"cfg": OmegaConf.create({"a": {"b": [1, "${a}"]}}), "loss": nn.L1Loss()},
        callbacks={Touches: {"best": torch.tensor(1.0)}},
        others=[with_state, Calls(Touches, "ran"), Stage.FIT, functools.partial(max, 1), {1, 2}],
    )
    if dump:
        dump(content, "g.pt", pickle_protocol=protocol)
    else:
        Path("g.pt").write_bytes(pickle.dumps(content, protocol))
    assert_loads("g.pt", RAW)
    assert not Path("ran").exists()


def test_a_module_that_a_file_names_is_not_imported(monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')\nclass Config: pass")
    monkeypatch.syspath_prepend(".")
    Path("g.pt").write_bytes(b"}Vconfig\ncplanted\nConfig\n)Rs.")
    assert list(read_checkpoint(Path("g.pt"))) == ["config"]
    assert "planted" not in sys.modules


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "code",
    [
        Calls(os.system, "touch ran"),
        Calls(open, "ran", "w"),
        Calls(subprocess.Popen, ["touch", "ran"]),
        Calls(Path.touch, Path("ran")),
        Calls(saved, 1, "ran"),
        functools.partial(eval, "open('ran', 'w')"),
    ],
)
def test_a_pickle_that_would_run_code_is_refused(code, protocol):
    torch.save({"model": RAW, "extra": code}, "g.pt", pickle_protocol=protocol)
    assert "MODULE:FUNCTION" in refusal("g.pt")
    assert not Path("ran").exists()


def test_files_that_hold_code_are_named():
    Path("snapshot.pkl").write_bytes(pickle.dumps({"G_ema": net(1)}))
    Path("ada.pkl").write_bytes(b"ctorch_utils.persistence\n_reconstruct_persistent_obj\n)R.")
    torch.jit.trace(net(1).eval(), torch.ones(2, 4)).save("traced.pt")
    torch.export.save(torch.export.export(net(1).eval(), (torch.ones(2, 4),)), "exported.pt2")
    for path, kind in {
        "snapshot.pkl": "StyleGAN",
        "ada.pkl": "StyleGAN",
        "traced.pt": "TorchScript",
        "exported.pt2": "torch.export",
        saved({"model": net(1)}): "whole pickled module",
    }.items():
        assert kind in refusal(path)
        assert "MODULE:FUNCTION" in refusal(path)


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("safe", [True, False])
def test_shards_load_from_their_folder_or_index(accelerator, safe):
    accelerator.save_model(net(1), "sharded", max_shard_size=300, safe_serialization=safe)
    (index,) = Path("sharded").glob("*.index.json")
    shard = min(Path("sharded").glob("*-of-*"))
    assert_loads("sharded", RAW)
    assert_loads(index, RAW)
    assert "Give the folder" in refusal(shard)
    assert "Give the folder" in refusal(shutil.copy(index, "."))

    outside = shard.rename(shard.name).resolve()
    shard.symlink_to(outside)
    assert "outside its folder" in refusal("sharded")
    shard.unlink()
    weight_map = json.loads(index.read_text())["weight_map"]
    for name in (f"../{shard.name}", str(outside)):
        moved = {
            tensor: name if file == shard.name else file for tensor, file in weight_map.items()
        }
        index.write_text(json.dumps({"weight_map": moved}))
        assert "outside its folder" in refusal(index)


def test_accelerates_training_state(accelerator):
    model = net(1)
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.save_state("one")
    assert_loads("one", RAW)

    accelerator.register_for_checkpointing(ExponentialMovingAverage(net(2).parameters(), 0.9))
    accelerator.save_state("with_ema")
    assert "several sets" in refusal("with_ema")
    assert_loads("with_ema", RAW | parameters(net(2)), "ema")

    accelerator.prepare(net(3))
    accelerator.save_state("two")
    assert_loads("two", RAW, "model")
    assert_loads("two", net(3).state_dict(), "model_1")


def test_an_average_in_a_subfolder_is_a_choice():
    Path("run/ema").mkdir(parents=True)
    saved(RAW, "run/model.pt")
    saved(net(2).state_dict(), "run/ema/model.pt")
    assert "ema.model, model" in refusal("run")
    assert_loads("run", net(2).state_dict(), "ema")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints():
    import torch.distributed.checkpoint as dcp

    average = ExponentialMovingAverage(net(2).parameters(), 0.9).state_dict()
    dcp.save({"model": RAW, "ema": average, "step": 3}, checkpoint_id="dcp")
    assert_loads("dcp", RAW, "model")
    assert_loads("dcp", RAW | parameters(net(2)), "ema")
    assert "whole folder" in refusal("dcp/__0_0.distcp")
    Path("dcp/.metadata").write_bytes(pickle.dumps(Calls(open, "ran", "w")))
    assert "could run any code" in refusal("dcp")
    assert not Path("ran").exists()
    Path("dcp/.metadata").unlink()
    assert "hidden .metadata" in refusal("dcp")


class Columns(torch.Tensor):
    """Has torch.distributed.checkpoint write a matrix in two chunks, as two ranks would."""

    def __create_write_items__(self, name, _):
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, (0, start)),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(torch.Size((0, start)), torch.Size((8, 2))),
                    properties,
                    self.shape,
                ),
            )
            for start in (2, 0)
        ]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)[:, index.offset[1] :][:, :2].clone()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_tensor_is_joined_from_its_chunks():
    import torch.distributed.checkpoint as dcp

    dcp.save(RAW | {"fc.weight": RAW["fc.weight"].as_subclass(Columns)}, checkpoint_id="dcp")
    chunks = dcp.FileSystemReader("dcp").read_metadata().state_dict_metadata["fc.weight"].chunks
    assert len(chunks) == 2
    assert_loads("dcp", RAW)


def doubled(value, times, kind=list):
    for _ in range(times):
        value = kind([value, value])
    return value


@pytest.mark.timeout(30)
def test_containers_that_share_items_or_hold_themselves():
    loop = [torch.ones(2)]
    loop.append(loop)
    assert_loads(saved({"model": RAW, "log": doubled([0], 60), "loop": loop}), RAW)
    assert "expands" in refusal(saved({"model": RAW, "log": doubled([torch.ones(2)], 60)}))


def with_pickle(data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("g.pt", "w", compression) as archive:
        archive.writestr("g/data.pkl", data)
    return "g.pt"


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"]" * 100_000 + b"a" * 99_999 + b".", "no tensors"),
        (b"})" + b"2\x86" * 100 + b"Ns.", "no tensors"),
        (b"}r\xff\xff\xff\x7f.", "no tensors"),
        (b"\x8e" + (1 << 40).to_bytes(8, "little"), "cut off"),
        (b"c__builtin__\nbytearray\nI99999999999\n\x85R.", "no tensors"),
        (
            b"c__builtin__\nlist\nq\0(" + b"N" * 50_000 + b"l\x85q\1" + b"h\0h\1R" * 50_000,
            "expands",
        ),
    ],
    ids=["deep lists", "shared key", "far memo", "long bytes", "large call", "repeated copy"],
)
def test_small_pickles_that_ask_for_a_lot(data, reason):
    assert reason in refusal(with_pickle(data))


def test_compressed_archives_are_not_unpacked():
    assert "expands" in refusal(with_pickle(b"N" * 20_000_000, zipfile.ZIP_DEFLATED))
    torch.save(RAW, original := io.BytesIO())
    with zipfile.ZipFile(original) as source, zipfile.ZipFile("g.pt", "w") as repacked:
        for name in source.namelist():
            repacked.writestr(name, source.read(name), zipfile.ZIP_DEFLATED)
    assert "repacked with compression" in refusal("g.pt")


def test_an_expanded_buffer_loads():
    def build(positions):
        model = nn.Module()
        model.register_buffer("position_ids", positions)
        return model

    expanded = torch.arange(77).expand(4, -1)
    path = saved(build(expanded).state_dict())
    assert_loads(path, {"position_ids": expanded}, model=build(torch.zeros(4, 77).long()))
