"""Classifies tensors by the words in their names. docs/checkpoints.md lists the same words."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

import torch

_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_WORD = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|[A-Z]")


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])")


_EMA = _words("emas?|shadow_params")
_AVERAGE = _words("emas?|shadows?|swa|polyak|smooth(ed)?|averag(e|ed|es|ing)|(?<!exp_)avg")
# EMA libraries keep the raw weights under these names, inside their own state.
_RAW_COPY = _words("online(_model)?|collected_params|temp_stored_params|backup")
_TRAINING_STATE = _words(
    "optim(i[sz]er)?s?|opt[gd]?|(exp|square)_avg|grads?|gradients?|fisher|masks|lr_schedulers?"
    "|^scheduler|grad_scaler|^scaler|rng|random_states?|loss(es)?|history|metrics?|fids?"
    "|training_args|^sampler|fixed_(noise|z|latents?|labels?)"
)
_TRAINING_NETWORK = re.compile(
    r"((net|model|ema)_)?(discriminators?|disc|critic|net_?d)(_(ema|net|model|state_dict|[a-z]))?"
    r"|ema_d|d_ema|loss(_fn)?|criterion|lpips|(perceptual|vgg)_loss"
)
_COUNTER = re.compile(
    r"(\w+_)?(steps?|epochs?|it|itr|iters?|iterations?|count(er)?|updates|seen|[kn]img|seed|lr"
    r"|learning_rate|decay|fid|kid|score|acc(uracy)?|psnr|elapsed|version|n_averaged|initted)"
    r"|(best|val|valid|train|test|ema|lr)_\w+|best|time|pl_mean|mean_path_length|ada_aug_p"
)


def strip_wrappers(name: str) -> str:
    """Remove the prefixes that DDP, torch.compile and FSDP add, wherever they occur in `name`."""
    return _WRAPPERS.sub("", name)


def shared_depth(paths: Iterable[Sequence[str]]) -> int:
    """Count the leading components that all the paths have in common."""
    agree = (len(set(parts)) == 1 for parts in zip(*paths, strict=False))
    return sum(takewhile(bool, agree))


def _snake_case(name: str) -> str:
    """EMACallback.netG becomes ema_callback.net_g."""
    return ".".join("_".join(_WORD.findall(part)).lower() for part in name.split("."))


def is_ema_name(name: str) -> bool:
    """Return whether the name can only mean an EMA, as `ema` and `shadow_params` do."""
    return _mentions(_EMA, name)


def is_average_name(name: str) -> bool:
    """Return whether the name suggests averaged weights, as `ema`, `avg` and `shadow` do."""
    return is_ema_name(name) or (_mentions(_AVERAGE, name) and not is_training_state(name))


def _mentions(words: re.Pattern[str], name: str) -> bool:
    """Return whether the name has one of `words`, after the last marker of raw weights if any."""
    return any(
        words.search(_RAW_COPY.split(form)[-1]) for form in (_snake_case(name), name.lower())
    )


def is_raw_copy(name: str) -> bool:
    """Return whether the name is that of the raw weights inside an EMA library's own state."""
    return bool(_RAW_COPY.search(_snake_case(name))) and not is_average_name(name)


def is_training_state(name: str) -> bool:
    """Return whether the name is that of optimizer state, random state or a log."""
    return any(_TRAINING_STATE.search(part) for part in _snake_case(name).split("."))


def is_training_network(name: str) -> bool:
    """Return whether the name is that of a discriminator or a loss, which sampling never uses."""
    parts = name.split(".")
    return "D" in parts or any(_TRAINING_NETWORK.fullmatch(_snake_case(part)) for part in parts)


def is_ignorable(name: str, tensor: torch.Tensor) -> bool:
    """Return whether an extra tensor in a state dict is clearly not one of the model's weights.

    That is true of discriminators, losses, training state and counters. `name` is relative to the
    state dict.
    """
    first, last = name.partition(".")[0], name.rpartition(".")[2]
    if "." in name and is_training_network(first):
        return True
    if last in ("weight", "bias"):
        return False
    if is_training_state(first):
        return True
    if tensor.ndim == 0 and not (tensor.is_floating_point() or tensor.is_complex()):
        return True  # an integer cannot be a learned parameter
    return tensor.numel() == 1 and bool(_COUNTER.fullmatch(_snake_case(last)))
