import numpy as np
import pytest

from opscope.client.comparison import rows

pytestmark = pytest.mark.numpy1


@pytest.fixture
def searched(monkeypatch):
    """How many rows each search of the whole pool was for."""
    counts, nearest = [], rows._nearest
    monkeypatch.setattr(rows, "_nearest", lambda few, pool: counts.append(len(few)) or nearest(few, pool))
    return counts


def test_every_row_finds_its_partner_in_any_order():
    random = np.random.default_rng(0)
    pool, order = random.standard_normal((900, 12)), random.permutation(900)[:700]
    found = rows.match(pool[order] * 1.001, pool, tolerance=0.01)
    assert (found.partners == order).all() and found.errors.max() < 0.0011


def test_runs_of_rows_are_found_from_a_few(searched):
    pool = np.random.default_rng(0).standard_normal((20_000, 12))
    order = np.arange(20_000).reshape(100, 200)[::-1].ravel()
    assert (rows.match(pool[order], pool, tolerance=0.01).partners == order).all()
    assert sum(searched) <= 256


def test_the_search_is_given_up_when_the_matrices_differ(searched):
    own, pool = np.random.default_rng(0).standard_normal((2, 20_000, 12))
    assert rows.match(own, pool, tolerance=0.01).errors.min() > 0.01
    assert sum(searched) <= 256


def test_a_nan_on_one_side_is_a_large_error_and_masks_are_alike():
    own = rows.as_rows(np.array([[1, 2, -np.inf], [1, np.nan, 3]]), -1)
    other = rows.as_rows(np.array([[1, 2, np.finfo("float32").min], [1, 2, 3]]), -1)
    assert rows.in_order(other, own).errors.tolist() == [0, pytest.approx(1)]
