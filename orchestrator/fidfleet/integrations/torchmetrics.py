"""A torchmetrics `FrechetInceptionDistance` that runs on fidfleet's network and mathematics."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torchmetrics import Metric

from fidfleet.config.option_sets import MEASURE, RUN
from fidfleet.config.specs import MeasureSpec
from fidfleet.metrics.frechet import Factored, distance
from fidfleet.plan.job import pin_protocols
from fidfleet.plan.stager import InputStager
from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput
from fidfleet_storage.moments import Gaussian
from fidfleet_storage.records.sets import Output
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.runner import ShardRunner, Wanted

_FEATURES = 2048
_SUMS = {"sum": (_FEATURES,), "cov_sum": (_FEATURES, _FEATURES), "num_samples": ()}
_MAX_WRAPPED_SHARE = 0.01


class BadArgument(BadInput, ValueError):
    """An argument that cannot be honoured. The original class raises `ValueError` for those."""


class TooFewImages(BadInput, RuntimeError):
    """`compute` was called too early. The original class raises `RuntimeError` for that."""


class FrechetInceptionDistance(Metric):
    """Gives the number of torchmetrics' class of the same name, and has the same states.

    Args:
        feature: Only 2048, the last layer of Inception.
        reset_real_features: Whether `reset` also forgets the real images.
        normalize: Whether images are floats from 0 to 1, and not uint8.
        input_img_size: As in the original, it has no effect on Inception.
        feature_extractor_weights_path: The 2015 weights, in place of a download.
        antialias: False resizes as TensorFlow 1 does.
        **kwargs: The options of every `torchmetrics.Metric`, such as `sync_on_compute`.
    """

    higher_is_better = False
    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(
        self,
        feature: int | torch.nn.Module = _FEATURES,
        reset_real_features: bool = True,
        normalize: bool = False,
        input_img_size: tuple[int, int, int] = (3, 299, 299),
        feature_extractor_weights_path: str | None = None,
        antialias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if feature != _FEATURES:
            raise BadArgument(
                f"The argument feature must be {_FEATURES}. For another network, declare a "
                "fidfleet.Protocol and use fidfleet.Scorer."
            )
        flags = dict(
            reset_real_features=reset_real_features, normalize=normalize, antialias=antialias
        )
        for name in (name for name, value in flags.items() if not isinstance(value, bool)):
            raise BadArgument(f"The argument {name} must be True or False.")
        self.reset_real_features, self.normalize = reset_real_features, normalize
        protocol = "torchmetrics" if antialias else "tensorflow"
        measure = MEASURE.parse(
            dict(protocol=protocol, weights=feature_extractor_weights_path), str
        )
        # The settings may ask for exact float32, but not for float16, which is another protocol.
        self._measure = (
            replace(measure, precision="auto") if measure.precision == "float16" else measure
        )
        self._network: _Network | None = None
        for side in ("real", "fake"):
            for name, shape in _SUMS.items():
                zeros = torch.zeros(shape, dtype=torch.float64 if shape else torch.int64)
                self.add_state(f"{side}_features_{name}", zeros, dist_reduce_fx="sum")

    def update(self, imgs: torch.Tensor, real: bool) -> None:
        """Add a batch of images to the sums.

        Args:
            imgs: An (N, 3, H, W) tensor: uint8, or with `normalize` floats from 0 to 1.
            real: Whether they are real images, and not generated ones.
        """
        pixels = self._pixels(imgs)
        if not len(pixels):
            return
        if self._network is None or self._network.device != self.device:
            self._network = _Network(self._measure, self.device)
        features = self._network(pixels.to(self.device)).double()
        total, products, count = self._sums("real" if real else "fake")
        total += features.sum(dim=0)
        products.addmm_(features.T, features)
        count += len(features)

    def compute(self) -> torch.Tensor:
        """Return the FID of the images so far, as a float32 scalar on the metric's device."""
        fitted = []
        for side in ("real", "fake"):
            total, products, count = (each.cpu().numpy() for each in self._sums(side))
            if count < 2:
                raise TooFewImages(
                    f"FID needs at least two {side} images, and has {count}. "
                    f"Call update(imgs, real={side == 'real'})."
                )
            covariance = (products - total[:, None] * (total / count)) / (count - 1)
            fitted.append(Factored.of(Gaussian(total / count, covariance)))
        return torch.tensor(distance(*fitted).value, dtype=torch.float32, device=self.device)

    def reset(self) -> None:
        """Forget the generated images and, with `reset_real_features`, the real ones."""
        kept = [] if self.reset_real_features else [each.clone() for each in self._sums("real")]
        super().reset()
        for name, value in zip(_SUMS, kept, strict=False):
            setattr(self, f"real_features_{name}", value)

    def set_dtype(self, dst_type: str | torch.dtype) -> Metric:
        """Accept float64, which the sums have already, and refuse any lower precision.

        Args:
            dst_type: The type for the states.
        """
        if dst_type not in (torch.float64, "torch.DoubleTensor"):
            raise BadArgument("set_dtype takes only float64, since the sums need that precision.")
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_network": None}  # a copy loads its own when it is used

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Accept a checkpoint that has the original class's copy of Inception in it."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}inception.")]:
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _sums(self, side: str) -> list[torch.Tensor]:
        return [getattr(self, f"{side}_features_{name}") for name in _SUMS]

    def _pixels(self, imgs: torch.Tensor) -> torch.Tensor:
        is_expected = imgs.is_floating_point() if self.normalize else imgs.dtype == torch.uint8
        if imgs.ndim != 4 or imgs.shape[1] != 3 or not is_expected:
            expected = "floats from 0 to 1" if self.normalize else "uint8"
            raise BadArgument(
                f"With normalize={self.normalize}, imgs must be {expected} of shape (N, 3, H, W). "
                f"It has {imgs.dtype} of shape {tuple(imgs.shape)}."
            )
        if not self.normalize:
            return imgs
        scaled = imgs.detach() * 255
        # The original truncates, and lets values outside 0 to 1 wrap round from white to black.
        wrapped = 1 - ((scaled > -1) & (scaled < 256)).float().mean().item() if len(imgs) else 0
        if wrapped > _MAX_WRAPPED_SHARE:
            raise BadArgument(
                f"With normalize=True, imgs must be from 0 to 1, and {wrapped:.0%} of its values "
                "are not. Rescale or clamp them, as in (imgs / 2 + 0.5).clamp(0, 1)."
            )
        return scaled.byte()


class _Network:
    """Inception on one device. It is not a module, so it stays out of checkpoints and DDP."""

    def __init__(self, measure: MeasureSpec, device: torch.device) -> None:
        run = RUN.parse({}, str)
        with ExitStack() as lifetime:
            stager = InputStager(Workspace(run), Progress(False), lifetime)
            protocols = pin_protocols(measure, stager)
            self._runner = ShardRunner(str(device), stager.inputs, CodePolicy(), run.cuda_graphs)
            self._runner.prepare(protocols)
        self._output = Output("partial", protocols[0].id)
        self._wanted, self.device = Wanted(protocols, [self._output]), device

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._runner.extract([pixels], self._wanted).rows[self._output]
