"""The GPU path without a GPU: torch's fake tensors have a device and a shape, but no values.

Mixing devices raises there, and so does reading a value, which on a GPU would wait for it.
"""

import contextlib
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fidfleet
import standins
from fidfleet.admin.gpu_check.rig import write_seeded_inception
from fidfleet.config.option_sets import RUN, SCORE
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import open_stager
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_workers.generators import sampling
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.live import fingerprints
from fidfleet_workers.networks import resize
from fidfleet_workers.runtime import devices
from fidfleet_workers.shard.runner import ShardRunner
from fidfleet_workers.shard.thumbnails import thumbnails
from making import pictures, write_folder

aten = torch.ops.aten


class Watcher(TorchDispatchMode):
    """Notes the devices that are used, each wait for one, and what Apple's GPUs cannot do."""

    def __init__(self):
        super().__init__()
        self.devices, self.log = set(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._pin_memory.default:
            assert 0 not in args[0].stride(), "an expanded tensor cannot be pinned"
            return args[0]
        if operator is aten.is_pinned.default:
            return False
        result = operator(
            *args, **(kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs)
        )
        inputs, outputs = (
            [t for t in tree_leaves(each) if isinstance(t, torch.Tensor)] for each in (args, result)
        )
        self.devices |= {str(t.device) for t in outputs}
        if operator in (aten._to_copy.default, aten.copy_.default):
            source, target = inputs[-1].device.type, outputs[0].device.type
            is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
            if source != target and not (is_queued and target == "cuda"):
                self.log.append("wait")
        for tensor in (t for t in outputs if t.device.type == "mps"):
            assert tensor.dtype != torch.float64, operator
            assert "adaptive" not in str(operator) and "_aa" not in str(operator), operator
        return result


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_seeded_inception(tmp_path_factory.mktemp("weights") / "seeded.pth")


@contextlib.contextmanager
def faked(device, watcher):
    """Stands in for the driver, and for the few places that are meant to read values."""

    def read(name, value):
        return lambda *arguments: watcher.log.append(name) or value(*arguments)

    def zeros(tensor):
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))

    with (
        mock.patch.object(devices, "open_device", torch.device),
        mock.patch.object(torch.cuda, "device", lambda _: contextlib.nullcontext()),
        mock.patch.object(torch.cuda, "get_device_name", str),
        mock.patch.object(torch.cuda, "empty_cache"),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
        mock.patch("fidfleet_workers.networks.probe.error", lambda rounded, exact: 0.0),
        mock.patch.object(sampling.Sampling, "_check_values", read("check", lambda self: None)),
        mock.patch(
            "fidfleet_workers.shard.extraction._first_not_finite",
            read("finite", lambda features: None),
        ),
        mock.patch.object(FakeTensor, "numpy", zeros, create=True),
        mock.patch("fidfleet_workers.generators.global_random._torch_generators", lambda _: []),
    ):
        yield
    resize._tensorflow_taps.cache_clear()
    resize._pillow_weights.cache_clear()
    fingerprints._keys.cache_clear()


def run_shard(device, **options):
    """The log of the second run of a job's first shard of samples, with a mark for each batch."""
    watcher = Watcher()
    request = SCORE.parse(dict(reference=pictures(10), batch_size=4, **options))
    with open_stager(request.run) as stager, faked(device, watcher):
        job = plan_job(request, stager)
        work = job.work()[job.samples.shards[0].id]
        runner = ShardRunner(device, stager.inputs, CodePolicy())
        with contextlib.closing(runner), FakeTensorMode(allow_non_fake_inputs=True), watcher:
            runner.prepare(job.protocols)
            for _ in range(2):
                watcher.log.clear()
                computed = runner.compute(work, job.protocols, 4, watcher.log.append)
    assert computed.arrays.keys() == set(work.outputs)
    assert watcher.devices - {"meta"} == {"cpu", device}
    return watcher.log


