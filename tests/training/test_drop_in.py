"""The torchmetrics drop-in, beside the original on the same weights."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from PIL import Image
from torchmetrics.image.fid import FrechetInceptionDistance as Original

from fidfleet.integrations.torchmetrics import FrechetInceptionDistance
from small_gan import chw


@pytest.fixture(scope="module")
def photos(cifar):
    files = sorted(cifar("test", 3).rglob("*.jpg"))
    return chw([np.asarray(Image.open(file)) for file in files])


@pytest.fixture
def make(standin_weights):
    return lambda kind=FrechetInceptionDistance, **arguments: kind(
        feature_extractor_weights_path=str(standin_weights), **arguments
    )


@pytest.mark.parametrize(
    ("normalize", "reset", "antialias"),
    [(False, True, True), (False, False, False), (True, True, False), (True, False, True)],
)
def test_it_gives_the_originals_number_after_a_reset(make, photos, normalize, reset, antialias):
    if normalize:  # not whole steps of 1/255, so that truncating and rounding differ
        photos = (photos + 0.7) / 256
    values = []
    for kind in (Original, FrechetInceptionDistance):
        metric = make(kind, normalize=normalize, reset_real_features=reset, antialias=antialias)
        metric.update(photos[:3], real=True)
        metric.update(photos[3:4], real=False)
        metric.reset()
        metric.update(photos[4::5], real=True)
        metric.update(photos[5:6], real=False)
        metric.update(imgs=photos[6::5], real=False)
        values.append(metric.compute())
    theirs, ours = values
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


def test_it_takes_the_originals_arguments_and_checkpoints(make, photos):
    theirs, ours = (inspect.signature(k).parameters for k in (Original, FrechetInceptionDistance))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]
    old, new = (torch.nn.ModuleDict({"fid": make(k)}) for k in (Original, FrechetInceptionDistance))
    old["fid"].persistent(True)
    old["fid"].update(photos[:2], real=True)
    new.load_state_dict(old.state_dict())
    assert torch.equal(new["fid"].real_features_cov_sum, old["fid"].real_features_cov_sum)
    assert not new.state_dict()


def test_it_works_in_a_collection_and_can_be_copied(make, photos):
    collection = torchmetrics.MetricCollection({"fid": make(), "tf": make(antialias=False)})
    with torch.inference_mode(), torch.autocast("cpu"):
        collection.update(photos[:3], real=True)
    clone = pickle.loads(pickle.dumps(collection.clone(prefix="val/")))
    single = make()
    single.update(photos[:3], real=True)
    for each in (collection, clone, single := copy.deepcopy(single)):
        each.update(photos[3:6], real=False)
    found = collection.compute()
    assert found["fid"] == single.compute() == clone.compute()["val/fid"] != found["tf"]


@pytest.mark.parametrize(
    ("argument", "value"),
    [("feature", 64), ("feature", torch.nn.Flatten()), ("normalize", 1), ("subset_size", 5)],
)
def test_an_argument_that_it_cannot_honour_is_refused_by_name(argument, value):
    with pytest.raises(ValueError, match=argument):
        FrechetInceptionDistance(**{argument: value})


def test_images_that_the_original_would_misread_are_refused(make):
    floats = torch.linspace(-1, 1, 384).reshape(2, 3, 8, 8)
    with pytest.raises(ValueError, match="must be uint8"):
        make().update(floats, real=True)
    with pytest.raises(ValueError, match=r"from 0 to 1, and 50% of its values are not"):
        make(normalize=True).update(floats, real=True)
    with pytest.raises(RuntimeError, match="at least two real images"), pytest.warns(UserWarning):
        make().compute()
    with pytest.raises(ValueError, match="set_dtype"):
        make().set_dtype(torch.float16)
