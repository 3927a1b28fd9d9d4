import os

import pytest

import fidfleet


@pytest.fixture
def job(real):
    """The arguments of a job with four shards of samples, of one batch each."""

    def arguments(*more, n=40, shift=0.0):
        text = f"score --generator scripted:load -n {n} --option shift={shift} --json"
        return [*text.split(), "--shard-size", 10, "--batch-size", 10, "--reference", real, *more]

    return arguments


@pytest.fixture
def undisturbed(real):
    """What the same job gives in one process, in a store of its own."""

    def expected(n=40, shift=0.0, tolerance=1e-9):
        assert "SCRIPT" not in os.environ
        result = fidfleet.score(
            generator="scripted:load",
            n=n,
            options={"shift": shift},
            reference=real,
            shard_size=10,
            batch_size=10,
            progress=False,
        )
        return pytest.approx(result.fid, rel=tolerance)

    return expected
