import pytest

from opscope.client.comparison.module_names import common_names

PLAIN = ["embed", "blocks.0.up", "head"]


@pytest.mark.parametrize(
    "wrapped",
    [
        ["module.embed", "module.blocks.0.up", "module.head"],
        ["embed", "blocks.0._checkpoint_wrapped_module.up", "head"],
        ["base_model.model.embed", "base_model.model.blocks.0.up.base_layer", "base_model.model.head"],
    ],
)
def test_wrappers_on_either_side_need_no_mapping(wrapped):
    for names in (common_names(PLAIN, wrapped, {})[1], common_names(wrapped, PLAIN, {})[0]):
        assert [names[path] for path in wrapped] == PLAIN


def test_another_model_is_not_taken_for_a_wrapper():
    assert common_names(PLAIN, ["decoder.head", "decoder.other"], {})[1]["decoder.head"] == "decoder.head"
