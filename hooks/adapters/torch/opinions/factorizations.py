"""Reads the results of PyTorch's matrix factorizations as the equations that they must satisfy."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from opscope.hooks.frameworks.opinions import Factorization, Structure
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import plain_name


def factorization_of(call: OpCall, got: Results) -> Factorization | None:
    name = plain_name(call.op).removeprefix("linalg_").removesuffix("_ex").removesuffix("_with_info")
    read = _READERS.get(name)
    outputs = [output for output in got.outputs if output is not None]
    return read(call, call.inputs[0], outputs) if read else None


def _lu(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    if "linalg" not in call.function:
        return _packed_lu(call, matrix, outputs)
    return _unpacked_lu(call, matrix, *outputs)


def _packed_lu(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    packed, pivots = outputs[:2]
    if not ((pivots >= 1) & (pivots <= matrix.shape[-2])).all():
        return _impossible("the pivots", pivots)
    factors = torch.lu_unpack(torch.tensor(packed), torch.tensor(pivots))
    return _unpacked_lu(call, matrix, *(factor.numpy() for factor in factors))


def _unpacked_lu(call: OpCall, matrix: Array, *factors: Array) -> Factorization:
    permutation, lower, upper = factors
    structures = [("L", lower, Structure.UNIT_LOWER), ("U", upper, Structure.UPPER)]
    if not call.argument(1, "pivot", True):
        return Factorization("A = L U", [matrix], [lower, upper], structures, grows=True)
    structures += [("P", permutation, Structure.PERMUTATION), ("L", lower, Structure.BOUNDED)]
    return Factorization("A = P L U", [matrix], factors, structures, grows=True)


def _qr(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    q, r = outputs
    upper = "R", r, Structure.UPPER
    if not q.size:
        return Factorization("AᴴA = RᴴR", [_adjoint(matrix), matrix], [_adjoint(r), r], [upper])
    return Factorization("A = Q R", [matrix], [q, r], [("Q", q, Structure.ORTHONORMAL), upper])


def _geqrf(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    packed, scales = outputs
    rank = scales.shape[-1]
    q = torch.linalg.householder_product(torch.tensor(packed[..., :rank]), torch.tensor(scales))
    return _qr(call, matrix, [q.numpy(), np.triu(packed[..., :rank, :])])


def _svd(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization | None:
    if not call.argument(2, "compute_uv", True):
        return None
    u, values, v = outputs
    v, rank = _adjoint(v) if "linalg" in call.function else v, values.shape[-1]
    structures = [
        ("U", u, Structure.ORTHONORMAL),
        ("S", values, Structure.DESCENDING),
        ("V", v, Structure.ORTHONORMAL),
    ]
    scaled = u[..., :rank] * values[..., None, :]
    return Factorization("A = U S Vᴴ", [matrix], [scaled, _adjoint(v[..., :rank])], structures)


def _eigh(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    values, vectors = outputs
    matrix = _hermitian(matrix if call.argument(1, "UPLO", "L").upper() == "L" else _adjoint(matrix))
    structures = [("V", vectors, Structure.ORTHONORMAL), ("w", values, Structure.ASCENDING)]
    return Factorization(
        "A = V w Vᴴ", [matrix], [vectors * values[..., None, :], _adjoint(vectors)], structures
    )


def _eig(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    values, vectors = outputs
    structures = [("V", vectors, Structure.UNIT_COLUMNS)]
    return Factorization("A V = V w", [matrix, vectors], [vectors * values[..., None, :]], structures)


def _eigvals(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    """Each eigenvalue is set against the nearest true one, in units of that one's condition number."""
    true, vectors = np.linalg.eig(matrix)
    conditions = np.linalg.norm(np.linalg.pinv(vectors, 0), axis=-1)
    distances = np.abs(outputs[0][..., None, :] - true[..., :, None]) / conditions[..., :, None]
    errors = np.maximum(distances.min(-1), distances.min(-2))
    return Factorization(
        "det(A - w I) = 0", [matrix], [matrix + errors[..., None] * np.eye(matrix.shape[-1])]
    )


def _ldl(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization:
    packed, pivots = outputs[:2]
    if not ((pivots != 0) & (np.abs(pivots) <= matrix.shape[-1])).all():
        return _impossible("the pivots", pivots)
    hermitian = bool(call.template[1].get("hermitian"))
    whole = _hermitian(matrix) if hermitian else np.tril(matrix) + np.tril(matrix, -1).swapaxes(-1, -2)
    identity = np.broadcast_to(np.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    inverse = torch.linalg.ldl_solve(*map(torch.tensor, (packed, pivots, identity)), hermitian=hermitian)
    return Factorization("A (L D Lᴴ)⁻¹ = I", [whole, inverse.numpy()], [identity], grows=True)


def _lstsq(call: OpCall, matrix: Array, outputs: list[Array]) -> Factorization | None:
    if call.argument(2, "rcond") is not None:  # It solves for another matrix, of lower rank.
        return None
    targets, solution = call.inputs[1], outputs[0]
    if targets.ndim < matrix.ndim:
        targets, solution = targets[..., None], solution[..., None]
    adjoint = _adjoint(matrix)
    return Factorization("AᴴA X = AᴴB", [adjoint, matrix, solution], [adjoint, targets], grows=True)


def _impossible(name: str, pivots: Array) -> Factorization:
    return Factorization("", [], [], [(name, np.atleast_2d(pivots) * 0, Structure.PERMUTATION)])


def _adjoint(matrix: Array) -> Array:
    return matrix.conj().swapaxes(-1, -2)


def _hermitian(matrix: Array) -> Array:
    """The matrix that a lower triangle stands for."""
    below = np.tril(matrix, -1)
    whole: Array = below + _adjoint(below) + matrix.real * np.eye(matrix.shape[-1])
    return whole


_READERS: dict[str, Callable[[OpCall, Array, list[Array]], Factorization | None]] = {
    "lu": _lu,
    "lu_factor": _packed_lu,
    "qr": _qr,
    "geqrf": _geqrf,
    "svd": _svd,
    "eigh": _eigh,
    "eig": _eig,
    "eigvals": _eigvals,
    "ldl_factor": _ldl,
    "lstsq": _lstsq,
}
