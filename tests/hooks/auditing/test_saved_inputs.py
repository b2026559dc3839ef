import tempfile
import weakref

import numpy as np
import pytest

from opscope.hooks.auditing.saved_inputs import Waiting


def block(number):
    return np.full((16, 16), number, np.float32)


def test_inputs_past_the_budget_leave_memory_and_come_back_in_their_layout():
    waiting = Waiting(budget=2 * block(0).nbytes)
    arrays = [np.random.default_rng(n).random((4, 8, 8), np.float32) for n in range(5)]
    tickets = [waiting.keep(n, array.transpose(2, 0, 1)) for n, array in enumerate(arrays)]
    copies, alive = [array.copy() for array in arrays], [weakref.ref(array) for array in arrays]
    del arrays
    assert [ref() is not None for ref in alive] == [False, False, False, True, True]
    for ticket, copy in zip(tickets, copies, strict=True):
        np.testing.assert_array_equal(waiting.read(ticket), copy.transpose(2, 0, 1))
        assert waiting.read(ticket).strides == copy.transpose(2, 0, 1).strides
    waiting.close()


def test_a_tensor_is_kept_until_its_last_op_is_done():
    waiting = Waiting(budget=0)
    first, second = waiting.keep("same", block(1)), waiting.keep("same", block(1).T)
    waiting.drop(first)
    assert (waiting.read(second) == 1).all()
    waiting.close()


def test_later_steps_reuse_the_room_on_disk():
    waiting = Waiting(budget=0)
    lasting = waiting.keep("lasting", block(-1))
    for step in range(10):
        ticket = waiting.keep(step, block(step))
        assert (waiting.read(ticket) == step).all()
        waiting.drop(ticket)
    assert waiting._file.seek(0, 2) == 2 * block(0).nbytes
    assert (waiting.read(lasting) == -1).all()
    waiting.close()


def test_a_disk_that_takes_nothing_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    waiting = Waiting(budget=0)
    with pytest.raises(OSError, match="missing; set TMPDIR"):
        waiting.read(waiting.keep(0, block(0)))
