"""fidfleet score and fidfleet metrics."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from fidfleet.cli import options as o
from fidfleet.cli.output import plain, print_output, print_result
from fidfleet.config.option_sets import SCORE
from fidfleet.config.specs import ScoreSpec
from fidfleet_storage.errors import BadInput


def score(
    spec: Annotated[ScoreSpec, SCORE], detach: o.Detach = False, as_json: o.Json = False
) -> None:
    """Score images, or a generator, against a reference.

    The reference is real images, a file of their statistics, or a name from `reference add`.

    Examples:
      fidfleet score samples/ --reference real/ --metrics kid --name baseline --tag step=900
      fidfleet score --generator dcgan --checkpoint g.pt -n 50000 --reference real/
    """
    from fidfleet.run.scoring import score_spec, submit_spec

    if detach:
        job = submit_spec(spec)
        print_output(as_json, {"job": job}, line=job)
        return
    with redirect_stdout(sys.stderr):  # keeps a generator's own prints out of the result
        result = score_spec(spec)
    print_result(result, as_json)


def metrics(as_json: o.Json = False) -> None:
    """List the metrics that --metrics takes, including plug-ins.

    Example:
      fidfleet metrics
    """
    from fidfleet.metrics.registry import find_metric, metric_names

    found = []
    for name in metric_names():
        try:
            found.append(find_metric(name))
        except BadInput as error:  # one broken plug-in should not hide the rest
            print(plain(str(error)), file=sys.stderr)
    listed = [{"name": m.name, "better": m.better, "summary": m.summary} for m in found]
    rows = ((m.name, f"{m.better} is better", m.summary) for m in found)
    print_output(as_json, {"metrics": listed}, rows)
