"""Other FID tools, pointed at local weights so that they download nothing."""

from unittest import mock

import safetensors.torch
import torch


def write_standin(torchvision_weights, path):
    """In the shape of the 2015 file: torchvision's weights, with eight more classes."""
    return save_as_2015(safetensors.torch.load_file(torchvision_weights), path)


def save_as_2015(state, path):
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


def write_seeded(path):
    """Random weights of the 2015 shape, whose activations neither vanish nor explode."""
    import torchvision

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
    return save_as_2015(network.state_dict(), path)
