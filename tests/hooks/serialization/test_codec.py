import collections
import dataclasses
import math
import pathlib
import pickle
import struct

import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.hooks.serialization import codec
from opscope.hooks.serialization.codec import CodecError, decode, encode

pytestmark = pytest.mark.numpy1

NUMPY_DTYPES = sorted(
    {np.dtype(code) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"}
    | {np.dtype(name) for name in (">i4", ">f8", ">c8", "M8[ns]", "m8[D]", "U3", "S2")}
    | {np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")},
    key=str,
)
TORCH_DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.q", "torch.bits"))
    },
    key=str,
)
LAYOUTS = {
    "0-d": lambda x: x[0, 0, 0, 0, ...],
    "empty": lambda x: x[:0],
    "empty inside": lambda x: x[:, :0],
    "gaps": lambda x: x[:, ::2, 1:],
    "one element of a stride": lambda x: x.reshape(-1)[:8:8],
    "transposed": lambda x: x.swapaxes(0, 3),
    "whole": lambda x: x,
}


def round_trip(value, **options):
    """Buffers arrive read-only and at odd addresses, as ZeroMQ's frames may."""
    header, buffers = encode(value)
    return decode(header, [memoryview(b"." + bytes(buffer))[1:] for buffer in buffers], **options)


def noise(size, dtype):
    return np.random.default_rng(0).integers(0, 2 if "bool" in str(dtype) else 256, size, np.uint8)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_every_numpy_dtype_keeps_its_bits_in_every_layout(dtype):
    whole = noise(3 * 4 * 5 * 20 * dtype.itemsize, dtype).view(dtype).reshape(3, 4, 5, 20)
    for name, layout in {**LAYOUTS, "reversed": lambda x: x[::-1]}.items():
        sent = layout(whole)
        got = round_trip(sent)
        assert (type(got), got.dtype, got.shape) == (np.ndarray, dtype, sent.shape), name
        assert got.tobytes() == sent.tobytes(), name
        assert got.flags.writeable and got.flags.aligned, name


@pytest.mark.filterwarnings("ignore:Complex.* support is experimental")
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_keeps_its_bits_in_every_layout(dtype):
    size = dtype.itemsize
    raw = torch.from_numpy(noise((3, 4, 5, 20 * size), dtype))
    bits = raw.numpy().view(f"V{size}")
    for name, layout in LAYOUTS.items():
        sent = layout(raw.view(dtype))
        got = round_trip(sent)
        assert (type(got), got.dtype, got.shape) == (torch.Tensor, dtype, sent.shape), name
        assert round_trip(got, frameworks=False).tobytes() == layout(bits).tobytes(), name
        assert got.data_ptr() % 16 == 0, name


def test_fortran_order_and_channels_last_are_kept():
    assert round_trip(np.asfortranarray(np.ones((30, 40)))).flags.f_contiguous
    for shape in [(2, 3, 8, 8), (2, 1, 8, 8), (2, 3, 1, 1)]:
        sent = torch.randn(shape).to(memory_format=torch.channels_last)
        got = round_trip(sent)
        assert got.stride() == sent.stride() and torch.equal(got, sent)


