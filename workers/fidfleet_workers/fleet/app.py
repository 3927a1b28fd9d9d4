"""The Celery app, and how tasks are sent to workers."""

import uuid
from dataclasses import asdict
from urllib.parse import urlsplit

from celery import Celery
from kombu import Exchange, Queue
from kombu.exceptions import OperationalError
from redis import RedisError

from fidfleet_storage import FORMAT
from fidfleet_storage.errors import Unavailable, describe
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.state import Task

SHARD_TASK = "fidfleet.shard"
REDUCE_TASK = "fidfleet.reduce"


def celery_app(url: str) -> Celery:
    """Create the Celery app for the Redis server at `url`."""
    if url.startswith("rediss://") and "ssl_cert_reqs=" not in url:
        # Without this, Celery would accept any certificate.
        url += f"{'&' if urlsplit(url).query else '?'}ssl_cert_reqs=required"
    app = Celery("fidfleet", set_as_current=False)
    app.conf.update(
        # Unlike broker_url, these two are not overridden by another app's CELERY_BROKER_URL.
        broker_read_url=url,
        broker_write_url=url,
        accept_content=["json"],
        task_ignore_result=True,
        # With late acknowledgement a worker takes one message at a time, so the dispatcher
        # can see all the others waiting in its queue.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        # The dispatcher sends lost tasks again. Celery would do so for ever, or too soon.
        task_reject_on_worker_lost=False,
        broker_transport_options={
            "visibility_timeout": 86_400,
            "socket_connect_timeout": 3,
            "socket_timeout": 30,
            "socket_keepalive": True,
        },
        task_publish_retry=False,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # or a worker would exit when Redis is full
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_prefetch_count_reduction=False,
        worker_hijack_root_logger=False,
    )
    return app


def send(app: Celery, broker: Broker, worker: str, task: Task, time_limit: float) -> None:
    """Put a task on one worker's own queue, to be killed if it runs past `time_limit` seconds.

    The worker takes it only if `Broker.record_sent` was called first. The message holds only ids,
    and the worker reads the rest from the store.
    """
    try:
        app.send_task(
            REDUCE_TASK if task.is_reduce else SHARD_TASK,
            args=[FORMAT],
            kwargs={"task": asdict(task)},
            # Only a label, for operators who look for a job or a shard in Flower.
            task_id=f"{task.round.job}.{task.round.number}.{task.id}.{uuid.uuid4().hex[:8]}",
            queue=inbox_queue(broker, worker),
            time_limit=time_limit,
            ignore_result=True,
        )
    except (OperationalError, RedisError) as error:
        raise Unavailable(f"Cannot send to the broker {broker.url} ({describe(error)}).") from error


def inbox_queue(broker: Broker, worker: str) -> Queue:
    """Return a worker's own Celery queue."""
    # With no exchange, Celery leaves no routing table in Redis for each worker that ever ran.
    return Queue(broker.inbox(worker), Exchange(""), routing_key=broker.inbox(worker))
