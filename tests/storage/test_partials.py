import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.errors import Damaged
from fidfleet_storage.formats import keys
from fidfleet_storage.moments import Moments, PackedMoments, total_moments
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.outputs import encode_partial, read_output

FEATURES = np.random.RandomState(0).standard_normal((40, 5)).astype(np.float32)
PARTIAL = Output("partial", "p")


@given(st.sets(st.integers(1, 39), max_size=8), st.sampled_from([0, 1e6]))
def test_merged_moments_equal_a_single_pass_even_far_from_the_origin(cuts, offset):
    rows = FEATURES.astype(np.float64) + offset
    total, *rest = map(Moments.of, np.split(rows, sorted(cuts)))
    for piece in rest:
        total = total.merge(piece)
    assert total.count == 40
    np.testing.assert_allclose(total.gaussian().mean, rows.mean(0), rtol=1e-12)
    np.testing.assert_allclose(total.gaussian().covariance, np.cov(FEATURES.T), atol=1e-8)


@given(st.lists(st.tuples(st.integers(1, 1500), st.booleans()), min_size=2, max_size=6))
def test_any_mixture_of_rows_and_moments_gives_the_sets_covariance(pieces):
    counts = [count for count, _ in pieces]
    rows = (np.random.RandomState(0).standard_normal((sum(counts), 3)) + 100).astype(np.float32)
    split = zip(np.split(rows, np.cumsum(counts)[:-1]), pieces, strict=True)
    total = total_moments(packed(each) if is_summed else each for each, (_, is_summed) in split)
    assert total.count == len(rows)
    np.testing.assert_allclose(total.gaussian().covariance, np.cov(rows.T), atol=1e-12)


def test_a_partial_without_a_scatter_says_so_and_still_has_moments(tmp_path):
    store, key = LocalStore(tmp_path), keys.output("s", PARTIAL)
    store.create(key, encode_partial(key, FEATURES, None, Provenance("cpu", {}, {})))
    with h5py.File(tmp_path / key) as file:
        assert (file.attrs["has_scatter"], sorted(file)) == (0, ["features", "mean"])
        np.testing.assert_allclose(file["mean"], FEATURES.astype(float).mean(0), rtol=1e-12)
    covariance = stored_covariance(store)
    np.testing.assert_allclose(covariance, np.cov(FEATURES.T), rtol=1e-12)


@pytest.fixture
def stored(tmp_path):
    store, key = LocalStore(tmp_path), keys.output("s", PARTIAL)
    provenance = Provenance("cpu", {}, {"8x8": 40})
    store.create(key, encode_partial(key, FEATURES, Moments.of(FEATURES), provenance))
    return store, tmp_path / key


def test_a_partial_is_plain_hdf5_as_the_manual_describes(stored):
    with h5py.File(stored[1]) as file:
        assert (file.attrs["fidfleet_format"], file.attrs["count"]) == (1, 40)
        np.testing.assert_array_equal(file["features"], FEATURES)
        expected = (np.cov(FEATURES.T) * 39)[np.tril_indices(5)]
        np.testing.assert_allclose(file["scatter"], expected, rtol=1e-12)
        assert all(dataset.attrs["description"] for dataset in file.values())
    covariance = stored_covariance(stored[0])
    np.testing.assert_allclose(covariance, np.cov(FEATURES.T), rtol=1e-12)


@given(st.data())
def test_any_damage_to_a_partial_is_found(stored, data):
    store, path = stored
    whole = path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    path.write_bytes(data.draw(st.sampled_from([flipped, whole[:at]])))
    with pytest.raises(Damaged):
        read_output(store, "s", PARTIAL)
    assert not path.exists()
    path.write_bytes(whole)


def test_a_partial_under_another_shards_key_is_refused(stored):
    store, path = stored
    store.create(keys.output("other", PARTIAL), path.read_bytes())
    with pytest.raises(Damaged):
        read_output(store, "other", PARTIAL)


def stored_covariance(store):
    stored = read_output(store, "s", PARTIAL)
    return (
        total_moments([stored.packed if stored.has_scatter else stored.rows]).gaussian().covariance
    )


def packed(rows):
    moments = Moments.of(rows)
    return PackedMoments(len(rows), moments.mean, moments.scatter[np.tril_indices(rows.shape[1])])
