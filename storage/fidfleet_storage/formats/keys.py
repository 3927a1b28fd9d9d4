"""Where each object lives in a store. docs/storage.md explains the layout."""

from fidfleet_storage import FORMAT
from fidfleet_storage.records.job import Round
from fidfleet_storage.records.sets import Output

STORE_ID = "store.json"
_ROOT = f"v{FORMAT}/"
OPEN = f"{_ROOT}open/"
JOBS = f"{_ROOT}jobs/"
JOB_NAMES = f"{_ROOT}job-names/"
REFERENCES = f"{_ROOT}references/"
SHARDS = f"{_ROOT}shards/"
FACTORS = f"{_ROOT}factors/"
BUNDLES = f"{_ROOT}bundles/"
CHUNKS = f"{_ROOT}chunks/"
WEIGHTS = f"{_ROOT}weights/"
GC_HOLDS = f"{_ROOT}pins/"
UPLOAD_HOLDS = f"{GC_HOLDS}uploads_"
LOCKS = f"{_ROOT}locks/"
FAILURES = f"{_ROOT}failures/"
BOARDS = f"{_ROOT}boards/"
SERIES = f"{_ROOT}series/"
PASSES = f"{_ROOT}passes/"
PROBES = f"{_ROOT}probes/"
STATISTICS = f"{_ROOT}statistics/"
LISTINGS = f"{_ROOT}listings/"
SAMPLE_LISTS = f"{_ROOT}names/"
SETS = f"{_ROOT}sets/"
SET_ASIDE = f"{_ROOT}set-aside/"
PART = "part-"  # starts the name of a folder within a shard's
TF32 = "-tf32"  # ends the name of an output


def shard(shard_id: str) -> str:
    """Return the prefix of a shard's outputs."""
    return f"{SHARDS}{shard_id}/"


def part_id(shard_id: str, rows: range) -> str:
    """Return the id under which some rows of a shard are stored until the whole shard is."""
    return f"{shard_id}/{PART}{rows.start}-{rows.stop}"


def is_part(key: str) -> bool:
    """Whether a key is that of an output under a `part_id`, and not of a whole shard."""
    return key.startswith(SHARDS) and f"/{PART}" in key


def output(shard_id: str, wanted: Output, tf32: bool = False) -> str:
    """Return the key of one output of a shard. Features from TF32 have a key of their own."""
    name = "-".join(filter(None, [wanted.kind, wanted.protocol, wanted.declared]))
    return f"{shard(shard_id)}{name}{TF32 if tf32 else ''}.h5"


def usable_outputs(shard_id: str, wanted: Output, precision: str) -> tuple[str, ...]:
    """Return the keys that can each give an output to a job of some `precision`, the best first."""
    if wanted.protocol and precision == "auto":
        return output(shard_id, wanted), output(shard_id, wanted, tf32=True)
    return (output(shard_id, wanted),)


def sample_list(shard_id: str) -> str:
    """Return the key of a shard's `SampleList`."""
    return f"{SAMPLE_LISTS}{shard_id}.json"


def statistics(statistics_id: str) -> str:
    """Return the key of an imported mean and covariance."""
    return f"{STATISTICS}{statistics_id}.h5"


def factor(factor_id: str) -> str:
    """Return the key of a reference's factored covariance."""
    return f"{FACTORS}{factor_id}.h5"


def manifest(digest: str) -> str:
    """Return the key of a bundle's manifest."""
    return f"{BUNDLES}{digest}.json"


def incomplete(digest: str) -> str:
    """Return the key that marks a bundle as having missing or damaged parts."""
    return f"{BUNDLES}{digest}.incomplete"


def chunk(digest: str) -> str:
    """Return the key of one chunk of a bundle."""
    return f"{CHUNKS}{digest}"


def listing(digest: str) -> str:
    """Return the key of the `Listing` of a shard whose images are on S3."""
    return f"{LISTINGS}{digest}.json"


def reference(name: str) -> str:
    """Return the key of a named reference."""
    return f"{REFERENCES}{name}.json"


def job(job_id: str) -> str:
    """Return the key of a job's record."""
    return f"{JOBS}{job_id}/job.json"


def result(job_id: str) -> str:
    """Return the key of a job's current result."""
    return f"{JOBS}{job_id}/result.json"


def labels(job_id: str) -> str:
    """Return the prefix of a job's labels."""
    return f"{JOBS}{job_id}/labels/"


def named(name_id: str) -> str:
    """Return the prefix of the labels that gave one name, whose hash is `name_id`, to any job."""
    return f"{JOB_NAMES}{name_id}/"


def local_failure(job_id: str) -> str:
    """Return the key of the `Event` that ended a job's last run in one process."""
    return f"{JOBS}{job_id}/failure.json"


def influences(job_id: str) -> str:
    """Return the key of each sample's influence on a job's metrics."""
    return f"{JOBS}{job_id}/influences.h5"


def earlier_results(job_id: str) -> str:
    """Return the prefix of a job's results that have been replaced."""
    return f"{JOBS}{job_id}/earlier/"


def faults(set_id: str) -> str:
    """Return the prefix of the faults found in an image set, which supersede its results."""
    return f"{SETS}{set_id}/faults/"


def rechecked(set_id: str) -> str:
    """Return the key that marks a set's generator as checked to load under this release."""
    return f"{SETS}{set_id}/rechecked.json"


def inspected(set_id: str) -> str:
    """Return the key that marks an image set's inputs as inspected for known faults."""
    return f"{SETS}{set_id}/inspected.json"


def report_images(job_id: str) -> str:
    """Return the key of a job's `ReportImages`."""
    return f"{JOBS}{job_id}/exhibits.json"


def released(watch: str, series: str) -> str:
    """Return the prefix of the marks on those checkpoints that a watch's `keep` has let go."""
    return f"{SERIES}{watch}/{series}/released/"


def submissions(job_id: str) -> str:
    """Return the prefix of a job's submissions, one for each round."""
    return f"{JOBS}{job_id}/submissions/"


def submission(round_: Round) -> str:
    """Return the key of a round's `Submission`."""
    return f"{submissions(round_.job)}{round_.number:06d}.json"


def events(round_: Round) -> str:
    """Return the prefix of a round's events."""
    return f"{JOBS}{round_.job}/events/{round_.number:06d}/"


def marker(round_: Round) -> str:
    """Return the key that exists for as long as a round is open."""
    return f"{OPEN}{round_.job}.{round_.number:06d}"
