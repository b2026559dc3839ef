import pytest

from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import TABLE, Traits, traits_of


def test_a_name_that_ends_like_another_does_not_get_its_row():
    assert traits_of("inv").jump and not traits_of("erfinv").jump
    assert traits_of("sum").reduction and not traits_of("einsum").reduction
    assert traits_of("upsample_act") == Traits()


def test_in_place_and_foreach_forms_share_a_row():
    assert traits_of("_foreach_add_") == traits_of("add_") == traits_of("add") != Traits()


def test_every_name_is_an_op_of_some_framework():
    import numpy
    import torch

    spaces = numpy, torch, torch.Tensor, torch.nn.functional, torch.nn.init, torch.linalg, torch.special
    names = {name.strip("_") for space in (*spaces, torch.fft) for name in dir(space)}
    names |= {op.partition("::")[2].split(".")[0].strip("_") for op in torch._C._dispatch_get_all_op_names()}
    of_vendors = {"npu", "mlu"}
    of_mindspore = {"flash_attention_score", "max_pool_with_argmax", "softmax_cross_entropy_with_logits"}
    assert TABLE.keys() - names <= of_vendors | of_mindspore | {"cast", "standard_normal"}


@pytest.mark.parametrize(
    ("function", "custom"), [("mine.gather", False), ("torch.ops.mine.gather", False), ("torch.sum", True)]
)
def test_a_users_op_has_no_row_whatever_it_is_called(function, custom):
    call = OpCall("torch", "gather", function, ((), {}), [], custom=custom)
    assert adapter("torch", Replayer).traits(call) == Traits()
