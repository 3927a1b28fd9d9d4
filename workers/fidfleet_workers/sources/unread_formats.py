"""Recognises unsupported dataset formats, so that the error can say how to convert each."""

import re
from collections.abc import Iterable

from fidfleet_workers.sources.container import NoImages

_EXPORT = "Write its images out as files, or into a tar or zip, and give that."
_FORMATS = (
    (r".*\.(mdb|lmdb)", "an LMDB database", _EXPORT),
    (r".*\.tfrecords?(-\d+-of-\d+|\.gz)?", "a TFRecord file", _EXPORT),
    (
        r"(data_batch_\d|test_batch)(\.bin)?|cifar-\d+-python",
        "a CIFAR batch",
        "Save it as an array, as in numpy.save('cifar.npy', "
        "torchvision.datasets.CIFAR10(root).data), and give that.",
    ),
    (
        r".*\.(pt|pth|safetensors)",
        "a file of tensors",
        "Save the images with numpy.save, or give the tensor to fidfleet.score. "
        "If it holds a model, give it as --checkpoint, with --generator.",
    ),
    (
        r".*\.(pkl|pickle)",
        "a pickle",
        "Pickles are never loaded. Save images with numpy.save, "
        "or statistics as mu and sigma in an npz with numpy.savez.",
    ),
)


def refuse_known_formats(paths: Iterable[str]) -> None:
    """Raise `NoImages`, with advice on converting it, if a path is in a known unsupported format.

    Call it on the files of a set in which no image was found.
    """
    for path in paths:
        for pattern, what, advice in _FORMATS:
            if any(re.fullmatch(pattern, part) for part in path.lower().split("/")[-2:]):
                raise NoImages(f"{path} is {what}, which is not read as a set. {advice}")
