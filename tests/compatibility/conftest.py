import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def release(isolated):
    """Unpacks release 0.1.0's inputs and store, and gives its answers. See write_release.py."""
    with tarfile.open(Path(__file__).with_name("release-0.1.0.tar.xz")) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("answers.json").read_text())
