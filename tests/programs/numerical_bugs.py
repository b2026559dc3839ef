"""Small programs with one numerical bug each, on the line marked with the finding that it deserves."""

import torch
import torch.nn.functional as F

INF = float("inf")


def weights(*shape, dtype=torch.float32):
    return (torch.randn(*shape) / shape[-1] ** 0.5).to(dtype).requires_grad_()


def square_overflows_and_vanishes():
    x = torch.randn(4, 32).half()
    x[0, 3] = 400
    squares = x * x  # nonfinite forward
    return x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-3)


def scores_overflow():
    q = (torch.randn(8, 64) * 40).half()
    scores = q @ q.T  # nonfinite forward
    return torch.softmax(scores / 8, -1) @ q


def softmax_without_its_maximum():
    logits = (torch.randn(8, 32) * 6).half()
    powers = logits.exp()  # nonfinite forward
    return powers / powers.sum(-1, keepdim=True)


def total_overflows_and_divides():
    sizes = (torch.rand(4096) * 60).half()
    total = sizes.sum()  # nonfinite forward
    return sizes / total


def overflow_is_clamped():
    x, w = (torch.randn(8, 64) * 300).half(), (torch.randn(16, 64) * 20).half()
    hidden = F.linear(x, w)  # nonfinite forward
    return F.layer_norm(hidden.clamp(-64504, 64504).float(), (16,))


def row_is_wholly_masked():
    w = weights(6, 6)
    scores = w.masked_fill(torch.ones(6, 6, dtype=torch.bool).triu(), -INF)
    shares = torch.softmax(scores, -1)  # nonfinite forward
    (shares @ w)[1:].sum().backward()


def mask_is_multiplied():
    keep = torch.ones(6, 6).tril()
    mask = (1 - keep) * -INF  # nonfinite forward
    return torch.softmax(torch.randn(6, 6) + mask, -1)


def mask_overflows_in_a_cast():
    mask = torch.zeros(4, 6)
    mask[2] = -1e9
    narrow = mask.half()  # nonfinite forward
    return torch.softmax(torch.randn(4, 6).half() + narrow, -1)


def target_is_masked():
    logits = torch.randn(4, 6).masked_fill(torch.arange(6) == 2, -INF)
    return F.cross_entropy(logits, torch.arange(4))  # nonfinite forward


def nan_only_steers_a_choice():
    logits = torch.randn(4, 6).sqrt()  # nonfinite forward
    return logits.argmax(-1)


def nan_is_returned_and_also_dropped():
    roots = torch.tensor([[4.0, 9.0], [-1.0, 1.0]]).sqrt()  # nonfinite forward
    return roots[0].sum(), roots


def epsilon_vanishes():
    x = torch.randn(4, 8).half()
    x[1] = 0
    return F.normalize(x, dim=-1, eps=1e-12) * 2  # nonfinite forward


def guarded_logarithm():
    w = weights(8, 8)
    energy = w.abs() * (torch.rand(8, 8) > 0.3)
    logged = energy.log()  # nonfinite backward
    torch.where(energy > 0, logged, 0).sum().backward()


def distance_to_itself():
    points = weights(6, 3)
    squares = (points[:, None] - points[None]).pow(2).sum(-1)
    distances = squares.sqrt()  # nonfinite backward
    distances.mean().backward()


def angle_of_equal_vectors():
    cosines = weights(4, 4) * 0 + torch.eye(4)
    angles = cosines.acos()  # nonfinite backward
    angles.sum().backward()


def gradient_overflows_without_a_scaler():
    w = weights(16, 16, dtype=torch.float16)
    hidden = F.linear((torch.randn(64, 16) * 50).half(), w)  # nonfinite backward
    (hidden.float().sum() * 1000).backward()


def positions_are_cast():
    positions = torch.arange(2048, 2112).to(torch.bfloat16)  # lossy forward
    return torch.outer(positions.float(), torch.rand(8)).cos()


def positions_are_counted_narrowly():
    positions = torch.arange(600, dtype=torch.bfloat16)  # lossy forward
    return positions.float() / 600


def positions_are_offset():
    positions = torch.arange(64).bfloat16()
    return positions + 1024  # lossy forward


def positions_are_summed():
    present = torch.ones(2, 600, dtype=torch.bfloat16)
    return present.cumsum(-1)  # lossy forward


