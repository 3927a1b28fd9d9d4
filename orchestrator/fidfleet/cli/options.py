"""The parameters that several commands share. The options of a score are in `config.specs`."""

from typing import Annotated

from typer import Argument, Option

from fidfleet.config.option_sets import MEASURE, RUN
from fidfleet.config.specs import MeasureSpec, RunSpec

Job = Annotated[str, Argument(metavar="JOB", help="A job's name, its id, or the start of that.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Detach = Annotated[bool, Option("--detach", help="Submit it to the fleet, and do not wait.")]

Store = Annotated[RunSpec, RUN.only("store")]
StoreAndBroker = Annotated[RunSpec, RUN.only("store", "broker")]
StoreAndDevice = Annotated[RunSpec, RUN.only("store", "device")]
StoreBrokerAndDevice = Annotated[RunSpec, RUN.only("store", "broker", "device")]
Network = Annotated[MeasureSpec, MEASURE.only("protocol", "weights")]
