"""Each protocol against its peer, with real weights."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fidfleet
import peers
from fidfleet_workers.networks.extractor import Extractor
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.networks.resize import resize
from making import pictures

# Computed with each peer's own code on 200 + 200 CIFAR images, with the stand-in weights.
# The value of the torchvision protocol is met in test_dependencies.py.
PEERS_VALUES = {
    "tensorflow": 152.59538,
    "pytorch-fid": 152.75742,
    "clean-fid": 152.05130,
    "torchmetrics": 152.67632,
}
# Noise is the hardest case for a resize. One image is shrunk, and one is stretched one way.
LARGE = [pictures(1, 0, 611, 1013)[0], pictures(1, 1, 700, 150)[0]]


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None]


def pillows_resize(image):
    """Width first, which is what one call does in all but recent versions on tall images."""
    return (
        Image.fromarray(image)
        .resize((224, len(image)), Image.BICUBIC)
        .resize((224, 224), Image.BICUBIC)
    )


def ours(name, weights, output="features"):
    extractor = Extractor(find_protocol(name), weights, torch.device("cpu"), "float32")
    return extractor([as_tensor(image) for image in LARGE])[output]


def assert_same_features(found, expected):
    assert found.shape == expected.shape
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2e-5


@pytest.mark.parametrize("name", PEERS_VALUES)
def test_the_peers_value_is_met(name, cifar, standin_weights):
    result = fidfleet.score(
        cifar("test", 20), reference=cifar("train", 20), protocol=name, weights=standin_weights
    )
    assert result.fid == pytest.approx(PEERS_VALUES[name], rel=1e-5)
    assert not result.protocol.standard_weights
    assert any("not the standard file" in note for note in result.notes)


@torch.no_grad()
def test_large_images_match_torch_fidelity(standin_weights):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    peer = FeatureExtractorInceptionV3(
        "i", ["2048"], feature_extractor_weights_path=str(standin_weights)
    )
    spatial = []
    peer.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, out: spatial.append(out[:, :7]))
    expected = torch.cat([peer(as_tensor(image))[0] for image in LARGE])
    assert_same_features(ours("tensorflow", standin_weights), expected)
    flattened = torch.cat(spatial).permute(0, 2, 3, 1).reshape(2, 2023)
    assert_same_features(ours("tensorflow", standin_weights, "spatial"), flattened)


@torch.no_grad()
def test_large_images_match_pytorch_fid(standin_weights):
    peer = peers.pytorch_fid_network(standin_weights)
    expected = torch.cat([peer(as_tensor(image) / 255)[0].flatten(1) for image in LARGE])
    assert_same_features(ours("pytorch-fid", standin_weights), expected)


@torch.no_grad()
def test_large_images_match_clean_fids_resize(standin_weights):
    from cleanfid.resize import build_resizer

    resized = torch.cat([as_tensor(build_resizer("clean")(image)) for image in LARGE])
    peer = peers.pytorch_fid_network(standin_weights, prepares_input=False)
    expected = peer((resized - 128) / 128)[0].flatten(1)
    assert_same_features(ours("clean-fid", standin_weights), expected)


@torch.no_grad()
def test_large_images_match_torchmetrics(standin_weights):
    from torchmetrics.image.fid import FrechetInceptionDistance

    peer = FrechetInceptionDistance(feature_extractor_weights_path=str(standin_weights)).inception
    expected = torch.cat([peer(as_tensor(image)) for image in LARGE])
    assert_same_features(ours("torchmetrics", standin_weights), expected)


@torch.no_grad()
def test_large_images_match_torchvision(torchvision_weights):
    import safetensors.torch
    import torchvision

    peer = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    peer.load_state_dict(safetensors.torch.load_file(torchvision_weights))
    peer.fc = torch.nn.Identity()
    scaled = (as_tensor(image) / 127.5 - 1 for image in LARGE)
    resized = [torch.nn.functional.interpolate(x, (299, 299), mode="bilinear") for x in scaled]
    assert_same_features(ours("torchvision", torchvision_weights), peer(torch.cat(resized)))


@pytest.mark.parametrize("shape", [(32, 32), (224, 224), (611, 1013), (700, 150), (1, 1)])
def test_the_8_bit_resize_is_exactly_pillows(shape):
    (image,) = pictures(1, 0, *shape)
    expected = np.array(pillows_resize(image))
    assert torch.equal(resize(as_tensor(image), "pillow-8-bit", 224), as_tensor(expected).float())


@torch.no_grad()
def test_dinov2_matches_transformers():
    from huggingface_hub import hf_hub_download
    from transformers import Dinov2Model

    peer = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    resized = [pillows_resize(image) for image in LARGE]
    scaled = (np.stack(resized) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    expected = peer(torch.from_numpy(scaled).float().permute(0, 3, 1, 2)).pooler_output
    weights = Path(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    assert_same_features(ours("dinov2", weights), expected)


def test_weights_of_the_other_network_are_refused(real, torchvision_weights):
    with pytest.raises(fidfleet.BadInput, match="--protocol torchvision"):
        fidfleet.score(real, reference=real, protocol="tensorflow", weights=torchvision_weights)


@pytest.mark.skipif(
    "FIDFLEET_TEST_2015_WEIGHTS" not in os.environ,
    reason="set FIDFLEET_TEST_2015_WEIGHTS to the real pt_inception-2015-12-05-6726825d.pth",
)
def test_the_real_2015_weights_match_torch_fidelity(cifar):
    import torch_fidelity

    weights = os.environ["FIDFLEET_TEST_2015_WEIGHTS"]
    samples, reference = cifar("test", 20), cifar("train", 20)
    result = fidfleet.score(samples, reference=reference, protocol="tensorflow", weights=weights)
    assert result.protocol.standard_weights
    expected = torch_fidelity.calculate_metrics(
        input1=str(samples),
        input2=str(reference),
        fid=True,
        cuda=False,
        samples_find_deep=True,
        feature_extractor_weights_path=weights,
    )
    assert result.fid == pytest.approx(expected["frechet_inception_distance"], rel=1e-5)
