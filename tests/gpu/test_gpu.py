"""The GPU path gives the CPU's numbers. These use seeded weights, and need no network."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import fidfleet
import small_gan
from fidfleet.admin.gpu_check.rig import write_seeded_inception
from fidfleet.metrics.builtin.precision_recall import overlap
from fidfleet.metrics.copy_search import find_copies
from fidfleet_workers.generators.dcgan import DCGAN
from fidfleet_workers.networks.resize import resize
from making import pictures, write_folder
from torchrun import torchrun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_seeded_inception(tmp_path_factory.mktemp("weights") / "seeded.pth")


@pytest.fixture(autouse=True)
def exact_unless_asked(monkeypatch, isolated):
    monkeypatch.setenv("FIDFLEET_PRECISION", "float32")


def on_both(**request):
    return [fidfleet.score(**request, device=device, store=device) for device in ("cuda", "cpu")]


@pytest.mark.parametrize(
    "method", ["tensorflow", "bilinear", "antialiased", "pillow-float", "pillow-8-bit"]
)
@pytest.mark.parametrize("shape", [(32, 32), (611, 1013), (6000, 4000)])
def test_every_resize_agrees(method, shape):
    images = torch.from_numpy(pictures(1, 0, *shape)).permute(0, 3, 1, 2)
    expected = resize(images, method, 299)
    error = (resize(images.cuda(), method, 299).cpu() - expected).abs()
    assert error.max() < (0.3 if method != "pillow-8-bit" else 1e-9)
    assert error.mean() < 0.01


@pytest.mark.parametrize("graphs", ["false", "true"])
def test_inception_agrees_whatever_tf32_setting_the_caller_has(
    weights, tmp_path, monkeypatch, graphs
):
    monkeypatch.setenv("FIDFLEET_CUDA_GRAPHS", graphs)
    mixed = [*pictures(30, 0, 32, 32), *pictures(7, 1, 300, 500)]
    request = dict(samples=write_folder(tmp_path / "set", mixed), reference=pictures(20, 2) // 2)
    torch.backends.cudnn.allow_tf32 = True
    gpu, cpu = on_both(
        **request,
        protocol="tensorflow,clean-fid",
        weights=weights,
        metrics="sfid,is",
        batch_size=16,
    )
    assert torch.backends.cudnn.allow_tf32
    assert gpu.devices == (torch.cuda.get_device_name(),)
    for name in ("fid", "sfid", "is"):
        assert gpu.metrics[name].value == pytest.approx(cpu.metrics[name].value, rel=1e-5)
        second = [each.other_protocols[0].metrics[name].value for each in (gpu, cpu)]
        assert second[0] == pytest.approx(second[1], rel=1e-5)


@pytest.mark.parametrize("graphs", ["false", "true"])
def test_auto_uses_any_tensor_cores_and_stays_close(weights, monkeypatch, graphs):
    monkeypatch.setenv("FIDFLEET_CUDA_GRAPHS", graphs)
    request = dict(samples=pictures(130), reference=pictures(20, 1) // 2, precision="auto")
    gpu, cpu = on_both(**request, protocol="tensorflow", weights=weights)
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
    assert (gpu.protocol.precision, cpu.protocol.precision) == (
        "tf32" if has_tf32 else "float32",
        "float32",
    )
    assert gpu.fid == pytest.approx(cpu.fid, rel=1e-2)
    assert (gpu.fid != pytest.approx(cpu.fid, rel=1e-6)) or not has_tf32


def test_the_gpu_check_passes(shown, weights):
    report = shown(f"gpu-check --device cuda --protocol tensorflow --weights {weights} --count 250")
    assert (report["ok"], len(report["timings"])) == (True, 5)


def test_dcgan_agrees_and_float16_is_another_protocol(weights):
    torch.manual_seed(0)
    torch.save(DCGAN().state_dict(), "g.pt")
    request = dict(
        generator="dcgan",
        checkpoint="g.pt",
        n=130,
        reference=pictures(20),
        protocol="tensorflow",
        weights=weights,
    )
    gpu, cpu = on_both(**request)
    assert gpu.fid == pytest.approx(cpu.fid, rel=1e-4)
    half = fidfleet.score(**request, device="cuda", store="cuda", precision="float16")
    assert (half.shards.reused, half.fid) == (0, pytest.approx(gpu.fid, rel=1e-2))
    with pytest.raises(fidfleet.BadInput, match="float16"):
        fidfleet.compare(gpu, half, store="cuda")


def test_a_full_gpu_halves_the_batch_and_memory_is_given_back(weights):
    request = dict(
        samples=pictures(500),
        reference=pictures(20, 1),
        protocol="tensorflow",
        weights=weights,
        device="cuda",
    )
    expected = fidfleet.score(**request, store="roomy").fid
    assert torch.cuda.memory_reserved() < 300 << 20
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    try:
        assert fidfleet.score(**request, batch_size=500).fid == pytest.approx(expected, rel=1e-5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_cuda_is_the_default_and_global_noise_on_it_is_repeatable(tmp_path, monkeypatch):
    monkeypatch.delenv("FIDFLEET_DEVICE")
    (tmp_path / "noisy.py").write_text(
        "import torch\ndef load(checkpoint, device):\n"
        "    return lambda batch: torch.randn(len(batch), 3, 8, 8, device=device).tanh()\n"
    )
    first, second = (
        fidfleet.score(generator="noisy:load", n=120, reference=pictures(20), store=s) for s in "ab"
    )
    assert (first.fid, first.samples.noise_batch_sizes) == (second.fid, (50,))
    assert first.devices == (torch.cuda.get_device_name(),)


def test_a_generator_can_capture_a_graph_after_ours(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("FIDFLEET_CUDA_GRAPHS", "true")
    (tmp_path / "graphed.py").write_text(
        "import torch\ndef load(checkpoint, device):\n"
        "    def sample(batch):\n"
        "        noise, graph = batch.noise(3, 8, 8), torch.cuda.CUDAGraph()\n"
        "        with torch.cuda.graph(graph):\n"
        "            images = noise.tanh()\n"
        "        graph.replay()\n"
        "        return images.clone()\n"
        "    return sample\n"
        "def plain(checkpoint, device):\n"
        "    return lambda batch: batch.noise(3, 8, 8).tanh()\n"
    )
    request = dict(n=260, reference=pictures(20), protocol="tensorflow", weights=weights)
    graphed, plain = (
        fidfleet.score(generator=f"graphed:{name}", device="cuda", **request)
        for name in ("load", "plain")
    )
    assert graphed.fid == pytest.approx(plain.fid, rel=1e-9)


def test_an_expanded_tensor_on_the_host_is_taken(tmp_path):
    (tmp_path / "grey.py").write_text(
        "def load(checkpoint, device):\n"
        "    return lambda batch: batch.noise(1, 8, 8).cpu().tanh().expand(-1, 3, -1, -1)\n"
    )
    gpu, cpu = on_both(generator="grey:load", n=40, reference=pictures(20), value_range=(-1, 1))
    assert gpu.fid == pytest.approx(cpu.fid, rel=1e-4)


@pytest.mark.parametrize("name", ["sdxl", "sd3", "flux", "pixart", "dit"])
def test_a_diffusers_pipeline_agrees(name, tmp_path):
    pipeline = getattr(pytest.importorskip("tiny_pipelines"), name)()
    pipeline.save_pretrained("model")
    (tmp_path / "prompts.txt").write_text("a cat\na dog")
    request = dict(generator="diffusers", checkpoint="model", n=8, reference=pictures(20))
    request |= {"classes": 3} if name == "dit" else {"prompts": "prompts.txt"}
    size = {} if name == "dit" else {"height": 16, "width": 16}
    gpu, cpu = on_both(**request, options={"steps": 2, **size})
    assert gpu.fid == pytest.approx(cpu.fid, rel=1e-2)  # a generator may use TF32


def test_neighbour_searches_agree():
    rows = np.random.RandomState(0).randn(2, 3000, 16).astype(np.float32)
    sets = [fidfleet.InMemoryFeatures(each) for each in rows]
    gpu, cpu = (overlap(fidfleet.MetricInputs(*sets, device)) for device in ("cuda", "cpu"))
    assert gpu == pytest.approx(cpu, abs=1e-3)
    reference = pictures(300, 0, 32, 32)
    samples = np.concatenate([reference[5:10], pictures(50, 1, 32, 32)])
    assert find_copies(samples, reference, "cuda").copied.nonzero()[0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_leaves_the_first_untouched(weights, real):
    code = (
        f"import fidfleet, torch; fidfleet.score({str(real)!r}, reference={str(real)!r}, "
        f"protocol='tensorflow', weights={str(weights)!r}, device='cuda:1'); "
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_scorer_and_a_live_generator_follow_the_model_to_its_gpu(weights, monkeypatch):
    monkeypatch.delenv("FIDFLEET_DEVICE")
    torch.manual_seed(0)
    model, made = DCGAN().cuda(), []
    options = dict(reference=pictures(20), protocol="tensorflow", weights=weights)

    def sample(batch):
        made.append(model(batch.noise(64)))
        return made[-1]

    live = fidfleet.score(generator=sample, n=130, value_range=(-1, 1), **options)
    scorer = fidfleet.Scorer(value_range=(-1, 1), **options)
    for images in made:
        scorer.update(images)
    cpu = fidfleet.score(torch.cat(made), value_range=(-1, 1), device="cpu", store="cpu", **options)
    for result in (live, scorer.compute()):
        assert result.devices == (torch.cuda.get_device_name(),)
        assert result.fid == pytest.approx(cpu.fid, rel=1e-5)


def test_dinov2_agrees():
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    shape = Dinov2Config(hidden_size=128, num_hidden_layers=2, num_attention_heads=2)
    Dinov2Model(shape).save_pretrained("small")
    request = dict(protocol="dinov2", weights="small/model.safetensors")
    gpu, cpu = on_both(samples=pictures(30), reference=pictures(20, 1) // 2, **request)
    assert gpu.fid == pytest.approx(cpu.fid, rel=1e-4)
    request |= dict(reference=pictures(20, 1) // 2, precision="auto", device="cuda")
    assert fidfleet.score(pictures(30), **request).fid == pytest.approx(cpu.fid, rel=1e-2)


def test_the_drop_in_gives_torchmetrics_number(weights):
    from torchmetrics.image.fid import FrechetInceptionDistance as Original

    from fidfleet.integrations.torchmetrics import FrechetInceptionDistance

    values = []
    for kind, device in ((FrechetInceptionDistance, "cuda"), (Original, "cpu")):
        metric = kind(feature_extractor_weights_path=str(weights)).to(device)
        metric.update(small_gan.chw(pictures(20)).to(device), real=False)
        metric.update(small_gan.chw(pictures(20, 1) // 2).to(device), real=True)
        values.append(metric.compute())
    assert values[0].is_cuda
    assert values[0].item() == pytest.approx(values[1].item(), rel=1e-4)


def test_ranks_of_an_nccl_job_give_one_processs_score(tmp_path, monkeypatch):
    """Both ranks may share a GPU, because scoring sends nothing through NCCL."""
    monkeypatch.delenv("FIDFLEET_DEVICE")
    (tmp_path / "train.py").write_text(
        "import os, torch, fidfleet, small_gan\n"
        "torch.cuda.set_device(int(os.environ['RANK']) % torch.cuda.device_count())\n"
        "torch.distributed.init_process_group('nccl')\n"
        "model = small_gan.model().cuda()\n"
        "result = fidfleet.score(generator=lambda batch: model(batch.noise(16)), n=130,\n"
        "                        reference=small_gan.REFERENCE, distributed=True)\n"
        "open(f'fid-{os.environ[\"RANK\"]}', 'w').write(str(result.fid))\n"
    )
    torchrun(2, "train.py")
    network = small_gan.model()
    alone = fidfleet.score(
        generator=lambda batch: network(batch.noise(16)),
        n=130,
        reference=small_gan.REFERENCE,
        store="one",
    )
    for rank in (0, 1):
        assert float((tmp_path / f"fid-{rank}").read_text()) == pytest.approx(alone.fid, rel=1e-3)