def timestamps_are_cast():
    seconds = 1.7e9 + torch.rand(200, dtype=torch.float64) * 500
    narrow = seconds.float()  # lossy forward
    return narrow - narrow.min()


def angles_are_too_coarse():
    positions = torch.arange(256).bfloat16()
    angles = torch.outer(positions, torch.rand(16).bfloat16())  # lossy forward
    return torch.cat([angles, angles], -1).cos()


def frequencies_are_cast_with_the_model():
    frequencies = (10000 ** -torch.linspace(0, 1, 32)).bfloat16()  # lossy forward
    angles = torch.outer(torch.arange(4096).float(), frequencies.float())
    return angles.cos(), angles.sin()


def position_bias_is_cast():
    slopes = 2 ** -torch.arange(1.0, 5)
    bias = (slopes[:, None] * torch.arange(2048)).bfloat16()  # lossy forward
    return torch.softmax(torch.randn(4, 2048).bfloat16() + bias, -1)


def noise_schedule_is_cast():
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).bfloat16()  # lossy forward
    return kept.cumprod(0)


def ids_are_promoted():
    ids = torch.arange(3000, 3064)[:, None]
    return torch.cat([torch.randn(64, 4).bfloat16(), ids], 1)  # lossy forward


def weights_never_decay():
    w = torch.randn(16, 16).bfloat16()
    for _ in range(10):
        w.mul_(1 - 1e-4)  # lossy forward
    return w


def image_is_not_scaled_to_bytes():
    return torch.rand(16, 16).to(torch.uint8)  # lossy forward


def grid_misses_its_pixels():
    image, grid = torch.randn(1, 2, 4, 600).bfloat16(), (torch.rand(1, 8, 8, 2) * 2 - 1).bfloat16()
    return F.grid_sample(image, grid, align_corners=False)  # wrong forward


def variance_cancels():
    x = torch.randn(32, 64) * 0.01 + 100
    variance = x.pow(2).mean(-1) - x.mean(-1).pow(2)  # lossy forward
    return (x - x.mean(-1, keepdim=True)) / (variance.abs()[:, None] + 1e-5).sqrt()


def decay_becomes_one():
    decay = (1 - torch.logspace(-5, -3, 32)).bfloat16()  # lossy forward
    return decay.float().cumprod(0)


def cast_flushes():
    small = (torch.randn(256) * 1e-8).half()  # lossy forward
    return small.float() * 1e8


def second_moment_underflows():
    gradient = (torch.randn(256) * 5e-5).half()
    moment = gradient * gradient  # lossy forward
    return gradient / (moment.sqrt() + 1e-4)


def gradient_underflows():
    w = weights(16, 16, dtype=torch.float16)
    wide = (w * 2).float()  # lossy backward
    (wide.pow(2).mean() * 1e-6).backward()


def likelihood_underflows():
    likelihood = torch.rand(4, 400).prod(-1)  # lossy forward
    return likelihood / (likelihood.sum() + 1e-30)


def update_is_absorbed():
    w = torch.randn(16, 16).bfloat16().requires_grad_()
    w.pow(2).mean().backward()
    torch.optim.SGD([w], lr=0.01).step()  # lossy forward


def total_stalls():
    total = torch.tensor(200.0).bfloat16()
    for loss in (torch.rand(20) / 3).bfloat16():
        total = total + loss  # lossy forward
    return total


def counter_stalls():
    steps = torch.full((), 250, dtype=torch.bfloat16)
    for _ in range(20):
        steps += 1  # lossy forward
    return steps


def rate_vanishes_beside_one():
    growth = 1 + torch.rand(16) * 1e-8  # lossy forward
    return growth.log() * 1e8


def pixels_wrap():
    a, b = torch.randint(256, (2, 8, 8), dtype=torch.uint8)
    return (a - b).float().abs().mean()  # lossy forward


def ids_wrap():
    return torch.randint(50_000, (64,)).to(torch.int16)  # lossy forward


def pool_sums_narrowly():
    clip = torch.rand(1, 2, 16, 32, 32).bfloat16()
    return F.adaptive_avg_pool3d(clip, 2)  # wrong forward


def embedding_gradient_sums_narrowly():
    table = weights(4, 16, dtype=torch.bfloat16)
    rows = F.embedding(torch.zeros(2000, dtype=torch.long), table)  # wrong backward
    (rows.float() * torch.rand(2000, 16)).sum().backward()
