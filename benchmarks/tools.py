"""Fidfleet and its peers behind one interface: a whole command, and a folder's features.

Every tool loads the same local file in the shape of the 2015 weights. clean-fid's default
network exists only as a download, so its resize and loader run in front of its own copy of
pytorch-fid's network. torchmetrics has no loader, so it gets a plain DataLoader.
"""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import harness  # noqa: F401

import peers
from fidfleet_workers.runtime.cpus import usable_cpus

Extract = Callable[[Path, int | None], object]
"""Takes a folder and a batch size, and leaves the features on the host."""


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    protocol: str  # ours that gives its number
    batch_size: int  # its default
    extractor: Callable[[Path, str], Extract]

    def command(self, a: Path, b: Path, weights: Path, device: str) -> list[object]:
        """The FID is the last word that it prints."""
        if self.name == "pytorch-fid":  # finds the weights under TORCH_HOME
            return [sys.executable, "-m", "pytorch_fid", a, b, "--device", device]
        if self.name == "torch-fidelity":
            inputs = ["--input1", a, "--input2", b, "--feature-extractor-weights-path", weights]
            where = ["--cpu"] if device == "cpu" else ["--gpu", "0"]
            return [sys.executable, "-m", "torch_fidelity.fidelity", "--fid", *inputs, *where]
        return [sys.executable, __file__, self.name, a, b, weights, device]


def _pytorch_fid(weights: Path, device: str) -> Extract:
    from pytorch_fid.fid_score import get_activations

    network, loaders = peers.pytorch_fid_network(weights).to(device), min(usable_cpus(), 8)
    return lambda folder, batch: get_activations(
        sorted(folder.iterdir()), network, batch, 2048, device, loaders
    )


def _torch_fidelity(weights: Path, device: str) -> Extract:
    from torch_fidelity import utils

    cuda = device != "cpu"
    network = utils.create_feature_extractor(
        "inception-v3-compat",
        ["2048"],
        cuda=cuda,
        feature_extractor_weights_path=str(weights),
        verbose=False,
    )

    def extract(folder: Path, batch: int | None) -> object:
        images = utils.prepare_input_from_id(1, input1=str(folder), verbose=False)
        return utils.get_featuresdict_from_dataset(images, network, batch, cuda, False, False)

    return extract


@cache
def _clean_fid_network(weights: Path, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    from cleanfid import inception_pytorch as inception

    with mock.patch.object(inception, "load_state_dict_from_url", return_value=torch.load(weights)):
        network = inception.InceptionV3([3], resize_input=False, normalize_input=False)
    network.to(device).eval()
    return lambda images: network((images - 128) / 128)[0].flatten(1)


def _clean_fid(weights: Path, device: str) -> Extract:
    from cleanfid.fid import get_folder_features

    network = _clean_fid_network(weights, device)
    return lambda folder, batch: get_folder_features(
        str(folder), network, batch_size=batch, device=torch.device(device), verbose=False
    )


class _Files(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self._files = sorted(folder.iterdir())

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> torch.Tensor:
        pixels = np.array(Image.open(self._files[index]).convert("RGB"))
        return torch.from_numpy(pixels).permute(2, 0, 1)


class _Torchmetrics:
    def __init__(self, weights: Path, device: str) -> None:
        from torchmetrics.image.fid import FrechetInceptionDistance

        self.metric = FrechetInceptionDistance(feature_extractor_weights_path=str(weights)).to(
            device
        )

    def __call__(self, folder: Path, batch: int | None, real: bool = True) -> object:
        loader = torch.utils.data.DataLoader(
            _Files(folder), batch, num_workers=min(usable_cpus(), 8)
        )
        with torch.no_grad():
            for images in loader:
                self.metric.update(images.to(self.metric.device), real=real)
        return self.metric.real_features_sum.cpu()


_PEERS = (
    Peer("pytorch-fid", "pytorch_fid", "pytorch-fid", 50, _pytorch_fid),
    Peer("torch-fidelity", "torch_fidelity", "tensorflow", 64, _torch_fidelity),
    Peer("clean-fid", "cleanfid", "clean-fid", 32, _clean_fid),
    Peer("torchmetrics", "torchmetrics", "torchmetrics", 64, _Torchmetrics),
)


def installed_peers() -> list[Peer]:
    found = {peer.module for peer in _PEERS if importlib.util.find_spec(peer.module)}
    if "torch_fidelity" not in found:  # which has torchmetrics' network
        found.discard("torchmetrics")
    return [peer for peer in _PEERS if peer.module in found]


def _score_as_a_library(name: str, a: str, b: str, weights: str, device: str) -> float:
    if name == "clean-fid":
        from cleanfid.fid import compute_fid

        network = _clean_fid_network(Path(weights), device)
        return compute_fid(a, b, device=torch.device(device), custom_feat_extractor=network)
    tool = _Torchmetrics(Path(weights), device)
    tool(Path(a), 64, real=False)
    tool(Path(b), 64, real=True)
    return tool.metric.compute().item()


if __name__ == "__main__":
    print(_score_as_a_library(*sys.argv[1:]))
