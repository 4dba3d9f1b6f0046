"""Explicit 16-lane vectors for Numba kernels. LLVM lowers them to AVX-512, AVX2 or NEON.

A function decorated with `trace_intrinsic` runs once, at compile time, on symbolic arguments, and each
operation in it emits an instruction. Its Python loops are therefore unrolled, and its lists are held in
registers::

    @trace_intrinsic
    def add_scaled(y: Pointer, x: Pointer, offset: Index, scale: Vector) -> None:
        y.store(offset, y.load(offset) + scale * x.load(offset))

A kernel calls it with contiguous arrays, integers and floats; a float is broadcast to every lane. It returns
None, a `Vector`, an `Index`, a `Scalar` or a tuple of `Vector`, as its annotation states. A kernel can only
pass a `Vector` on to other intrinsics. Bounds are not checked.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast, get_args, overload

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic, models, register_model

from lowlight.core.types import Float32Array
from lowlight.kernels.simd_values import (
    FLOAT_VECTOR,
    LANE_COUNT,
    Index,
    Mask,
    Pointer,
    Scalar,
    Vector,
    emit_broadcast,
    transpose_vectors,
)

__all__ = [
    "CACHE_LINE_BYTES",
    "HAS_AVX512",
    "LANE_COUNT",
    "Index",
    "Intrinsic",
    "Mask",
    "Pointer",
    "Scalar",
    "Vector",
    "allocate_aligned",
    "make_vector_repeater",
    "store_vectors",
    "trace_intrinsic",
    "transpose_vectors",
]


def _has_avx512() -> bool:
    """Return whether Numba targets AVX-512, honouring NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX."""
    settings = vars(config)  # Numba defines its settings at run time
    if settings["CPU_FEATURES"] is not None:
        return "+avx512f" in settings["CPU_FEATURES"]
    try:
        return bool(settings["ENABLE_AVX"] and binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot detect the features on this platform
        return False


HAS_AVX512 = _has_avx512()
"""Whether a vector fits in one of 32 registers. Otherwise about six vectors occupy all the registers."""
CACHE_LINE_BYTES = 64

type Intrinsic = Callable[..., Any]
"""A traced function. Kernels pass it arrays and numbers, and its result type exists only in Numba."""


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: _VectorType):
        super().__init__(manager, numba_type, FLOAT_VECTOR)  # type: ignore[no-untyped-call]


def allocate_aligned(*shape: int, zero_fill: bool = True) -> Float32Array:
    """Allocate an array that starts on a cache line, so that no aligned vector spans two cache lines.

    Parameters
    ----------
    *shape : int
        The size of each dimension.
    zero_fill : bool
        Whether to initialise the elements to 0.

    Returns
    -------
    ndarray of float32
        A C-contiguous array of `shape`.
    """
    size = math.prod(shape)
    buffer = (np.zeros if zero_fill else np.empty)(size + LANE_COUNT, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


type _Argument = Pointer | Index | Vector | tuple[_Argument, ...]
type _TracedFunction = Callable[..., Vector | Index | Scalar | tuple[Vector, ...] | None]


def _wrap_argument(
    context: BaseContext, builder: ir.IRBuilder, numba_type: types.Type, value: ir.Value
) -> _Argument:
    if isinstance(numba_type, types.Array):
        return Pointer(builder, context.make_array(numba_type)(context, builder, value).data)
    if isinstance(numba_type, types.Integer):
        return Index(builder, context.cast(builder, value, numba_type, types.int64))
    if isinstance(numba_type, types.Float):
        scalar = context.cast(builder, value, numba_type, types.float32)
        return Vector(builder, emit_broadcast(builder, scalar))
    if isinstance(numba_type, types.UniTuple | types.Tuple):
        items = zip(numba_type.types, cgutils.unpack_tuple(builder, value), strict=True)
        return tuple(_wrap_argument(context, builder, *item) for item in items)
    return Vector(builder, value)


@overload
def trace_intrinsic(function: _TracedFunction, *, vector_count: int = 0) -> Intrinsic: ...
@overload
def trace_intrinsic(*, vector_count: int) -> Callable[[_TracedFunction], Intrinsic]: ...
def trace_intrinsic(function: _TracedFunction | None = None, *, vector_count: int = 0) -> Intrinsic:
    """Convert `function` into a Numba intrinsic that kernels can call.

    Parameters
    ----------
    function : callable, optional
        A function of `Pointer`, `Index` and `Vector` arguments. If omitted, a decorator is returned.
    vector_count : int
        The length of the result, if `function` is annotated to return ``tuple[Vector, ...]``.
    """
    if function is None:
        return partial(trace_intrinsic, vector_count=vector_count)
    signature = inspect.signature(function)
    annotation = signature.return_annotation
    single_types = {None: types.void, Vector: _VectorType(), Index: types.int64, Scalar: types.float32}
    if annotation in single_types:
        return_type = single_types[annotation]
    else:
        return_type = types.UniTuple(_VectorType(), vector_count or len(get_args(annotation)))

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, typed_signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        arguments = zip(typed_signature.args, values, strict=True)
        result = function(*(_wrap_argument(context, builder, *argument) for argument in arguments))
        if isinstance(result, tuple):
            return context.make_tuple(builder, return_type, [vector.value for vector in result])
        return context.get_dummy_value() if result is None else result.value

    def resolve_types(typing_context: object, *argument_types: types.Type) -> tuple[Signature, object]:
        for argument_type in argument_types:
            if isinstance(argument_type, types.Array) and argument_type.layout != "C":
                raise TypeError(f"{function.__name__} requires C-contiguous arrays, but got {argument_type}")
        return return_type(*argument_types), generate_code

    context_parameter = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    resolve_types.__signature__ = inspect.Signature([context_parameter, *signature.parameters.values()])  # type: ignore[attr-defined]
    resolve_types.__name__, resolve_types.__doc__ = function.__name__, function.__doc__
    return cast(Intrinsic, intrinsic(resolve_types))


def make_vector_repeater(vector_count: int) -> Intrinsic:
    """Return an intrinsic that converts a float into a tuple of `vector_count` vectors of that value."""

    def repeat_vector(value: Vector) -> tuple[Vector, ...]:
        return (value,) * vector_count

    return trace_intrinsic(repeat_vector, vector_count=vector_count)


@trace_intrinsic
def store_vectors(target: Pointer, offset: Index, vectors: tuple[Vector, ...]) -> None:
    """Store `vectors` consecutively in `target`, starting at `offset`."""
    for n, vector in enumerate(vectors):
        (target + offset).store(LANE_COUNT * n, vector)
