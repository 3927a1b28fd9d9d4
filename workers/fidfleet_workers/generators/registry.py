"""What is known about each kind of generator without importing it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GeneratorKind:
    loader: str | None  # MODULE:FUNCTION; None for the user's own
    shard_size: int
    batch_size: int
    value_range: tuple[float, float] | None = None
    options: tuple[str, ...] = ()
    assets: tuple[str, ...] = ()
    # Raise it by two when its code would give other samples. A correction that concerns only some
    # requests adds one for those, so that the others keep their ids.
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
    return BUILT_IN.get(generator, _USER_DEFINED)
