import tempfile
import weakref

import numpy as np
import pytest

from opscope.hooks.auditing.saved_inputs import SavedInputs


def block(number):
    return np.full((16, 16), number, np.float32)


def test_inputs_past_the_budget_leave_memory_and_come_back_in_their_layout():
    saved_inputs = SavedInputs(budget=2 * block(0).nbytes)
    arrays = [np.random.default_rng(n).random((4, 8, 8), np.float32) for n in range(5)]
    saved = [saved_inputs.keep(n, array.transpose(2, 0, 1)) for n, array in enumerate(arrays)]
    copies, alive = [array.copy() for array in arrays], [weakref.ref(array) for array in arrays]
    del arrays
    assert [ref() is not None for ref in alive] == [False, False, False, True, True]
    for kept, copy in zip(saved, copies, strict=True):
        np.testing.assert_array_equal(saved_inputs.read(kept), copy.transpose(2, 0, 1))
        assert saved_inputs.read(kept).strides == copy.transpose(2, 0, 1).strides
    saved_inputs.close()


def test_a_tensor_is_kept_until_its_last_op_is_done():
    saved_inputs = SavedInputs(budget=0)
    first, second = saved_inputs.keep("same", block(1)), saved_inputs.keep("same", block(1).T)
    saved_inputs.drop(first)
    assert (saved_inputs.read(second) == 1).all()
    saved_inputs.close()


def test_later_steps_reuse_the_room_on_disk():
    saved_inputs = SavedInputs(budget=0)
    lasting = saved_inputs.keep("lasting", block(-1))
    for step in range(10):
        kept = saved_inputs.keep(step, block(step))
        assert (saved_inputs.read(kept) == step).all()
        saved_inputs.drop(kept)
    assert saved_inputs._file.seek(0, 2) == 2 * block(0).nbytes
    assert (saved_inputs.read(lasting) == -1).all()
    saved_inputs.close()


def test_a_disk_that_takes_nothing_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    saved_inputs = SavedInputs(budget=0)
    with pytest.raises(OSError, match=r"no room in .*missing"):
        saved_inputs.read(saved_inputs.keep(0, block(0)))
