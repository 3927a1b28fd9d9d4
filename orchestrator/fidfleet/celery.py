"""Our Celery app for outside tools: `celery -A fidfleet inspect failed`, and Flower."""

import fidfleet_workers.fleet.outcomes  # noqa: F401  (it adds the command `inspect failed`)
from fidfleet.config.option_sets import RUN
from fidfleet_workers.fleet.app import celery_app

if not (_broker := RUN.parse({}).broker):
    raise SystemExit("Set FIDFLEET_BROKER, or broker in fidfleet.toml.")
app = celery_app(_broker)
