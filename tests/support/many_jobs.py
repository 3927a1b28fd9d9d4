"""Fills a store with copies of one finished job, and counts the requests that reach S3."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

from fidfleet.run.labelling import record_label
from fidfleet_storage.digest import make_id
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Round, Submission
from fidfleet_storage.records.labels import JobLabel
from relay import Relay


def copy_job(store, job, result, numbers, labelled):
    """Stores a fleet's job for each number. Without `labelled`, as earlier releases did."""

    def write(number):
        name = make_id(number)[:20]
        samples = replace(result.samples, id=make_id(name))
        documents.write(store, keys.job(name), replace(job, id=name))
        if labelled:
            label = JobLabel(f"run-{number // 100}", {"step": number})
            record_label(store, name, label, is_done=False)
        documents.write(store, keys.submission(Round(name, 1)), Submission(0, "q", 0, 60, None, 0))
        documents.write(store, keys.result(name), replace(result, job=name, samples=samples))
        return name

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(write, numbers))


@contextmanager
def counted_requests(s3_server):
    """Yields a list of the HTTP requests of the clients that are made inside the block."""
    with (
        closing(Relay(s3_server.port)) as relay,
        patch.dict(os.environ, AWS_ENDPOINT_URL=relay.url),
    ):
        yield relay.requests
