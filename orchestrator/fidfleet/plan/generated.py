"""Plans a set that workers will generate."""

import os
import re
from dataclasses import replace
from pathlib import Path

from fidfleet.plan.desk import Desk
from fidfleet.request import Request
from fidfleet.validation import read_text
from fidfleet_storage.digest import make_id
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
from fidfleet_workers.generators.catalogue import BUILT_IN, kind_of
from fidfleet_workers.generators.source_code import reachable_code
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.names import printable
from fidfleet_workers.sources.preparation import parse_preparation

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_TRAINING_STATE = re.compile(
    r"(checkpoint-\d+|logs)/.*|(optimizer|scheduler|random_states|scaler)[^/]*\.(bin|pkl|pt)"
)
_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def plan_generated(request: Request, shard_size: int | None, desk: Desk) -> ImageSet:
    images = plan_generator(request, shard_size, desk)
    if request.checkpoint is None:
        return images
    checkpoint = attach_checkpoint(request.generator, request.checkpoint, desk)
    return varied(images, request.checkpoint, checkpoint=checkpoint)


def plan_generator(request: Request, shard_size: int | None, desk: Desk) -> ImageSet:
    """Everything but the checkpoint."""
    assert request.generator and request.n
    kind = kind_of(request.generator)
    size = shard_size or kind.shard_size
    limits.check_shards(f"-n {request.n}", request.n, size)
    preparation = parse_preparation(request.prepare) if request.prepare else None
    code, snapshot = _code(request.generator, request, desk)
    generator = Generator(
        name=request.generator,
        seed=request.seed,
        options=request.options,
        assets={name: desk.attach_copy(path) for name, path in request.assets.items()},
        code=code,
        snapshot=snapshot,
        classes=request.classes,
        labels=(request.labels or "balanced") if request.classes else None,
        prompts=attach_prompts(request.prompts, desk),
        value_range=request.value_range or kind.value_range,
    )
    return _cut(generator, request.generator, request.n, size, preparation)


def varied(
    images: ImageSet,
    origin: str = "",
    checkpoint: Attachment | HubModel | None = None,
    prompts: Attachment | None = None,
) -> ImageSet:
    """The same generated set, given a checkpoint from `origin`, or prompts."""
    old = images.generator
    assert old
    new = replace(old, checkpoint=checkpoint or old.checkpoint, prompts=prompts or old.prompts)
    label = printable(f"{images.label} {origin}".strip())
    return _cut(new, label, images.count, images.shards[0].count, images.preparation)


def _cut(
    generator: Generator, label: str, n: int, size: int, preparation: Preparation | None
) -> ImageSet:
    identity = make_id(_nameless(generator), preparation)
    spans = [(start, min(size, n - start)) for start in range(0, n, size)]
    shards = tuple(Shard(make_id(identity, *span), *span) for span in spans)
    return ImageSet(make_id(identity, n), label, "generated", shards, generator, preparation)


def attach_prompts(location: str | None, desk: Desk) -> Attachment | None:
    """One prompt a line; blank lines and outer spaces are dropped."""
    if location is None:
        return None
    lines = read_text(Path(location).expanduser()).split("\n")
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise BadInput(f"{location} holds no prompts. Put one on each line.")
    return desk.attach_json("prompts.json", prompts)


def _code(name: str, request: Request, desk: Desk) -> tuple[dict[str, str], Attachment | None]:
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
        if name == "dcgan" and (request.classes or request.prompts):
            raise BadInput("dcgan is unconditional. Leave out --classes and --prompts.")
        return {}, None
    module, _, function = name.partition(":")
    if not function:
        raise unknown("generator", name, [*BUILT_IN, "MODULE:FUNCTION"])
    if clash := sorted(request.options.keys() & request.assets.keys()):
        raise BadInput(f"{clash[0]} is both an --option and an --asset. Rename one.")
    root = Path(request.code).expanduser().resolve() if request.code else Path.cwd()
    code = reachable_code(module, root)
    if not code.sources or (request.code and not code.sources[module].path.is_relative_to(root)):
        raise BadInput(
            f"There is no module {module!r} in {root}. Name the generator as Python imports it: "
            "models.gan:load for the function load in models/gan.py."
        )
    if request.code is None:
        return code.hashes(), None
    environments = tuple(f"{path.parent.name}/" for path in root.glob("*/pyvenv.cfg"))
    return code.hashes(outside=root), desk.attach(
        str(root),
        lambda file: file.endswith(_SOURCE_SUFFIXES) and not file.startswith(environments),
    )


def attach_checkpoint(generator: str | None, location: str, desk: Desk) -> Attachment | HubModel:
    if generator != "diffusers":
        return desk.attach_copy(location)
    # A mistyped path inside an existing folder must not fetch a stranger's model of that name.
    if _HUB_NAME.fullmatch(location) and not os.path.exists(location.partition("/")[0]):
        return hub.resolve(location)
    return desk.attach_copy(location, lambda file: not _TRAINING_STATE.fullmatch(file))


def _nameless(generator: Generator) -> Generator:
    """What a file is called is not identity."""

    def blank(attachment: Attachment) -> Attachment:
        return replace(attachment, name="")

    checkpoint = generator.checkpoint
    return replace(
        generator,
        checkpoint=blank(checkpoint) if isinstance(checkpoint, Attachment) else checkpoint,
        assets={name: blank(asset) for name, asset in generator.assets.items()},
        snapshot=generator.snapshot and blank(generator.snapshot),
    )
