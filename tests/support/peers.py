"""Other FID tools, pointed at local weights so that they download nothing."""

from unittest import mock

import safetensors.torch
import torch


def write_standin(torchvision_weights, path):
    """In the shape of the 2015 file: torchvision's weights, with eight more classes."""
    state = safetensors.torch.load_file(torchvision_weights)
    state = {name: tensor for name, tensor in state.items() if not name.startswith("AuxLogits")}
    state["fc.weight"] = torch.cat([state["fc.weight"], torch.zeros(8, 2048)])
    state["fc.bias"] = torch.cat([state["fc.bias"], torch.zeros(8)])
    torch.save(state, path)
    return path


def pytorch_fid_network(weights, prepares_input=True):
    from pytorch_fid import inception

    with mock.patch.object(inception, "load_state_dict_from_url", return_value=torch.load(weights)):
        network = inception.InceptionV3(resize_input=prepares_input, normalize_input=prepares_input)
    return network.eval()
