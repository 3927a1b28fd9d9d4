"""Our Celery app for outside tools: `celery -A fidfleet inspect ping`, and Flower."""

from fidfleet.config.settings import load_settings
from fidfleet_workers.fleet.app import celery_app

if not (_broker := load_settings({}).broker):
    raise SystemExit("Set FIDFLEET_BROKER, or broker in fidfleet.toml.")
app = celery_app(_broker)
