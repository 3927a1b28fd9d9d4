"""Records when a job is run, and the name and tags that the request gives it."""

from collections.abc import Iterator

from fidfleet.config.specs import FileSpec, ScoreSpec
from fidfleet.results.labels import accumulated, label_history
from fidfleet.results.options import range_text
from fidfleet_storage.backends.store import Store
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.repositories.labels import add_label, point_name_at, read_labels
from fidfleet_workers.sources.names import printable


def label_of(spec: ScoreSpec) -> JobLabel:
    """Return the label that a request gives its job."""
    options = {f"reference_{key}": text for key, text in _file_options(spec.reference)}
    if isinstance(spec.samples, FileSpec):
        options = dict(_file_options(spec.samples)) | options
    return JobLabel(spec.outputs.name, spec.outputs.tags, options)


def record_label(store: Store, job: str, label: JobLabel, is_done: bool) -> JobLabel:
    """Store a request's label, and return what the job is called now.

    A job that `is_done` already keeps its time, unless the label gives it another name or tags.
    """
    earlier = read_labels(store, job)
    *_, before, now = JobLabel(), *accumulated([*earlier, label])
    if not is_done or (now.name, now.tags) != (before.name, before.tags):
        now = accumulated([*earlier, add_label(store, job, label)])[-1]
    else:
        now = before if earlier else label_history(store, job)[-1]
    if label.name or label.tags:
        point_name_at(store, job, now)
    return now


def _file_options(files: FileSpec) -> Iterator[tuple[str, str]]:
    """Yield the options that chose a set's images. Ids cover the images, and not these."""
    options = {
        "subsample_seed": files.count and files.seed,
        "value_range": files.value_range and range_text(files.value_range),
        "column": files.column,
        "layout": files.layout,
        "exclude": " ".join(files.exclude),
    }
    return ((key, printable(str(value))) for key, value in options.items() if value)
