"""fidfleet score."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Argument, Option

from fidfleet.cli import options as o
from fidfleet.cli.options import GENERATOR, SETS, WHERE, option
from fidfleet.cli.output import print_json, print_result


def score(
    samples: Annotated[
        str | None,
        Argument(help="A folder, archive, array file, pattern or S3 URL.", show_default=False),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="REF", help="The real images, their statistics, or a name.")
    ] = None,
    n: Annotated[
        int | None, Option("-n", metavar="N", help="Samples to generate, or to draw from a set.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Of the noise, labels or draw.")] = 0,
    generator: o.Generator = None,
    checkpoint: o.Checkpoint = None,
    options: o.GeneratorOptions = None,
    assets: o.Assets = None,
    code: Annotated[str | None, option(GENERATOR, "DIR", "Ship this source to workers.")] = None,
    classes: o.Classes = None,
    labels: o.Labels = None,
    prompts: o.Prompts = None,
    prompts_column: o.PromptsColumn = None,
    save_samples: Annotated[
        str | None, option(GENERATOR, "PATH", "Keep the samples, as FILE.npz or a folder of PNGs.")
    ] = None,
    prepare: o.Prepare = None,
    value_range: o.ValueRange = None,
    column: o.Column = None,
    layout: o.Layout = None,
    exclude: o.Exclude = None,
    reference_count: Annotated[int | None, option(SETS, "N", "Take a seeded draw.")] = None,
    reference_seed: Annotated[int, option(SETS, "N", "The seed of that draw. Default: 0.")] = 0,
    reference_prepare: o.Prepare = None,
    reference_value_range: o.ValueRange = None,
    reference_column: o.Column = None,
    reference_layout: o.Layout = None,
    reference_exclude: o.Exclude = None,
    mixed_sizes: o.MixedSizes = False,
    no_thumbnails: Annotated[
        bool, Option("--no-thumbnails", help="Keep no small copies.", rich_help_panel=SETS)
    ] = False,
    protocol: o.Protocol = None,
    weights: o.Weights = None,
    precision: o.Precision = None,
    metrics: o.Metrics = None,
    device: o.Device = None,
    shard_size: o.ShardSize = None,
    batch_size: o.BatchSize = None,
    store: o.Store = None,
    broker: o.Broker = None,
    queue: Annotated[str | None, option(WHERE, "NAME", "Which workers may run it.")] = None,
    priority: Annotated[int | None, option(WHERE, "N", "Higher goes first. Default: 0.")] = None,
    time_limit: Annotated[
        float | None, option(WHERE, "SECONDS", "For one shard on a worker. Default: 3 hours.")
    ] = None,
    recompute: o.Recompute = False,
    detach: o.Detach = False,
    as_json: o.Json = False,
) -> None:
    """Score images, or a generator, against a reference."""
    from fidfleet.config.specs import parse_request
    from fidfleet.run.scoring import score_request, submit_request

    given = dict(
        samples=samples,
        reference=reference,
        n=n,
        seed=seed,
        generator=generator,
        checkpoint=checkpoint,
        options=o.typed_pairs("--option", options),
        assets=o.pairs("--asset", assets),
        code=code,
        classes=classes,
        labels=labels,
        prompts=prompts,
        prompts_column=prompts_column,
        save_samples=save_samples,
        prepare=prepare,
        value_range=value_range,
        column=column,
        layout=layout,
        exclude=exclude,
        reference_count=reference_count,
        reference_seed=reference_seed,
        reference_prepare=reference_prepare,
        reference_value_range=reference_value_range,
        reference_column=reference_column,
        reference_layout=reference_layout,
        reference_exclude=reference_exclude,
        mixed_sizes=mixed_sizes,
        recompute=recompute,
        thumbnails=not no_thumbnails,
        protocol=protocol,
        weights=weights,
        precision=precision,
        metrics=metrics,
        device=device,
        shard_size=shard_size,
        batch_size=batch_size,
        store=store,
        broker=broker,
        queue=queue,
        priority=priority,
        time_limit=time_limit,
    )
    request = parse_request(given)
    if detach:
        job = submit_request(request)
        if as_json:
            print_json({"job": job})
        else:
            print(job)
        return
    with redirect_stdout(sys.stderr):  # a generator's own prints must not spoil the result
        result = score_request(request)
    print_result(result, as_json)
