"""MindSpore's names for ops that PyTorch calls something else."""

from opscope.hooks.frameworks.naming import Naming

ADAPTER = Naming(
    ops={
        "add_n": "add",
        "astype": "to",
        "avg_pool": "avg_pool2d",
        "batch_mat_mul": "matmul",
        "cast": "to",
        "concat": "cat",
        "conv2d_transpose": "conv_transpose2d",
        "conv3d_transpose": "conv_transpose3d",
        "dense": "linear",
        "equal": "eq",
        "expand_dims": "unsqueeze",
        "gather_d": "gather",
        "gather_elements": "gather",
        "greater": "gt",
        "greater_equal": "ge",
        "hsigmoid": "hardsigmoid",
        "hswish": "hardswish",
        "less": "lt",
        "less_equal": "le",
        "max_pool": "max_pool2d",
        "not_equal": "ne",
        "real_div": "div",
        "reduce_all": "all",
        "reduce_any": "any",
        "reduce_max": "amax",
        "reduce_mean": "mean",
        "reduce_min": "amin",
        "reduce_prod": "prod",
        "reduce_sum": "sum",
        "sparse_softmax_cross_entropy_with_logits": "cross_entropy",
        "stop_gradient": "detach",
        "strided_slice": "getitem",
        "swapaxes": "transpose",
    }
)
