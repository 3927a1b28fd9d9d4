"""Expected values by the textbook route, sharing no code with fidfleet."""

import numpy as np
import torch

import standins


def fid_of_features(a, b):
    """The trace of the root is the sum of the singular values of the centred data's product."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    x, y = ((each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (a, b))
    root = np.linalg.svd(np.linalg.qr(x, "r") @ np.linalg.qr(y, "r").T, compute_uv=False).sum()
    return np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(x * x) + np.sum(y * y) - 2 * root


def tiny_features(images):
    """Of (H, W, 3) uint8 images, under the stand-in protocol "tiny"."""
    size = (standins.SIZE, standins.SIZE)
    resized = [
        torch.nn.functional.interpolate(
            torch.tensor(np.array(image), dtype=torch.float64).permute(2, 0, 1)[None],
            size,
            mode="bilinear",
        )
        for image in images
    ]
    return np.tanh((torch.cat(resized).flatten(1).numpy() / 127.5 - 1) @ standins.projection(64))


def tiny_fid(samples, reference):
    return fid_of_features(tiny_features(samples), tiny_features(reference))