def test_lazy_views_arrive_with_the_values_that_they_show():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert round_trip(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert round_trip(z.conj().imag).tolist() == [-2, 4]
    assert round_trip(torch.arange(2.0).expand(2, 2)).tolist() == [[0, 1], [0, 1]]
    assert round_trip(torch.ones(1, requires_grad=True) * 2).tolist() == [2]


def test_large_tensors_stay_out_of_the_header():
    array = np.ones(10_000)
    header, [buffer] = encode(array)
    assert len(header) < 100 and np.shares_memory(np.frombuffer(buffer), array)


def test_a_tensor_comes_as_numpy_where_its_framework_is_not_wanted():
    got = round_trip(torch.tensor([1.5], dtype=torch.bfloat16), frameworks=False)
    assert got.dtype == ml_dtypes.bfloat16 and got[0] == 1.5


@pytest.mark.parametrize(
    "value",
    [
        (1, [2, (3,)], ()),
        {1: "a", (2, 3): "b", None: 0, b"k": 1.5},
        collections.OrderedDict(b=1, a=2),
        {1, 2},
        frozenset({(1, 2)}),
        2**64,
        -(2**200),
        "lone \ud800",
        b"x" * 5000,
        bytearray(b"xy"),
        1 - 2j,
        slice(1, None, -2),
        range(3, 9, 2),
        ...,
        pathlib.Path("a/b"),
        np.float64(0.1),
        np.float16(0.1),
        np.uint64(2**64 - 1),
        np.bool_(True),
        ml_dtypes.bfloat16(1.5),
        np.dtype(">i2"),
        np.float32,
        ml_dtypes.bfloat16,
        torch.bfloat16,
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_equal_and_of_its_own_type(value):
    got = round_trip(value)
    assert got == value and type(got) is type(value) and repr(got) == repr(value)


def test_special_floats_keep_their_bits():
    for value in (-0.0, math.inf, struct.unpack("d", bytes.fromhex("010000000000f87f"))[0]):
        assert struct.pack("d", round_trip(value)) == struct.pack("d", value)


def test_named_tuples_and_dataclasses_keep_their_fields():
    @dataclasses.dataclass
    class Step:
        loss: float
        top: object

    got = round_trip(Step(0.5, torch.tensor([1.0, 3.0]).max(0)))
    values, indices = got.top
    assert (got.loss, got.top.values, got.top.indices, values, indices) == (0.5, 3, 1, 3, 1)
    assert round_trip(collections.namedtuple("Point", "x y")(1, 2)).y == 2
    assert round_trip(Step(1.0, 2)) == Step(1.0, 2)


def test_a_frozen_dataclass_stays_a_key():
    key = dataclasses.make_dataclass("Key", ["shape", "dtype"], frozen=True)((2, 3), "float16")
    assert round_trip({key: 0.5})[key] == 0.5


def test_a_tuple_with_fields_that_have_no_name_is_a_tuple():
    assert round_trip(status := pathlib.Path().stat()) == tuple(status)


def test_a_hugging_face_output_reads_by_name_key_and_position():
    generic = pytest.importorskip("transformers.utils.generic")

    @dataclasses.dataclass
    class Output(generic.ModelOutput):
        loss: object = None
        logits: object = None
        cache: object = None

    class Cache:
        def __init__(self):
            self.keys = [torch.ones(1)]

    got = round_trip(Output(logits=torch.zeros(2), cache=Cache()))
    assert got.loss is None and got.logits is got["logits"] is got[0]
    assert got.cache.keys[0].tolist() == [1]


@pytest.mark.parametrize(
    ("value", "where"),
    [
        ({"layers": [0, {"w": object()}]}, r"result\['layers'\]\[1\]\['w'\]: it is of type builtins.object"),
        ([np.array([None])], r"result\[0\]: dtype object"),
        ((torch.eye(2).to_sparse(),), r"result\[0\]: this tensor has no dense values"),
        (np.ma.masked_array([1], [True]), "would lose its mask"),
    ],
)
def test_an_error_says_where_the_value_sits(value, where):
    with pytest.raises(CodecError, match=where):
        encode(value)


def test_nesting_past_the_limit_is_refused_both_ways():
    loop = []
    loop.append(loop)
    with pytest.raises(CodecError, match="OPSCOPE_MAX_NESTING"):
        encode(loop)
    with pytest.raises(CodecError, match="OPSCOPE_MAX_NESTING"):
        decode(b"\x92\x00" * 400 + b"\x01")


@pytest.mark.parametrize(
    ("dtype", "shape", "strides", "data"),
    [
        ("float32", [2**40], None, b"1234"),
        ("float32", [-1], None, b"1234"),
        ("float32", [2], [4096], b"12345678"),
        ("float32", [2], [-4], b"12345678"),
        ("object", [1], None, b"12345678"),
        ("|O8", [1], None, b"12345678"),
        ("float32", [1], None, 7),
    ],
)
def test_a_tensor_that_lies_is_refused(dtype, shape, strides, data):
    with pytest.raises(CodecError):
        decode(msgpack.packb([codec.TENSOR, "numpy", dtype, shape, strides, data]))


def test_a_pickle_is_not_a_value():
    with pytest.raises(CodecError):
        decode(pickle.dumps(print))


keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
values = st.recursive(
    keys,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)
words = st.sampled_from(
    ["numpy", "torch", "float32", "bfloat16", "<U0", "int4", ">i4", b"1234", b"", None, -1]
)
trees = st.recursive(
    words | st.integers(0, 21),
    lambda inner: (
        st.builds(lambda tag, rest: [tag, *rest], st.integers(0, 21), st.lists(inner, max_size=5))
        | st.dictionaries(st.sampled_from(["a", "_x", "__class__"]), inner)
    ),
    max_leaves=12,
)


@given(values)
def test_any_plain_value_makes_the_round_trip(value):
    assert repr(round_trip(value)) == repr(value)


def decodes_or_is_refused(header):
    try:
        value = decode(header, [bytes(2000)])
    except CodecError:
        return
    encode(value)  # Whatever was built is plain data.


@settings(max_examples=200)
@given(trees)
def test_any_tree_decodes_or_is_refused(tree):
    decodes_or_is_refused(msgpack.packb(tree))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_header_decodes_or_is_refused(damage):
    value = {"a": np.ones(250), 2: (torch.ones(2, 2).T, np.float32(1), 2**70, slice(1), torch.int8)}
    header = bytearray(encode(value)[0])
    for position, byte in damage:
        header[position % len(header)] = byte
    decodes_or_is_refused(bytes(header))
