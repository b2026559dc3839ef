import os
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opscope.broker.payload import Block, split
from opscope.broker.protocol import CHUNK_BYTES
from opscope.broker.shm.segments import Mappings, Pool

SIZE = 1 << 20
LENGTHS = st.integers(0, 200) | st.integers(CHUNK_BYTES - 100, CHUNK_BYTES + 100) | st.just(3 * CHUNK_BYTES)


@given(st.lists(LENGTHS, min_size=1, max_size=5))
def test_a_block_is_the_same_written_or_in_chunks(lengths):
    parts = [bytes([number + 1]) * length for number, length in enumerate(lengths)]
    block = Block(parts)
    block.write(memory := bytearray(block.size))
    chunks = [bytes(chunk) for chunk in block.chunks()]
    assert b"".join(chunks) == memory
    assert max(map(len, chunks)) <= CHUNK_BYTES
    assert list(map(bytes, split(memoryview(memory)))) == parts


@given(st.lists(st.integers(0, 70) | st.integers(0, 2**64 - 1), max_size=30))
def test_a_lying_table_of_parts_never_reaches_past_the_block(words):
    block = memoryview(b"".join(word.to_bytes(8, "little") for word in words))
    try:
        parts = split(block)
    except ValueError as error:
        assert "table of parts" in str(error)
    else:
        assert list(map(len, parts)) == words[1 : words[0] + 1]


def test_a_segment_is_reused_only_once_nothing_made_from_it_is_left():
    pool = Pool()
    segment = pool.take(SIZE, shared=True)
    piece = pool.lend(segment, SIZE)[100:200]
    assert pool.take(SIZE, shared=True) is not segment
    del piece
    assert pool.take(SIZE, shared=True) is segment


def test_a_segment_that_a_forked_child_may_hold_is_never_reused():
    pool = Pool()
    segment = pool.take(SIZE, shared=True)
    view = pool.lend(segment, SIZE)
    os.waitpid(os.fork() or os._exit(0), 0)
    del view
    assert pool.take(SIZE, shared=True) is not segment


def test_a_lying_handle_opens_nothing(tmp_path):
    segment = Pool().take(SIZE, shared=True)
    pid, descriptor, name = segment.handle
    assert Mappings().open(1, segment.handle, SIZE) is not None
    assert Mappings().open(1, segment.handle, 10 * SIZE) is None
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(SIZE)
        for handle in [(pid, descriptor, "opscope-guess"), (pid, file.fileno(), name), (pid, 99999, name)]:
            assert Mappings().open(1, handle, SIZE) is None


def test_a_segment_cannot_be_shrunk_under_its_reader():
    segment = Pool().take(SIZE, shared=True)
    with pytest.raises(PermissionError):
        os.ftruncate(segment.handle[1], 0)


def test_a_segment_is_private_memory_where_none_can_be_shared():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE * 64, before[1]))
    try:
        segment = Pool().take(SIZE * 128, shared=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert segment.handle is None
    assert len(segment.memory) >= SIZE * 128
