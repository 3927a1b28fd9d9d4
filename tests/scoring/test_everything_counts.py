"""Change one thing in a valid request: the score changes, or it is refused, or it cannot matter."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fidfleet
import guides
from fidfleet.config.option_sets import SCORE
from making import encoded, named_files, pictures, write_files

MODEL = """import torch, fidfleet
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(6, 192), torch.nn.BatchNorm1d(192))
def load(checkpoint, device, extra, gain=1.0):
    model = fidfleet.load_weights(Net(), checkpoint)
    shift = float(extra.read_text())
    def sample(batch):
        words = torch.tensor([sum(prompt.encode()) % 97 / 97 for prompt in batch.prompts])
        x = torch.cat([batch.noise(4), words[:, None], batch.labels[:, None]], dim=1)
        return (model(x) * gain + shift).tanh().view(-1, 3, 8, 8)
    return sample
"""
CAPTIONS = [{"prompt": f"a photo of {i} cats", "category": "animals"} for i in range(6)]
GENERATED = dict(
    generator="model:load",
    checkpoint="g.pt",
    options={"key": "ema"},
    assets={"extra": "shift.txt"},
    prompts="captions.json",
    classes=3,
    n=6,
    reference="real",
)
FROM_FILES = dict(samples="fake", reference="real")

# Every option of score, with another value than the requests above give it.
CHANGES = dict(
    samples="other",
    reference="other",
    n=5,
    seed=1,
    generator="scripted:load",
    checkpoint="other.pt",
    options={"key": "ema", "gain": 2},
    assets={"extra": "other.txt"},
    code=".",
    classes=2,
    labels="random",
    prompts="other.txt",
    prompts_column="category",
    save_samples="saved.npz",
    prepare="adm:4",
    value_range=(-2, 2),
    column="bmp",
    layout="NCHW",
    exclude="0001.png",
    reference_count=5,
    reference_seed=1,
    reference_prepare="adm:4",
    reference_value_range=(0, 100),
    reference_column="bmp",
    reference_layout="NCHW",
    reference_exclude="0001.png",
    mixed_sizes=True,
    thumbnails=False,
    recompute=True,
    protocol="tiny-other",
    weights="other.pt",
    precision="float16",
    metrics="kid",
    forecast=1000,
    shard_size=4,
    batch_size=1,
    device="cpu:0",
    store="elsewhere",
    broker="redis://127.0.0.1:1",
    queue="other",
    priority=3,
    time_limit=5,
    progress=False,
    name="run-7",
    tags={"step": 900},
)


def cannot_matter():
    """The options in the manual's own list."""
    page = (guides.ROOT / "docs/scoring.md").read_text()
    section = page.partition("## What cannot change a score")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return set(re.findall(r"`(\w+)`", "".join(rows)))


def state(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 192), torch.nn.BatchNorm1d(192)).state_dict()


def checkpoint():
    average = {name: t for name, t in state(1).items() if name.endswith(("weight", "bias"))}
    return {
        "model": state(0),
        "ema": average,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
    }


def write_inputs():
    texts = {"model.py": MODEL, "shift.txt": "0.1", "other.txt": "0.2"}
    write_files(Path(), texts | {"captions.json": json.dumps(CAPTIONS)})
    for seed, name in enumerate(["fake", "real", "other"]):
        write_files(Path(name), named_files(pictures(8, seed)))
    torch.save(checkpoint(), "g.pt")
    torch.save({"ema": state(2)}, "other.pt")


def outcome(request):
    try:
        return fidfleet.score(**request).fid
    except fidfleet.FidfleetError:
        return "refused"


def is_same(changed, before):
    assert before != "refused"
    return changed == pytest.approx(before, rel=1e-6)


@pytest.mark.parametrize("valid", [GENERATED, FROM_FILES], ids=["generated", "files"])
def test_each_option(valid):
    assert CHANGES.keys() == SCORE.options.keys()
    write_inputs()
    before = outcome(valid)
    idle = {name for name, new in CHANGES.items() if is_same(outcome(valid | {name: new}), before)}
    assert idle <= cannot_matter()
    assert "seed" not in idle or valid is FROM_FILES


TENSORS = [(group, name) for group in ("model", "ema") for name in checkpoint()[group]]


@settings(max_examples=60)
@given(data=st.data(), part=st.sampled_from(["tensor", "caption", "image", "file"]))
def test_each_tensor_caption_image_and_file(data, part):
    write_inputs()
    before, is_listed = outcome(GENERATED), False
    if part == "tensor":
        content, (group, name) = checkpoint(), data.draw(st.sampled_from(TENSORS))
        match data.draw(st.sampled_from(["change", "drop", "add"])):
            case "change":
                content[group][name] = content[group][name] + 1
                # docs/checkpoints.md: the set that was not chosen, and batch norm's counter.
                is_listed = group == "model" and "running" not in name
            case "drop":
                del content[group][name]
                is_listed = group == "model" and "running" not in name
            case "add":
                content[group][f"2.{name[2:]}"] = torch.ones(3)
                is_listed = group == "model"
        torch.save(content, "g.pt")
    elif part == "caption":
        rows, field = [dict(row) for row in CAPTIONS], data.draw(st.sampled_from([*CAPTIONS[0]]))
        rows[data.draw(st.integers(0, 5))][field] = data.draw(st.sampled_from(["{", "", None, "a"]))
        Path("captions.json").write_text(json.dumps(rows))
        is_listed = field == "category"
    elif part == "image":
        path = Path("real", data.draw(st.sampled_from(["0000.png", "0007.png"])))
        changed = [encoded(np.zeros((12, 10, 3), np.uint8)), path.read_bytes()[:-99], b""]
        path.write_bytes(data.draw(st.sampled_from(changed)))
    else:
        name, text = data.draw(
            st.sampled_from([("shift.txt", "0.3"), ("model.py", MODEL.replace("97", "89"))])
        )
        Path(name).write_text(text)
    assert is_listed or not is_same(outcome(GENERATED), before)
