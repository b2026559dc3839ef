"""Families of ops, by their exact names in PyTorch and NumPy. `traits.py` says what is special about each."""

from __future__ import annotations


def in_any_rank(*patterns: str) -> str:
    """`conv1d conv2d conv3d` for `conv{}d`."""
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


# Ops whose results are copies of their inputs' elements.
VIEWS = f"""
    view view_as unsafe_view reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand_dims
    transpose permute t T mT H mH adjoint swapaxes swapdims movedim moveaxis narrow select slice split
    split_with_sizes tensor_split chunk unsafe_chunk unsafe_split hsplit vsplit dsplit unbind unstack
    contiguous clone detach alias data positive cpu cuda npu mlu xpu pin_memory real imag conj conj_physical
    resolve_conj resolve_neg view_as_real view_as_complex {in_any_rank("atleast_{}d")} diagonal
    alias_copy view_copy t_copy transpose_copy permute_copy squeeze_copy unsqueeze_copy narrow_copy
    diagonal_copy unbind_copy split_with_sizes_copy
"""
JOINS = "cat concat concatenate stack hstack vstack dstack column_stack row_stack"
REARRANGEMENTS = f"""
    {JOINS} flip fliplr flipud roll rot90 fftshift ifftshift tril triu diag diagflat diag_embed block_diag
    pixel_shuffle pixel_unshuffle channel_shuffle select_scatter slice_scatter diagonal_scatter
    {in_any_rank("max_unpool{}d")} one_hot zero zeros zeros_like new_zeros ones ones_like new_ones eye
    neg negative abs absolute sign floor ceil trunc fix relu
"""
CLAMPS = "clamp clamp_min clamp_max clip maximum minimum nan_to_num"
GATHERS = f"""
    getitem index index_select gather take take_along_dim take_along_axis embedding expand expand_as
    expand_copy broadcast_to broadcast_tensors broadcast_arrays repeat repeat_interleave tile pad
    constant_pad_nd unfold unfold_copy meshgrid cartesian_prod combinations masked_select masked_fill
    masked_scatter index_fill index_copy where fill full full_like new_full fmax fmin copysign complex
    nextafter {CLAMPS}
"""
CASTS = "to to_copy type type_as astype cast half bfloat16 float double int long short char byte copy setitem"
CONSTRUCTORS = "tensor as_tensor asarray new_tensor scalar_tensor"

# Ops that work element by element.
SUBTRACTIONS = "sub subtract rsub"
DIVISIONS = "div divide true_divide"
UPDATES = "addcmul addcdiv lerp"
LOGARITHMS = "log log2 log10"
COMPARISONS = "eq ne lt le gt ge"
FUNCTIONS = f"""
    add {SUBTRACTIONS} mul multiply {DIVISIONS} pow float_power square sqrt rsqrt reciprocal exp exp2 expm1
    {LOGARITHMS} log1p sin cos tan sinh cosh asin acos atan atan2 asinh acosh atanh arcsin arccos arctan
    arctan2 arcsinh arccosh arctanh erf erfc erfinv hypot round frac fmod remainder floor_divide deg2rad
    rad2deg ldexp leaky_relu relu6 hardtanh threshold hardshrink softshrink {COMPARISONS}
"""
"""Each is one function of its arguments, which a math library computes to within a few ulps."""
SPECIAL_FUNCTIONS = """
    lgamma gammaln digamma psi polygamma zeta igamma igammac gammainc gammaincc i0 i0e i1 i1e erfcx ndtri entr
"""
ACTIVATIONS = """
    gelu silu mish elu selu celu softplus sigmoid expit tanh logsigmoid log_sigmoid tanhshrink hardswish
    hardsigmoid ndtr log_ndtr logaddexp logaddexp2
"""
FORMULAS = f"{UPDATES} {ACTIVATIONS} logit xlogy xlog1py softsign sinc"
"""A kernel may compute these in several steps, and round after each."""

