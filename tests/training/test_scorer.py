"""`Scorer` gives the result of `score`, batch by batch, and does nothing twice."""

import copy
import gc
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fidfleet
import standins
from fidfleet import BadInput, Scorer
from making import pictures
from oracles import tiny_features, tiny_fid
from small_gan import REFERENCE, chw, quantised

IMAGES = pictures(150)


def fed(scorer, images, real=False, size=32):
    for batch in chw(images).split(size):
        scorer.update(batch, real=real)
    return scorer


@settings(max_examples=10)
@given(cuts=st.lists(st.integers(0, 150), max_size=6), shard=st.integers(20, 200))
def test_the_score_does_not_depend_on_the_batches(cuts, shard):
    scorer = Scorer(REFERENCE, shard_size=shard)
    for batch in chw(IMAGES).tensor_split(sorted(cuts)):
        scorer.update(batch)
    assert scorer.compute().fid == pytest.approx(tiny_fid(IMAGES, REFERENCE), rel=1e-5)


def test_every_metric_is_that_of_score(standin_weights):
    names = "sfid,is,is-adm,kid,precision,recall,density,coverage,copies,mind"
    options = dict(protocol="tensorflow", weights=standin_weights, metrics=names)
    scorer = fed(fed(Scorer(**options), IMAGES[:10], size=3), REFERENCE[:6], real=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = scorer.compute()
    expected = fidfleet.score(IMAGES[:10], reference=REFERENCE[:6], **options)
    assert result.flat_dict() == pytest.approx(expected.flat_dict(), rel=1e-5)


@pytest.fixture
def network_use(monkeypatch):
    use, load = dict(loads=0, images=0), standins.load_tiny

    def counting(*arguments):
        network = load(*arguments)
        use["loads"] += 1

        def forward(images):
            use["images"] += len(images)
            return network(images)

        return forward

    monkeypatch.setattr(standins, "load_tiny", counting)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return use


@pytest.mark.parametrize("kind", ["folder", "iterator", "updates", "updates every time"])
@pytest.mark.parametrize("keep", [True, False])
def test_a_second_evaluation_loads_no_network_and_extracts_no_reference(
    kind, keep, real, network_use
):
    reference = {"folder": real, "iterator": iter([REFERENCE])}.get(kind)
    scorer = Scorer(reference, keep_features=keep)
    if reference is None:
        fed(scorer, REFERENCE, real=True)
    first = fed(scorer, IMAGES[:40]).compute()
    assert network_use["loads"] == 1
    network_use.update(loads=0, images=0)
    scorer.reset()
    if kind == "updates every time":
        fed(scorer, REFERENCE[::-1], real=True, size=7)
    second = fed(scorer, IMAGES[40:]).compute()
    assert network_use == dict(loads=0, images=110)
    assert second.fid == pytest.approx(tiny_fid(IMAGES[40:], REFERENCE), rel=1e-5)
    assert (second.shards.computed, second.shards.reused) == (1, 1)
    assert second.reference == first.reference


def test_more_images_can_follow_a_result_on_either_side(real):
    scorer = fed(Scorer(real), IMAGES[:20])
    assert scorer.compute().job == scorer.compute().job
    result = fed(fed(scorer, IMAGES[20:50]), IMAGES[50:70], real=True).compute()
    expected = tiny_fid(IMAGES[:50], [*REFERENCE, *IMAGES[50:70]])
    assert (result.fid, result.reference.count) == (pytest.approx(expected, rel=1e-5), 50)


def test_a_named_reference_and_statistics(real, shown):
    shown(f"reference add celeba {real}")
    features = tiny_features(REFERENCE)
    np.savez("stats.npz", mu=features.mean(0), sigma=np.cov(features.T))
    for reference in ("celeba", "stats.npz"):
        scorer = fed(Scorer(reference, protocol="tiny"), IMAGES)
        assert scorer.compute().fid == pytest.approx(tiny_fid(IMAGES, REFERENCE), rel=1e-5)
    with pytest.raises(BadInput, match="real=True cannot add"):
        fed(scorer, REFERENCE, real=True).compute()


def test_floats_may_have_gradients_overshoot_and_be_overwritten():
    floats = torch.randn(150, 3, 8, 8, generator=torch.Generator().manual_seed(0)).tanh() * 1.1
    scorer, buffer = Scorer(REFERENCE), torch.empty(10, 3, 8, 8)
    for batch in floats.split(10):
        scorer.update(buffer.copy_(batch).requires_grad_())
        buffer = buffer.detach()
    assert scorer.compute().fid == pytest.approx(tiny_fid(quantised(floats), REFERENCE), rel=1e-5)


def test_a_refused_batch_or_an_early_compute_loses_nothing():
    scorer = fed(Scorer(), IMAGES[:20])
    with pytest.raises(BadInput, match="NaN"):
        scorer.update(torch.full((2, 3, 8, 8), torch.nan))
    with pytest.raises(BadInput, match=r"are none. Call update\(images, real=True\)"):
        scorer.compute()
    result = fed(scorer, REFERENCE, real=True).compute()
    assert result.fid == pytest.approx(tiny_fid(IMAGES[:20], REFERENCE), rel=1e-5)
    scorer.reset()
    with pytest.raises(BadInput, match=r"are none. Call update\(images\)"):
        scorer.compute()


def test_a_bad_reference_is_refused_at_the_first_batch():
    with pytest.raises(BadInput, match="nowhere does not exist"):
        Scorer("nowhere").update(chw(IMAGES))
    with pytest.raises(BadInput, match="Did you mean 'metrics'"):
        Scorer(REFERENCE, metric="kid")


def test_it_needs_no_store_and_leaves_no_files(monkeypatch):
    monkeypatch.delenv("FIDFLEET_STORE")
    Path("unusable").touch()
    monkeypatch.setenv("XDG_DATA_HOME", os.path.abspath("unusable"))
    scorer = fed(Scorer(REFERENCE), IMAGES)
    result = scorer.compute()
    assert result.fid == pytest.approx(tiny_fid(IMAGES, REFERENCE), rel=1e-5)
    assert "was not recorded" in result.notes[-1]
    del scorer
    gc.collect()
    assert not list(Path("cache").glob("scratch-*"))


def test_a_model_that_holds_one_can_be_copied_and_saved():
    holder = torch.nn.Linear(1, 1)
    holder.scorer = Scorer(REFERENCE)
    for _ in range(2):  # before it is used, and after
        for duplicate in (copy.deepcopy(holder), pickle.loads(pickle.dumps(holder))):
            result = fed(duplicate.scorer, IMAGES[:20]).compute()
            assert result.fid == pytest.approx(tiny_fid(IMAGES[:20], REFERENCE), rel=1e-5)
        fed(holder.scorer, IMAGES).compute()
        holder.scorer.reset()


def test_the_flat_dict_has_plain_floats_for_every_protocol():
    result = fed(Scorer(REFERENCE, protocol="tiny,tiny-other"), IMAGES).compute()
    fid, flat = result.metrics["fid"], result.flat_dict("eval/")
    assert {type(value) for value in flat.values()} == {float}
    assert [flat[f"eval/fid{end}"] for end in ("", "_stderr", "_low", "_high")] == [
        fid.value,
        fid.stderr,
        *fid.interval,
    ]
    assert flat["eval/tiny-other/fid"] == result.other_protocols[0].metrics["fid"].value


def test_new_real_images_after_a_reset_are_added_with_a_note_or_replace_the_old():
    scorer = fed(fed(Scorer(), IMAGES[:20]), REFERENCE[:10], real=True)
    scorer.compute()
    for real, count in ((False, 30), (True, 20)):
        scorer.reset(real=real)
        result = fed(fed(scorer, IMAGES[:20]), REFERENCE[10:], real=True).compute()
        assert result.fid == pytest.approx(tiny_fid(IMAGES[:20], REFERENCE[-count:]), rel=1e-5)
        assert any("grown by 20" in note for note in result.notes) != real


@pytest.mark.parametrize("is_given", [True, False])
def test_it_goes_on_after_gc_has_emptied_the_store(is_given, shown):
    dataset = torch.utils.data.TensorDataset(chw(REFERENCE))
    scorer = Scorer(dataset) if is_given else fed(Scorer(), REFERENCE, real=True)
    fed(scorer, IMAGES[:20]).compute()
    scorer.reset()
    shown("gc --older-than 0 --delete --include-live")
    assert not list(Path("store/v1/shards").glob("*/*"))
    assert fed(scorer, IMAGES).compute().fid == pytest.approx(tiny_fid(IMAGES, REFERENCE), rel=1e-5)
