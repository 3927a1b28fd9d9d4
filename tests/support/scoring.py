"""Scores a set against one reference, and expects a clean set's score or a refusal."""

import zipfile

import numpy as np
import pytest

import fidfleet
from fidfleet import BadInput
from making import named_files, pictures
from oracles import tiny_fid

SAMPLES, REFERENCE = pictures(21), pictures(30, seed=1)
FILES = named_files(SAMPLES)
GREY = SAMPLES[..., 0]


def assert_scores_as(source, clean, **options):
    result = fidfleet.score(source, reference=REFERENCE, shard_size=8, **options)
    assert result.samples.count == len(clean)
    assert result.fid == pytest.approx(tiny_fid(clean, REFERENCE), rel=1e-5)
    return result


def assert_refused(source, message, **options):
    with pytest.raises(BadInput, match=message):
        fidfleet.score(source, reference=REFERENCE, **options)


def as_rgb(grey):
    return np.repeat(grey[..., None], 3, axis=-1)


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