# Ops whose results are sums of products of their inputs' elements.
SUMS = "sum nansum cumsum sum_to_size trace"
AVERAGE_POOLS = in_any_rank("avg_pool{}d", "adaptive_avg_pool{}d")
MEANS = f"mean nanmean {AVERAGE_POOLS}"
SCATTERED_SUMS = "index_add scatter_add scatter index_put put fold"
MATMULS = "linear matmul mm bmm addmm baddbmm"
PRODUCTS = f"{MATMULS} mv addmv addbmm einsum tensordot inner dot vdot vecdot grouped_mm"
CONVOLUTIONS = f"{in_any_rank('conv{}d', 'conv_transpose{}d')} convolution"

# Ops of several stages.
SOFTMAXES = "softmax log_softmax safe_softmax masked_softmax"
CROSS_ENTROPIES = """
    cross_entropy cross_entropy_loss linear_cross_entropy binary_cross_entropy
    binary_cross_entropy_with_logits softmax_cross_entropy_with_logits
"""
LOG_LOSSES = f"{CROSS_ENTROPIES} soft_margin_loss multilabel_soft_margin_loss ctc_loss"
LOSSES = f"""
    {LOG_LOSSES} nll_loss gaussian_nll_loss poisson_nll_loss kl_div mse_loss l1_loss smooth_l1_loss huber_loss
    cosine_embedding_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss multilabel_margin_loss
    triplet_margin_loss
"""
ATTENTIONS = """
    scaled_dot_product_attention scaled_dot_product_attention_math scaled_dot_product_flash_attention
    scaled_dot_product_flash_attention_for_cpu scaled_dot_product_efficient_attention
    scaled_dot_product_cudnn_attention native_multi_head_attention multi_head_attention_forward
    flash_attention_score
"""
RECURRENT = "lstm gru rnn_tanh rnn_relu"
CELLS = "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
NATIVE_BATCH_NORMS = """
    native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training cudnn_batch_norm
    miopen_batch_norm batch_norm_with_update
"""
BATCH_NORMS = f"""
    batch_norm batch_norm_stats batch_norm_elemt batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts {NATIVE_BATCH_NORMS}
"""
LAYER_NORMS = "layer_norm native_layer_norm"
NORMS = """
    norm vector_norm matrix_norm frobenius_norm linalg_norm linalg_vector_norm std std_mean dist cdist pdist
    pairwise_distance
"""
GRID_SAMPLES = "grid_sample grid_sampler grid_sampler_2d grid_sampler_3d"
INTERPOLATIONS = """
    interpolate upsample upsample_linear1d upsample_bilinear upsample_bilinear2d upsample_bilinear2d_aa
    upsample_bicubic2d upsample_bicubic2d_aa upsample_trilinear3d
"""
NEAREST = f"upsample_nearest {in_any_rank('upsample_nearest{}d', 'upsample_nearest_exact{}d')}"
FUSED_OPTIMIZERS = "fused_adam fused_adamw fused_adagrad fused_sgd"
SOLVERS = """
    inv inv_ex inverse pinv pinverse tensorinv solve solve_ex solve_triangular triangular_solve tensorsolve
    lu_solve ldl_solve cholesky cholesky_ex cholesky_solve cholesky_inverse det logdet slogdet svd svdvals
    linalg_svd eig eigh linalg_eigh qr linalg_qr
"""

# Ops that pick among elements.
EXTREMES = "max min amax amin aminmax argmax argmin median nanmedian mode cummax cummin sort argsort"
MAX_POOLS = in_any_rank(
    *(f"{kind}max_pool{{}}d{suffix}" for kind in ("", "adaptive_") for suffix in ("", "_with_indices"))
)
MAX_POOLS += """
    fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d
    fractional_max_pool3d_with_indices max_pool_with_argmax
"""

# Ops whose results do not follow from their inputs.
DRAWS = """
    rand rand_like randn randn_like randint randint_like randperm bernoulli multinomial normal uniform random
    poisson exponential geometric cauchy log_normal standard_normal trunc_normal kaiming_normal
    kaiming_uniform xavier_normal xavier_uniform orthogonal gumbel_softmax
"""
DROPOUTS = f"""
    dropout {in_any_rank("dropout{}d")} alpha_dropout feature_dropout feature_alpha_dropout native_dropout
    fused_dropout rrelu
"""
ALLOCATIONS = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as"
