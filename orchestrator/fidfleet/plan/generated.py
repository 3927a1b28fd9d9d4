"""Plans a set of images that a generator will produce."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fidfleet.config.prompts import lines_of, read_prompts
from fidfleet.config.specs import GeneratorSpec, ModelSpec, SamplingSpec
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import LINES_AS_PROMPTS, supersede
from fidfleet_storage.digest import make_id, sha256
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.records.sets import Attachment, Generator, HubModel, ImageSet, Shard
from fidfleet_workers.generators.diffusion import hub, planning
from fidfleet_workers.generators.registry import BUILT_IN, kind_of
from fidfleet_workers.generators.source_code import reachable_code
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.allowlist import HUB
from fidfleet_workers.sources.names import printable
from fidfleet_workers.sources.preparation import parse_preparation

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def plan_generator(
    spec: GeneratorSpec, shard_size: int | None, stager: InputStager, is_live: bool = False
) -> ImageSet:
    """Plan a generated set, except for its checkpoint, which `with_checkpoint` then adds.

    The two steps are separate because a nightly watch scores many checkpoints with the same plan.
    A generator that `is_live` is a function in this process, so its code need not be found.
    """
    model, sampling, n = spec.model, spec.sampling, spec.sampling.n
    kind = kind_of(model.generator)
    size = shard_size or kind.shard_size
    limits.check_shards(f"-n {n}", n, size)
    preparation = parse_preparation(sampling.prepare) if sampling.prepare else None
    if model.generator in BUILT_IN:
        _check_built_in(spec)
    has_code = not (is_live or model.generator in BUILT_IN)
    code, snapshot = _hash_code(model, stager) if has_code else ({}, None)
    prompts, listed = stager.once(sampling, lambda: attach_prompts(sampling, stager))
    generator = Generator(
        name=model.generator,
        seed=sampling.seed,
        options=model.options,
        assets={name: _attach_asset(model, name, stager) for name in model.assets},
        code=code,
        snapshot=snapshot,
        classes=sampling.classes,
        labels=(sampling.labels or "balanced") if sampling.classes else None,
        prompts=prompts,
        value_range=model.value_range or kind.value_range,
        revision=kind.revision,
    )
    notes = (f"Only the first {n:,} of the {listed:,} prompts were used.",) if listed > n else ()
    shards = _shards(n, size)
    without_ids = ImageSet("", model.generator, "generated", shards, None, preparation, notes=notes)
    return _with_generator(without_ids, generator)


def with_count(images: ImageSet, count: int, shard_size: int | None) -> ImageSet:
    """Return a generated set with more or fewer samples. Their whole shards keep their ids."""
    if count == images.count:
        return images  # with its notes, which may mention the count
    assert images.generator
    size = shard_size_of(images, shard_size)
    limits.check_shards(f"{count} samples", count, size)
    resized = replace(images, shards=_shards(count, size), notes=())
    return _with_generator(resized, images.generator)


def with_seed(images: ImageSet, seed: int) -> ImageSet:
    """Return a generated set with other noise."""
    assert images.generator
    return _with_generator(images, replace(images.generator, seed=seed))


def shard_size_of(images: ImageSet, given: int | None) -> int:
    """Return the shard size of a generated set: the one that was `given`, or its generator's."""
    assert images.generator
    return given or kind_of(images.generator.name).shard_size


def _shards(count: int, size: int) -> tuple[Shard, ...]:
    return tuple(Shard("", start, min(size, count - start)) for start in range(0, count, size))


def with_checkpoint(images: ImageSet, location: str | None, stager: InputStager) -> ImageSet:
    """Add the checkpoint at `location` to a set from `plan_generator`.

    Raises `BadInput` for every problem that can be detected without loading the weights.
    """
    generator = images.generator
    assert generator
    is_diffusers = generator.name == "diffusers"
    if location is None and generator.name in BUILT_IN:
        raise BadInput(f"--generator {generator.name} needs --checkpoint.")
    if location is not None:
        checkpoint = (
            _attach_model(location, stager) if is_diffusers else stager.attach_copy(location)
        )
        generator = replace(generator, checkpoint=checkpoint)
        images = replace(images, label=printable(f"{images.label} {location}"))
    # Mark the wrong scores that release 0.1.0 may have stored for this request. `former` is the
    # generator as that release planned it.
    store, former = stager.store, generator
    if generator.prompts and (lines := stager.prompt_lines.get(generator.prompts.sha256)):
        former = replace(generator, prompts=lines)
        supersede(store, _with_generator(images, former).id, "misread", LINES_AS_PROMPTS)
    if is_diffusers and generator.checkpoint:
        with stager.nested(stager.allowed) as own:  # a sweep must not hold every model in the cache
            assets = {name: _folder(asset, own) for name, asset in generator.assets.items()}
            model = _folder(generator.checkpoint, own), assets, generator.options
            if reason := planning.correction(*model):
                supersede(store, _with_generator(images, former).id, "misread", reason)
                generator = replace(generator, revision=generator.revision + 1)
            planning.check_request(*model)
    return _with_generator(images, generator)