def waits_in_the_batch_loop(log):
    last = max(index for index, entry in enumerate(log) if isinstance(entry, int))
    assert sorted({entry for entry in log if isinstance(entry, int)}) == [0, 4, 8, 10]
    return log[:last].count("wait")


ALL_RESIZES = "tensorflow,pytorch-fid,clean-fid,torchmetrics"


@pytest.mark.parametrize("precision", ["auto", "float32", "float16"])
def test_a_shard_of_files_stays_on_its_gpu_and_never_waits(weights, tmp_path, precision):
    mixed = write_folder(tmp_path / "set", [*pictures(6), *pictures(4, 1, 40, 50)])
    protocol = ALL_RESIZES if precision == "float32" else "tensorflow"
    options = dict(protocol=protocol, weights=weights, metrics="sfid", precision=precision)
    assert waits_in_the_batch_loop(run_shard("cuda:1", samples=mixed, **options)) == 0


GENERATORS = {
    "on the device": "(batch.noise(3, 8, 8) + batch.labels[:, None, None, None]).tanh()",
    "expanded, on the host": "torch.zeros(len(batch), 1, 8, 8).expand(-1, 3, -1, -1)",
}


def define(expression):
    Path("mine.py").write_text(
        f"import torch\ndef load(c, device):\n    return lambda batch: {expression}"
    )
    return dict(generator="mine:load", n=10, classes=3, value_range=(-1, 1))


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generated_shard_stays_on_its_gpu_and_never_waits(kind):
    log = run_shard("cuda:1", **define(GENERATORS[kind]))
    assert waits_in_the_batch_loop(log) == 0


@pytest.mark.parametrize(
    "expression",
    ["batch.noise(3, 8, 8) + torch.zeros(8)", "batch.noise(3, 8, 8) * batch.labels[0].item()"],
)
def test_these_tests_notice_a_wrong_device_or_a_value_being_read(expression):
    with pytest.raises(fidfleet.BadInput, match=r"(?i)device|DataDependent"):
        run_shard("cuda:1", **define(expression))


def test_a_scorer_follows_its_images_to_their_gpu_and_never_waits(monkeypatch):
    monkeypatch.delenv("FIDFLEET_DEVICE")
    watcher, scorer = Watcher(), fidfleet.Scorer(metrics="copies")
    with faked("cuda:1", watcher), FakeTensorMode(allow_non_fake_inputs=True), watcher:
        images = torch.zeros(130, 3, 9, 7, dtype=torch.uint8, device="cuda:1")
        scorer.update(images)
        watcher.log.clear()
        scorer.update(images)
        extracted = scorer._streams[False].collector._open.extracted
        scorer._session.close()
    assert {str(rows.device) for part in extracted for rows in part.rows.values()} == {"cuda:1"}
    assert (len(extracted), watcher.log) == (2, [])


def test_on_a_gpu_all_but_two_convolutions_use_tf32_and_the_callers_setting_stays(weights):
    modes, convolve = [], torch.nn.functional.conv2d

    def noting(*arguments):
        modes.append(torch.backends.cudnn.conv.fp32_precision)
        return convolve(*arguments)

    request = dict(samples=pictures(4), protocol="tensorflow", weights=weights)
    with mock.patch.object(torch.nn.functional, "conv2d", noting):
        run_shard("cuda:1", **request)
        assert modes[-94:] == ["ieee"] * 2 + ["tf32"] * 92
        run_shard("cuda:1", **request, precision="float32")
        assert modes[-94:] == ["ieee"] * 94
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (True, False)


def test_these_tests_notice_a_copy_to_the_host():
    assert waits_in_the_batch_loop(run_shard("cuda:1", **define("batch.noise(3, 8, 8).cpu()"))) == 3


