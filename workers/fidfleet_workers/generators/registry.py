"""Describes each kind of generator without importing it."""

from dataclasses import dataclass, replace

from fidfleet_storage.digest import make_id
from fidfleet_storage.records.sets import Generator


@dataclass(frozen=True)
class GeneratorKind:
    """The loader, defaults and accepted inputs of one kind of generator.

    Attributes:
        loader: The load function as MODULE:FUNCTION; None for a user-defined generator.
        shard_size: The default number of samples in a shard.
        batch_size: The default number of samples in a batch.
        value_range: The range of its float output, if known.
        options: The `--option` names that a built-in generator accepts.
        sampler_options: Those of them that can change while the model stays loaded. Its sampling
            function then has a method `with_options`.
        assets: The `--asset` names that a built-in generator accepts.
        revision: The version of its sampling code, which is part of a job's id. Raise it by two
            when a change gives different samples. The number in between is for fixes that affect
            only some requests: those get `revision + 1`, and the others keep their ids.
    """

    loader: str | None
    shard_size: int
    batch_size: int
    value_range: tuple[float, float] | None = None
    options: tuple[str, ...] = ()
    sampler_options: tuple[str, ...] = ()
    assets: tuple[str, ...] = ()
    revision: int = 1


_DIFFUSION_SAMPLING = ("steps", "scheduler", "guidance", "height", "width", "clean_caption")
BUILT_IN = {
    "dcgan": GeneratorKind(
        "fidfleet_workers.generators.dcgan:load",
        shard_size=1000,
        batch_size=125,
        value_range=(-1, 1),
        options=("key",),
    ),
    "diffusers": GeneratorKind(
        "fidfleet_workers.generators.diffusion.loader:load",
        shard_size=250,
        batch_size=25,
        value_range=(0, 1),
        options=(*_DIFFUSION_SAMPLING, "dtype", "variant", "key", "lora_scale"),
        sampler_options=_DIFFUSION_SAMPLING,
        assets=("base", "schedule", "lora"),
    ),
}
_USER_DEFINED = GeneratorKind(None, shard_size=1000, batch_size=50)


def kind_of(generator: str) -> GeneratorKind:
    """Look up a generator by name. Any name that is not built in is user-defined."""
    return BUILT_IN.get(generator, _USER_DEFINED)


def model_id(generator: Generator) -> str:
    """Identify the weights and code that a generator loads, whatever it then samples.

    Only loading a user's generator shows which options it loads with, so here just `key` counts.
    """
    kind = kind_of(generator.name)
    loading = set(kind.options) - set(kind.sampler_options) if kind.loader else {"key"}
    options = {name: value for name, value in generator.options.items() if name in loading}
    sampling = replace(generator, seed=0, classes=None, labels=None, value_range=None, revision=1)
    return make_id(replace(sampling, options=options))
