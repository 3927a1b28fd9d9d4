"""Plans a set that workers will generate."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fidfleet.config.prompts import lines_of, read_prompts
from fidfleet.config.specs import Request
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import LINES_AS_PROMPTS, supersede
from fidfleet_storage.digest import make_id, sha256
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.records.sets import (
    Attachment,
    Generator,
    HubModel,
    ImageSet,
    Preparation,
    Shard,
)
from fidfleet_workers.generators import hub
from fidfleet_workers.generators.diffusion import planning
from fidfleet_workers.generators.registry import BUILT_IN, kind_of
from fidfleet_workers.generators.source_code import reachable_code
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.names import printable
from fidfleet_workers.sources.places import HUB
from fidfleet_workers.sources.preparation import parse_preparation

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def plan_generated(request: Request, shard_size: int | None, stager: InputStager) -> ImageSet:
    return with_checkpoint(plan_generator(request, shard_size, stager), request.checkpoint, stager)


def plan_generator(request: Request, shard_size: int | None, stager: InputStager) -> ImageSet:
    """Everything but the checkpoint."""
    assert request.generator and request.n
    kind = kind_of(request.generator)
    size = shard_size or kind.shard_size
    limits.check_shards(f"-n {request.n}", request.n, size)
    preparation = parse_preparation(request.prepare) if request.prepare else None
    code, snapshot = _code(request.generator, request, stager)
    prompts, listed = attach_prompts(request, stager)
    generator = Generator(
        name=request.generator,
        seed=request.seed,
        options=request.options,
        assets={name: _attach_asset(request, name, stager) for name in request.assets},
        code=code,
        snapshot=snapshot,
        classes=request.classes,
        labels=(request.labels or "balanced") if request.classes else None,
        prompts=prompts,
        value_range=request.value_range or kind.value_range,
        revision=kind.revision,
    )
    images = _cut(generator, request.generator, request.n, size, preparation)
    unused = f"Only the first {request.n:,} of the {listed:,} prompts were used."
    return replace(images, notes=(unused,) * (listed > request.n))


def with_checkpoint(images: ImageSet, location: str | None, stager: InputStager) -> ImageSet:
    """Complete what `plan_generator` began, and refuse all that shows without loading weights."""
    generator = images.generator
    assert generator
    is_diffusers = generator.name == "diffusers"
    if location is not None:
        checkpoint = (
            _attach_model(location, stager) if is_diffusers else stager.attach_copy(location)
        )
        generator = replace(generator, checkpoint=checkpoint)
        images = replace(images, label=printable(f"{images.label} {location}"))
    store, former = stager.workspace.retrying_store, generator
    if generator.prompts and (lines := stager.prompt_lines.get(generator.prompts.sha256)):
        former = replace(generator, prompts=lines)
        supersede(store, _varied(images, former).id, "misread", LINES_AS_PROMPTS)
    if is_diffusers and generator.checkpoint:
        assets = {name: _folder(asset, stager) for name, asset in generator.assets.items()}
        model = _folder(generator.checkpoint, stager), assets, generator.options
        if reason := planning.correction(*model):
            supersede(store, _varied(images, former).id, "misread", reason)
            generator = replace(generator, revision=generator.revision + 1)
        planning.check_request(*model)
    return _varied(images, generator)


def _varied(images: ImageSet, generator: Generator) -> ImageSet:
    size = images.shards[0].count
    varied = _cut(generator, images.label, images.count, size, images.preparation)
    return replace(varied, notes=images.notes)


def with_prompts(images: ImageSet, prompts: Attachment | None) -> ImageSet:
    assert images.generator
    return _varied(images, replace(images.generator, prompts=prompts))


def _cut(
    generator: Generator, label: str, n: int, size: int, preparation: Preparation | None
) -> ImageSet:
    identity = make_id(generator, preparation)
    spans = [(start, min(size, n - start)) for start in range(0, n, size)]
    shards = tuple(Shard(make_id(identity, *span), *span) for span in spans)
    return ImageSet(make_id(identity, n), label, "generated", shards, generator, preparation)


def attach_prompts(request: Request, stager: InputStager) -> tuple[Attachment | None, int]:
    """The prompts as a JSON list, and their number."""
    if request.prompts is None:
        return None, 0
    path = Path(request.prompts).expanduser()
    prompts = read_prompts(path, request.prompts_column)
    attached = stager.attach_json("prompts.json", prompts)
    with suppress(BadInput):  # it is not text
        if (lines := lines_of(path)) != prompts:
            digest = sha256(json.dumps(lines).encode())
            stager.prompt_lines[attached.sha256] = replace(attached, sha256=digest)
    return attached, len(prompts)


def _code(
    name: str, request: Request, stager: InputStager
) -> tuple[dict[str, str], Attachment | None]:
    if name in BUILT_IN:
        kind = BUILT_IN[name]
        for what, given, known in (
            ("option", request.options, kind.options),
            ("asset", request.assets, kind.assets),
        ):
            if mistyped := sorted(given.keys() - set(known)):
                raise unknown(f"{what} of {name}", mistyped[0], known or ["(none)"])
        if request.checkpoint is None or request.code:
            raise BadInput(f"--generator {name} needs --checkpoint, and takes no --code.")
        if name == "diffusers":
            planning.check_options(request.options)
        if name == "dcgan" and (request.classes or request.prompts):
            raise BadInput("dcgan is unconditional. Leave out --classes and --prompts.")
        return {}, None
    module, _, function = name.partition(":")
    if not function:
        raise unknown("generator", name, [*BUILT_IN, "MODULE:FUNCTION"])
    if clash := sorted(request.options.keys() & request.assets.keys()):
        raise BadInput(f"{clash[0]} is both an --option and an --asset. Rename one.")
    root = Path(request.code).expanduser().resolve() if request.code else Path.cwd()
    code = reachable_code(module, root, request.options.values())
    if not code.sources or (request.code and not code.sources[module].path.is_relative_to(root)):
        raise BadInput(
            f"There is no module {module!r} in {root}. Name the generator as Python imports it: "
            "models.gan:load for the function load in models/gan.py."
        )
    if request.code is None:
        return code.hashes(), None
    environments = tuple(f"{path.parent.name}/" for path in root.glob("*/pyvenv.cfg"))
    return code.hashes(outside=root), stager.attach(
        str(root),
        lambda file: file.endswith(_SOURCE_SUFFIXES) and not file.startswith(environments),
    )


def _attach_asset(request: Request, name: str, stager: InputStager) -> Attachment | HubModel:
    location = request.assets[name]
    if request.generator == "diffusers" and name != "schedule" and is_hub_name(location):
        return _attach_model(location, stager)
    return stager.attach_copy(location)


def _attach_model(location: str, stager: InputStager) -> Attachment | HubModel:
    """For diffusers. An outsider does not get the use of the operator's hub token."""
    if is_hub_name(location):
        return hub.resolve(
            location, stager.allowed is None or stager.allowed.allows(HUB + location)
        )
    return stager.attach_copy(location, planning.is_needed)


def is_hub_name(location: str) -> bool:
    # A mistyped path inside an existing folder must not fetch a stranger's model of that name.
    return bool(_HUB_NAME.fullmatch(location)) and not os.path.exists(location.partition("/")[0])


def _folder(model: Attachment | HubModel, stager: InputStager) -> planning.Folder:
    if isinstance(model, HubModel):
        return hub.folder(model)
    return planning.LocalFolder(stager.weights.inputs.attachment(model))
