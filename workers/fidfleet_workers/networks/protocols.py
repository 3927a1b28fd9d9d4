"""Protocols: the combinations of resize, scaling and network that FID is computed with."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Literal

from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput, WorkerUnusable, describe, unknown
from fidfleet_storage.records.protocol import PinnedProtocol

ENTRY_POINT_GROUP = "fidfleet.protocols"

Resize = Literal["tensorflow", "bilinear", "antialiased", "pillow-float", "pillow-8-bit"]


@dataclass(frozen=True)
class Weights:
    """The standard weights file of a network.

    Args:
        filename: Its name on a mirror, and in messages.
        sha256: Its hash, which is checked whenever it is loaded.
        url: Where it is downloaded from.
    """

    filename: str
    sha256: str
    url: str


@dataclass(frozen=True)
class Protocol:
    """How images become features: resized to a square, scaled, and run through a network.

    Args:
        name: As `--protocol` spells it.
        network: MODULE:FUNCTION, so that declaring a protocol does not import torch. It is called
            as `load(weights_path, device, dtype)`, and returns a function from an
            (N, 3, size, size) tensor to (N, features), or to a dict with that as "features".
        features: The length of each image's feature vector.
        weights: The standard weights, or None for a network that has none.
        resize: Whose resizing to reproduce.
        size: The side of the square, in pixels.
        mean: For each channel, what is subtracted from its 8-bit values.
        std: For each channel, what they are then divided by.
        inception: Whether it has the spatial layer and the classifier of Inception v3.
        revision: Raise it whenever the network's code changes what it computes.
    """

    name: str
    network: str
    features: int
    weights: Weights | None
    resize: Resize
    size: int
    mean: tuple[float, float, float] = (127.5, 127.5, 127.5)
    std: tuple[float, float, float] = (127.5, 127.5, 127.5)
    inception: bool = False
    revision: int = 1

    def pin(self, weights_sha256: str | None = None, precision: str = "float32") -> PinnedProtocol:
        """Fix the weights and the precision, which gives the id that scores are compared by.

        Args:
            weights_sha256: The hash of other weights than the standard ones.
            precision: As in `PinnedProtocol`.
        """
        standard = self.weights.sha256 if self.weights else None
        weights = weights_sha256 or standard
        definition = (self.name, self.revision, self.resize, self.size, self.mean, self.std)
        pinned_id = make_id(definition, weights, dtype_of(precision))[:16]
        return PinnedProtocol(pinned_id, self.name, weights, weights == standard, precision)


def dtype_of(precision: str) -> str:
    """Return the name of the type that holds a network's values. TF32 works on float32."""
    return "float16" if precision == "float16" else "float32"


_PYTORCH_FID = Protocol(
    name="pytorch-fid",
    network="fidfleet_workers.networks.inception:load_2015",
    features=2048,
    weights=Weights(
        "pt_inception-2015-12-05-6726825d.pth",
        "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth",
    ),
    resize="bilinear",
    size=299,
    inception=True,
)
_TENSORFLOW = replace(
    _PYTORCH_FID, name="tensorflow", resize="tensorflow", mean=(128, 128, 128), std=(128, 128, 128)
)
_BUILT_IN = (
    _TENSORFLOW,
    _PYTORCH_FID,
    replace(_TENSORFLOW, name="clean-fid", resize="pillow-float"),
    replace(_TENSORFLOW, name="torchmetrics", resize="antialiased"),
    replace(
        _PYTORCH_FID,
        name="torchvision",
        network="fidfleet_workers.networks.inception:load_torchvision",
        weights=Weights(
            "inception_v3.tv_in1k.safetensors",
            "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
            "https://huggingface.co/timm/inception_v3.tv_in1k/resolve/"
            "393d84cc85c467d8fbc0dc81a65c04e87a32572c/model.safetensors",
        ),
    ),
    Protocol(
        name="dinov2",
        network="fidfleet_workers.networks.dinov2:load",
        features=1024,
        weights=Weights(
            "dinov2-large.safetensors",
            "399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23",
            "https://huggingface.co/facebook/dinov2-large/resolve/"
            "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c/model.safetensors",
        ),
        resize="pillow-8-bit",
        size=224,
        mean=(123.675, 116.28, 103.53),  # ImageNet's, times 255
        std=(58.395, 57.12, 57.375),
    ),
)


@cache
def find_protocol(name: str) -> Protocol:
    """Look up a protocol by name, among the built-in ones and those of installed packages."""
    for protocol in _BUILT_IN:
        if protocol.name == name:
            return protocol
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise unknown("protocol", name, [*(each.name for each in _BUILT_IN), *plugins.names])
    try:
        declared: Protocol = plugins[name].load()
        return replace(declared, name=name)
    except Exception as error:
        raise BadInput(
            f"The protocol {name!r} does not load from {plugins[name].value} "
            f"({describe(error)}). It must be a fidfleet.Protocol; fix its package."
        ) from error


def protocol_of(pinned: PinnedProtocol) -> Protocol:
    """Return this machine's definition of a job's protocol.

    Raises `WorkerUnusable` if it is not installed here, or differs from the submitter's.
    """
    try:
        protocol = find_protocol(pinned.name)
    except BadInput as error:
        raise WorkerUnusable(f"{error} Install the package that declares it.") from error
    if protocol.pin(pinned.weights_sha256, pinned.precision) != pinned:
        raise WorkerUnusable(
            f"The protocol {pinned.name!r} has another definition or other weights here than "
            "where the job was submitted. Install the same versions on both machines."
        )
    return protocol
