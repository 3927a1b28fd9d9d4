"""Every sampler that is accepted for a model finds the distribution that it was trained on."""

from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch

import tiny_models
import tiny_pipelines as tiny
from fidfleet import BadInput
from tiny_pipelines import batch_for, directly, loaded, same, through_fidfleet

MEAN, SPREAD = 2.0, 0.5  # of the Gaussian that the exact models below were "trained" on


def denoised(x, signal, noise):
    """The mean of the data, given x = signal * data + noise * N(0, 1)."""
    gain = signal * SPREAD**2 / ((signal * SPREAD) ** 2 + noise**2)
    return MEAN + gain * (x - signal * MEAN)


def final_latents(folder, model, **options):
    """Runs a pipeline with `model` as its transformer, and gives what its last step made."""
    sampler = loaded(folder, steps=40, guidance=1, **options)
    pipeline, steps = sampler.pipeline, []
    pipeline.transformer.forward = model
    step = pipeline.scheduler.step

    def recorded(*arguments, **keywords):
        steps.append(step(*arguments, **keywords))
        return steps[-1]

    pipeline.scheduler.step = recorded
    torch.manual_seed(0)
    sampler(batch_for(type(pipeline).__name__))
    return steps[-1][0]


def exact_flow(time_scale):
    def velocity(hidden_states, timestep, **_):
        time = timestep[0].item() / time_scale
        return ((hidden_states - denoised(hidden_states, 1 - time, time)) / time,)

    return velocity


def assert_is_the_gaussian(samples):
    # 512 values give a standard error of 0.022, and 40 steps lose up to a tenth of the spread.
    assert samples.mean().item() == pytest.approx(MEAN, abs=0.1)
    assert samples.std().item() == pytest.approx(SPREAD, abs=0.1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for make in tiny.sd3, tiny.flux, tiny.dit, tiny.sd:
        make().save_pretrained(folder / make.__name__)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *(None, "euler", "heun", "dpm", "unipc", "EulerDiscreteScheduler"),
        *("DPMSolverSinglestepScheduler", "FlowMatchHeunDiscreteScheduler"),
    ],
)
def test_a_flow_model_gets_the_flow_form_of_a_sampler(saved, name):
    assert_is_the_gaussian(final_latents(saved / "sd3", exact_flow(1000), scheduler=name))


def test_lcm_has_a_flow_form_too(saved):
    """It is meant for distilled models, and narrows the distribution of any other."""
    latents = final_latents(saved / "sd3", exact_flow(1000), scheduler="LCMScheduler")
    assert latents.mean().item() == pytest.approx(MEAN, abs=0.1)


@pytest.mark.parametrize("name", ["euler", "dpm", "unipc"])
def test_a_flow_model_keeps_its_shift(saved, name):
    scheduler = loaded(saved / "sd3", scheduler=name).pipeline.scheduler
    scheduler.set_timesteps(3 if name == "euler" else 2)
    # A shift of 3 moves the middle of the time steps from 1/2 to 3/4.
    assert scheduler.timesteps[1].item() == pytest.approx(750, abs=2)


@pytest.mark.parametrize("name", ["euler", "dpm", "unipc"])
def test_flux_keeps_the_shift_that_depends_on_the_size(saved, name):
    times = []

    def model(hidden_states, timestep, **_):
        times.append(timestep[0].item())
        return exact_flow(1)(hidden_states, timestep)

    latents = final_latents(saved / "flux", model, scheduler=name, height=16, width=16)
    assert_is_the_gaussian(latents)
    shift = torch.tensor(0.5 + (16 - 256) * (1.15 - 0.5) / (4096 - 256)).exp().item()
    assert times[20] == pytest.approx(shift / (1 + shift), abs=0.003)


def test_a_flow_solvers_shift_goes_back_to_euler(saved):
    diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    ).save_pretrained("solver")
    sampler = loaded(saved / "sd3", schedule="solver/scheduler_config.json", scheduler="euler")
    assert sampler.pipeline.scheduler.shift == 5