def _with_generator(images: ImageSet, generator: Generator) -> ImageSet:
    """Set the generator of a set, and derive the ids of the set and its shards from it."""
    base = make_id(generator, images.preparation)
    shards = tuple(Shard(make_id(base, s.start, s.count), s.start, s.count) for s in images.shards)
    return replace(images, id=make_id(base, images.count), shards=shards, generator=generator)


def with_prompts(images: ImageSet, prompts: Attachment | None) -> ImageSet:
    """Return a generated set with its prompts replaced, such as by a board's own."""
    assert images.generator
    return _with_generator(images, replace(images.generator, prompts=prompts))


def attach_prompts(sampling: SamplingSpec, stager: InputStager) -> tuple[Attachment | None, int]:
    """Read any prompts file and attach it as a JSON list. Also returns the number of prompts."""
    if sampling.prompts is None:
        return None, 0
    path = Path(sampling.prompts).expanduser()
    prompts = read_prompts(path, sampling.prompts_column)
    attached = stager.attach_json("prompts.json", prompts)
    # Release 0.1.0 took the file's raw lines as the prompts. Remember their hash if they differ.
    with suppress(BadInput):  # a binary file, such as Parquet, has no lines
        if (lines := lines_of(path)) != prompts:
            digest = sha256(json.dumps(lines).encode())
            stager.prompt_lines[attached.sha256] = replace(attached, sha256=digest)
    return attached, len(prompts)


def _check_built_in(spec: GeneratorSpec) -> None:
    model, name, kind = spec.model, spec.model.generator, BUILT_IN[spec.model.generator]
    for what, given, known in (
        ("option", model.options, kind.options),
        ("asset", model.assets, kind.assets),
    ):
        if mistyped := sorted(given.keys() - set(known)):
            raise unknown(f"{what} of {name}", mistyped[0], known or ["(none)"])
    if model.code:
        raise BadInput(f"--generator {name} is built in, and takes no --code.")
    if name == "diffusers":
        planning.check_options(model.options)
    if name == "dcgan" and (spec.sampling.classes or spec.sampling.prompts):
        raise BadInput("dcgan is unconditional. Leave out --classes and --prompts.")


def _hash_code(model: ModelSpec, stager: InputStager) -> tuple[dict[str, str], Attachment | None]:
    """Hash the user's modules that workers must have, and attach the --code folder if given."""
    module, _, function = model.generator.partition(":")
    if not function:
        raise unknown("generator", model.generator, [*BUILT_IN, "MODULE:FUNCTION"])
    if module == "__main__":
        raise BadInput(
            f"{model.generator} cannot be imported by name. In Python, pass the sampling function "
            "itself, as in generator=sample. For a fleet, move it into a module."
        )
    if clash := sorted(model.options.keys() & model.assets.keys()):
        raise BadInput(f"{clash[0]} is both an --option and an --asset. Rename one.")
    root = Path(model.code).expanduser().resolve() if model.code else Path.cwd()
    code = reachable_code(module, root, model.options.values())
    if not code.sources or (model.code and not code.sources[module].path.is_relative_to(root)):
        raise BadInput(
            f"There is no module {module!r} in {root}. Name the generator as Python imports it: "
            "models.gan:load for the function load in models/gan.py."
        )
    if model.code is None:
        return code.hashes(), None
    virtualenvs = tuple(f"{path.parent.name}/" for path in root.glob("*/pyvenv.cfg"))
    return code.hashes(outside=root), stager.attach(
        str(root),
        lambda file: file.endswith(_SOURCE_SUFFIXES) and not file.startswith(virtualenvs),
    )


def _attach_asset(model: ModelSpec, name: str, stager: InputStager) -> Attachment | HubModel:
    location = model.assets[name]
    if model.generator == "diffusers" and name != "schedule" and is_hub_name(location):
        return _attach_model(location, stager)
    return stager.attach_copy(location)


def _attach_model(location: str, stager: InputStager) -> Attachment | HubModel:
    """Attach a diffusers model. A board's entry gets the operator's hub token only if allowed."""
    if is_hub_name(location):
        use_token = stager.allowed is None or stager.allowed.allows(HUB + location)
        return stager.once(("hub", location), lambda: hub.resolve(location, use_token))
    return stager.attach_copy(location, planning.should_copy)


def is_hub_name(location: str) -> bool:
    """Whether `location` names a model on the Hugging Face Hub, and not a local path."""
    # A mistyped path inside an existing folder must not fetch a stranger's model of that name.
    return bool(_HUB_NAME.fullmatch(location)) and not os.path.exists(location.partition("/")[0])


def _folder(model: Attachment | HubModel, stager: InputStager) -> planning.Folder:
    if isinstance(model, HubModel):
        return hub.folder(model)
    return planning.LocalFolder(stager.lifetime.enter_context(stager.inputs.attachment(model)))
