"""Other ways to compute PyTorch's fused kernels: its own decompositions, and attention's math back end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel

from opscope.hooks.adapters.torch.replay_modes import PlainMode
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.families import in_any_rank
from opscope.hooks.ops.traits import plain_name

# Nearest upsampling is left out: its decomposition picks other pixels than the kernel at some scales.
_DECOMPOSED = frozenset(
    f"""
    _softmax _log_softmax logsumexp native_layer_norm native_group_norm native_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_no_training _weight_norm_interface
    gelu silu mish elu celu glu softplus hardswish hardsigmoid hardshrink softshrink hardtanh leaky_relu
    threshold _prelu_kernel log_sigmoid_forward logit logaddexp logaddexp2 xlogy special_xlog1py special_entr
    sinc lerp addcmul addcdiv heaviside copysign nan_to_num floor_divide frac ldexp mvlgamma
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward
    var var_mean std std_mean nansum linalg_vector_norm renorm dist _euclidean_dist trace cumprod
    addmv addr baddbmm linalg_cross
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler_2d
    affine_grid_generator _adaptive_avg_pool2d max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    {in_any_rank("reflection_pad{}d", "replication_pad{}d")} rot90 isin bucketize
    """.split()
)

_NOT_DERIVATIVES = frozenset(
    """
    ctc_loss fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
    fake_quantize_learnable_per_tensor_affine fake_quantize_learnable_per_channel_affine
    fused_moving_avg_obs_fake_quant nextafter max_unpool1d max_unpool2d max_unpool3d
    cholesky cholesky_ex cholesky_inverse cholesky_solve eigh eigvalsh
    """.split()  # noqa: SIM905
)
"""`ctc_loss` is right only behind a `log_softmax`, and an unpooling only if equal indices have equal values.

The last row reads one triangle of a symmetric matrix.
"""


def formulation_of(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def formulated(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH), _Decomposing():
            return function(*args, **kwargs)

    return formulated


def has_true_gradient(call: OpCall) -> bool:
    name = plain_name(call.op).removeprefix("linalg_")
    if name == "embedding":
        padding, by_frequency = call.argument(2, "padding_idx"), call.argument(5, "scale_grad_by_freq")
        return padding is None and not by_frequency and not call.changes
    if name == "embedding_bag":
        return not call.argument(5, "scale_grad_by_freq") and not call.changes
    if name == "svd":  # The further vectors of full matrices are arbitrary, and their gradient is ignored.
        rank, axes = min(call.inputs[0].shape[-2:]), call.inputs[0].ndim
        matrices = [each for each in call.grad_outputs or () if each is not None and each.ndim == axes]
        return all(min(each.shape[-2:]) == rank for each in matrices)
    return name not in _NOT_DERIVATIVES and not call.template[1].get("hermitian")


class _Decomposing(PlainMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in _DECOMPOSED and func in decomposition_table:
            with _Primitives():
                if (result := decomposition_table[func](*args, **kwargs)) is not NotImplemented:
                    return result
        return func(*args, **kwargs)


class _Primitives(PlainMode):
    """Calling a primitive through the dispatcher would import the compiler."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (func.prim_impl if func.namespace == "prims" else func)(*args, **kwargs or {})