@pytest.mark.parametrize("name", ["ddim", "ddpm", "pndm", "dpm", "unipc"])
def test_dit_takes_the_samplers_that_its_pipeline_drives_rightly(saved, name):
    kept = diffusers.DDIMScheduler().alphas_cumprod

    def noise(x, timestep, **_):
        signal, level = kept[timestep[0]].sqrt(), (1 - kept[timestep[0]]).sqrt()
        predicted = (x - signal * denoised(x, signal, level)) / level
        return SimpleNamespace(sample=torch.cat([predicted, predicted], dim=1))

    assert_is_the_gaussian(final_latents(saved / "dit", noise, scheduler=name))


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        *(("sd3", name, "flow-matching model") for name in ("ddim", "ddpm", "euler-ancestral")),
        ("sd3", "DEISMultistepScheduler", "flow-matching model"),
        ("sd3", "EDMEulerScheduler", "flow-matching model"),
        ("flux", "heun", "cannot follow use_dynamic_shifting"),
        ("sd", "FlowMatchEulerDiscreteScheduler", "noise-predicting model"),
        ("sd", "EDMEulerScheduler", "noise-predicting model"),
        ("sd", "CMStochasticIterativeScheduler", "noise-predicting model"),
        ("dit", "euler", "does not scale its noise"),
    ],
)
def test_a_sampler_that_does_not_suit_the_model_is_refused(saved, model, name, message):
    with pytest.raises(BadInput, match=message):
        loaded(saved / model, scheduler=name)


def test_a_schedule_of_another_family_is_refused(saved):
    for model, other in ("sd3", "sd"), ("sd", "sd3"):
        with pytest.raises(BadInput, match="is a schedule for"):
            loaded(saved / model, schedule=saved / other / "scheduler/scheduler_config.json")
        with pytest.raises(BadInput, match="is a schedule for"):
            loaded(saved / other / "scheduler", base=saved / model)


def test_a_sampler_that_would_drop_zero_terminal_snr_is_refused():
    scheduler = diffusers.DDPMScheduler(rescale_betas_zero_snr=True, prediction_type="v_prediction")
    diffusers.DDPMPipeline(tiny_models.unet(), scheduler).save_pretrained("model")
    with pytest.raises(BadInput, match="cannot follow rescale_betas_zero_snr"):
        loaded("model", scheduler="heun")


def test_an_edm_model_gets_the_edm_form_of_a_sampler():
    pipeline = tiny.sdxl()
    pipeline.scheduler = diffusers.EDMEulerScheduler(sigma_max=20.0)
    pipeline.save_pretrained("model")
    pipeline.scheduler = diffusers.EDMDPMSolverMultistepScheduler(sigma_max=20.0)
    assert same(through_fidfleet(pipeline, "model", scheduler="dpm"), directly(pipeline))
    with pytest.raises(BadInput, match="choose euler or dpm"):
        loaded("model", scheduler="ddim")


def test_a_consistency_model_takes_its_pipelines_defaults():
    scheduler = diffusers.CMStochasticIterativeScheduler()
    pipeline = diffusers.ConsistencyModelPipeline(tiny_models.unet(), scheduler)
    pipeline.save_pretrained("model")
    name = type(pipeline).__name__
    expected = pipeline(2, latents=batch_for(name).noise(3, 8, 8), output_type="np").images
    assert same(through_fidfleet(pipeline, "model", steps=None).clip(0, 1), expected)
    with pytest.raises(BadInput, match="consistency model"):
        loaded("model", scheduler="euler")
    with pytest.raises(BadInput, match="fewer steps"):
        through_fidfleet(pipeline, "model", steps=41)


def test_a_flow_scheduler_on_a_plain_unet_is_explained():
    tiny_models.unet().save_pretrained("flow/unet")
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained("flow/scheduler")
    with pytest.raises(BadInput, match="cannot run with a UNet"):
        loaded("flow")


@pytest.mark.parametrize("name", ["ddpm", "ddim", "euler", "dpm"])
def test_only_ddpm_uses_the_variance_that_a_unet_predicts(name):
    config = {k: v for k, v in tiny_models.unet().config.items() if not k.startswith("_")}
    unet = diffusers.UNet2DModel(**config | {"out_channels": 6})
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(variance_type="learned_range"))
    pipeline.save_pretrained("learned")
    noise_only = {k: v[:3] if "conv_out" in k else v for k, v in unet.state_dict().items()}
    fixed = tiny.pixels_only()
    fixed.unet.load_state_dict(noise_only)
    fixed.save_pretrained("fixed")
    found = [through_fidfleet(pipeline, each, scheduler=name) for each in ("learned", "fixed")]
    assert np.allclose(*found, rtol=1e-3, atol=1e-3) == (name != "ddpm")
    with pytest.raises(BadInput, match=r"no learned variance.*--asset schedule"):
        through_fidfleet(pipeline, "learned/unet", scheduler=name)