@pytest.mark.parametrize("device", ["cuda:1", "mps:0"])
@pytest.mark.parametrize("method", list(resize._METHODS))
def test_every_resize_and_the_thumbnails_run_on(device, method):
    watcher = Watcher()
    with faked(device, watcher), FakeTensorMode(allow_non_fake_inputs=True), watcher:
        images = torch.zeros(2, 3, 50, 70, dtype=torch.uint8, device=device)
        resized, small = resize.resize(images, method, 224), thumbnails([images])
    assert (resized.shape, str(resized.device)) == ((2, 3, 224, 224), device)
    assert small.shape == (2, 32, 32, 3)
    assert device == "mps:0" or not watcher.log


@pytest.mark.parametrize("complains", [True, False])
def test_a_gpu_with_a_driver_that_is_too_old_is_refused(monkeypatch, complains):
    """Torch complains the first time that it is asked, and counts GPUs through another library."""

    def is_available():
        if complains:
            warnings.warn(
                "CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1
            )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(not complains))
    with pytest.raises(WorkerUnusable, match=r"too old.*--device cpu"):
        devices.open_device(None)
    assert devices.open_device("cpu").type == "cpu"


def test_without_a_gpu_the_default_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert devices.open_device(None).type == "cpu"


@pytest.mark.parametrize(
    "status", ["CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_the_libraries_own_words_for_a_full_gpu(status):
    assert devices.is_out_of_memory(RuntimeError(f"cuDNN error: {status}"))
    assert not devices.is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"))


PRECISIONS = """
import contextlib, sys, torch
from fidfleet_workers.runtime.torch_settings import TorchSettings, full_precision
b = torch.backends
levels = b.cudnn.conv, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul
for step in ("pass", "b.fp32_precision = 'ieee'", "b.fp32_precision = 'tf32'",
             "b.fp32_precision = 'none'; b.cuda.matmul.allow_tf32 = True",
             "b.cudnn.fp32_precision = 'ieee'"):
    exec(step)
    print([level.fp32_precision for level in levels])
    for device, own in (("cuda", levels[:2]), ("cpu", levels[2:])) if sys.argv[1:] else ():
        with full_precision(torch.device(device)):
            assert {level.fp32_precision for level in own} == {"ieee"}
"""


def test_full_precision_leaves_the_callers_later_settings_their_effect():
    """In new processes, because torch's first state cannot be set again."""
    without, around = (
        subprocess.run(
            [sys.executable, "-c", PRECISIONS, *more], capture_output=True, check=True
        ).stdout
        for more in ([], ["with"])
    )
    assert around == without


HEAVY = """import sys
class Model:
    def __call__(self, batch): return batch.noise(3, 8, 8).tanh()
    def __del__(self): sys.events.append("generator freed")
def load(checkpoint, device): return Model()
"""


@pytest.mark.parametrize("next_job", ["another network", "files that fill the device"])
def test_an_earlier_jobs_generator_makes_room(monkeypatch, next_job):
    events, load = [], standins.load_tiny

    def load_network(*arguments):
        network = load(*arguments)
        events.append("network loaded")

        def forward(images):
            if "full" in events and "generator freed" not in events:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return network(images)

        return forward

    monkeypatch.setattr(sys, "events", events, raising=False)
    monkeypatch.setattr(standins, "load_tiny", load_network)
    Path("heavy.py").write_text(HEAVY)
    protocol = "tiny-other" if next_job == "another network" else "tiny"
    requests = dict(generator="heavy:load", n=4), dict(samples=pictures(4), protocol=protocol)
    with open_stager(RUN.parse({})) as stager:
        runner = ShardRunner("cpu", stager.inputs, CodePolicy())
        for options in requests:
            request = SCORE.parse(dict(reference=pictures(4, 1), **options))
            with open_stager(request.run) as own:
                job = plan_job(request, own)
                stager.local.update(own.local)
                runner.compute(job.work()[job.samples.shards[0].id], job.protocols, None, id)
            events += ["full"] * (protocol == "tiny" and "full" not in events)
        later = (
            ["generator freed", "network loaded"]
            if protocol != "tiny"
            else ["full", "generator freed"]
        )
        assert events == ["network loaded", *later]
        runner.close()
