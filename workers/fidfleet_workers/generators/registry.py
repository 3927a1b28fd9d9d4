"""Describes each kind of generator without importing it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GeneratorKind:
    """The loader, defaults and accepted inputs of one kind of generator.

    Attributes:
        loader: The load function as MODULE:FUNCTION; None for a user-defined generator.
        shard_size: The default number of samples in a shard.
        batch_size: The default number of samples in a batch.
        value_range: The range of its float output, if known.
        options: The `--option` names that a built-in generator accepts.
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
    assets: tuple[str, ...] = ()
    revision: int = 1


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
        options=(
            *("steps", "scheduler", "guidance", "dtype", "variant", "key", "height", "width"),
            *("lora_scale", "clean_caption"),
        ),
        assets=("base", "schedule", "lora"),
    ),
}
_USER_DEFINED = GeneratorKind(None, shard_size=1000, batch_size=50)


def kind_of(generator: str) -> GeneratorKind:
    """Look up a generator by name. Any name that is not built in is user-defined."""
    return BUILT_IN.get(generator, _USER_DEFINED)
