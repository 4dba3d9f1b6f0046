"""The symbolic values of `lowlight.kernels.simd`. Each operation on them emits LLVM instructions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

LANE_COUNT = 16
_FLOAT32, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(_FLOAT32, LANE_COUNT), ir.VectorType(_INT32, LANE_COUNT)
_FASTMATH_FLAGS = ("contract", "nsz")


def _emit_shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(order)), list(order)))


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANE_COUNT), None)
    vector = builder.insert_element(undefined, scalar, _INT32(0))
    return _emit_shuffle(builder, vector, vector, [0] * LANE_COUNT)


@dataclass(frozen=True)
class Scalar:
    """One float32, as the return value of an intrinsic."""

    value: ir.Value


@dataclass(frozen=True)
class Index:
    """A 64-bit integer."""

    builder: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.add(self.value, _to_llvm_integer(other)))

    def __sub__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.sub(self.value, _to_llvm_integer(other)))

    def __mul__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.mul(self.value, _to_llvm_integer(other)))

    __radd__, __rmul__ = __add__, __mul__

    def to_vector(self) -> Vector:
        """Convert the integer to a float and broadcast it to every lane."""
        return Vector(self.builder, emit_broadcast(self.builder, self.builder.sitofp(self.value, _FLOAT32)))


def _to_llvm_integer(index: Index | int) -> ir.Value:
    return index.value if isinstance(index, Index) else _INT64(index)


@dataclass(frozen=True)
class Mask:
    """One boolean per lane."""

    builder: ir.IRBuilder
    value: ir.Value

    def select(self, if_true: Operand, if_false: Operand) -> Vector:
        operands = _to_llvm_vector(if_true), _to_llvm_vector(if_false)
        return Vector(self.builder, self.builder.select(self.value, *operands))

    def find_first_lane(self) -> Index:
        """Return the index of the first true lane, or `LANE_COUNT` if there is none."""
        builder = self.builder
        bits = builder.zext(builder.bitcast(self.value, ir.IntType(LANE_COUNT)), _INT64)
        return Index(builder, builder.cttz(builder.or_(bits, _INT64(1 << LANE_COUNT)), ir.IntType(1)(1)))


@dataclass(frozen=True)
class Vector:
    """Sixteen float32 values. The other operand may be a Python number or a sequence of sixteen."""

    builder: ir.IRBuilder
    value: ir.Value

    def _emit_arithmetic(self, opcode: str, left: Operand, right: Operand) -> Vector:
        operands = _to_llvm_vector(left), _to_llvm_vector(right)
        return Vector(self.builder, getattr(self.builder, opcode)(*operands, flags=_FASTMATH_FLAGS))

    def __add__(self, other: Operand) -> Vector:
        return self._emit_arithmetic("fadd", self, other)

    def __sub__(self, other: Operand) -> Vector:
        return self._emit_arithmetic("fsub", self, other)

    def __rsub__(self, other: Operand) -> Vector:
        return self._emit_arithmetic("fsub", other, self)

    def __mul__(self, other: Operand) -> Vector:
        return self._emit_arithmetic("fmul", self, other)

    def __truediv__(self, other: Operand) -> Vector:
        return self._emit_arithmetic("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Vector:
        return self._emit_arithmetic("fdiv", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __gt__(self, other: Operand) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(">", self.value, _to_llvm_vector(other)))

    def __ge__(self, other: Operand) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(">=", self.value, _to_llvm_vector(other)))

    def __lt__(self, other: Operand) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered("<", self.value, _to_llvm_vector(other)))

    def _emit_llvm_call(self, name: str) -> Vector:
        signature = ir.FunctionType(FLOAT_VECTOR, [FLOAT_VECTOR])
        function = self.builder.module.declare_intrinsic(f"llvm.{name}.v16f32", fnty=signature)
        return Vector(self.builder, self.builder.call(function, [self.value]))

    def __abs__(self) -> Vector:
        return self._emit_llvm_call("fabs")

    def sqrt(self) -> Vector:
        return self._emit_llvm_call("sqrt")

    def maximum(self, other: Operand) -> Vector:
        return (self > other).select(self, other)

    def minimum(self, other: Operand) -> Vector:
        return (self < other).select(self, other)

    def make_constant(self, value: Operand) -> Vector:
        """Return `value` as a vector of the same intrinsic."""
        return Vector(self.builder, _to_llvm_vector(value))

    def shuffle(self, order: Sequence[int], other: Vector | None = None) -> Vector:
        """Select the lanes listed in `order`, where indices 16 to 31 refer to the lanes of `other`."""
        return Vector(self.builder, _emit_shuffle(self.builder, self.value, (other or self).value, order))

    def reduce_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Reduce the lanes with `combine`, such as `Vector.maximum`, and broadcast the result."""
        result = self
        for distance in (8, 4, 2, 1):
            result = combine(result, result.shuffle([lane ^ distance for lane in range(LANE_COUNT)]))
        return result

    def sum_lanes(self) -> Vector:
        """Sum the lanes and broadcast the result."""
        return self.reduce_lanes(Vector.__add__)

    def extract_lane(self, index: Index | int = 0) -> Scalar:
        return Scalar(self.builder.extract_element(self.value, _to_llvm_integer(index)))

    def truncate_to_int32(self) -> Vector:
        """Truncate each lane to an int32 and return its bits, for storing in an int32 array."""
        integers = self.builder.fptosi(self.value, _INT_VECTOR)
        return Vector(self.builder, self.builder.bitcast(integers, FLOAT_VECTOR))

    def tag_with_index(self, first_index: Index, bit_count: int) -> Vector:
        """Replace the lowest `bit_count` bits with ``first_index + lane``, so that a sort keeps indices."""
        builder = self.builder
        high_mask = _INT_VECTOR([-(1 << bit_count)] * LANE_COUNT)
        high_bits = builder.and_(builder.bitcast(self.value, _INT_VECTOR), high_mask)
        base = emit_broadcast(builder, builder.trunc(first_index.value, _INT32))
        tags = builder.add(base, _INT_VECTOR(list(range(LANE_COUNT))))
        return Vector(builder, builder.bitcast(builder.or_(high_bits, tags), FLOAT_VECTOR))

    def sort_pair(self, other: Vector) -> tuple[Vector, Vector]:
        """Return the lane-wise minimum and maximum of non-negative values, preserving every bit."""
        builder = self.builder
        a, b = builder.bitcast(self.value, _INT_VECTOR), builder.bitcast(other.value, _INT_VECTOR)
        is_less = builder.icmp_unsigned("<", a, b)
        low, high = (
            builder.bitcast(builder.select(is_less, *pair), FLOAT_VECTOR) for pair in ((a, b), (b, a))
        )
        return Vector(builder, low), Vector(builder, high)


type Operand = Vector | float | Sequence[float]


def _to_llvm_vector(operand: Operand) -> ir.Value:
    if isinstance(operand, Vector):
        return operand.value
    return FLOAT_VECTOR(np.broadcast_to(np.asarray(operand, np.float32), LANE_COUNT).tolist())


@dataclass(frozen=True)
class Pointer:
    """A contiguous array, addressed by flat element offsets. Vector access requires 4-byte elements."""

    builder: ir.IRBuilder
    value: ir.Value

    def __add__(self, offset: Index | int) -> Pointer:
        return Pointer(self.builder, self.builder.gep(self.value, [_to_llvm_integer(offset)], inbounds=True))

    def _emit_address(self, offset: Index | int, llvm_type: ir.Type) -> ir.Value:
        return self.builder.bitcast((self + offset).value, llvm_type.as_pointer())

    def load(self, offset: Index | int = 0) -> Vector:
        return Vector(self.builder, self.builder.load(self._emit_address(offset, FLOAT_VECTOR), align=4))

    def store(self, offset: Index | int, vector: Vector) -> None:
        self.builder.store(vector.value, self._emit_address(offset, FLOAT_VECTOR), align=4)

    def load_broadcast(self, offset: Index | int = 0) -> Vector:
        """Load one element into every lane."""
        scalar = self.builder.load(self._emit_address(offset, _FLOAT32))
        return Vector(self.builder, emit_broadcast(self.builder, scalar))

    def load_index(self, offset: Index | int = 0) -> Index:
        """Load one element of an integer array."""
        value = self.builder.load((self + offset).value)
        return Index(self.builder, value if value.type == _INT64 else self.builder.sext(value, _INT64))

    def load_runs(self, offsets: Sequence[Index]) -> Vector:
        """Concatenate equally long runs of consecutive elements, one from each of `offsets`."""
        run_type = ir.VectorType(_FLOAT32, LANE_COUNT // len(offsets))
        runs = [self.builder.load(self._emit_address(offset, run_type), align=4) for offset in offsets]
        while len(runs) > 1:
            order = range(2 * runs[0].type.count)
            pairs = zip(runs[::2], runs[1::2], strict=True)
            runs = [_emit_shuffle(self.builder, a, b, order) for a, b in pairs]
        return Vector(self.builder, runs[0])

    def add_runs(self, offsets: Sequence[Index], vector: Vector) -> None:
        """Add `vector` to the elements that `load_runs` reads from `offsets`."""
        length = LANE_COUNT // len(offsets)
        for n, offset in enumerate(offsets):
            run = _emit_shuffle(self.builder, vector.value, vector.value, range(n * length, (n + 1) * length))
            address = self._emit_address(offset, run.type)
            self.builder.store(self.builder.fadd(self.builder.load(address, align=4), run), address, align=4)


def transpose_vectors(rows: Sequence[Vector]) -> list[Vector]:
    """Transpose the 16 × 16 matrix whose rows are the vectors `rows`."""
    rows = list(rows)
    for bit in (1, 2, 4, 8):
        low = [lane if not lane & bit else LANE_COUNT + lane - bit for lane in range(LANE_COUNT)]
        high = [lane + bit if not lane & bit else LANE_COUNT + lane for lane in range(LANE_COUNT)]
        for n in range(LANE_COUNT):
            if not n & bit:
                a, b = rows[n], rows[n + bit]
                rows[n], rows[n + bit] = a.shuffle(low, b), a.shuffle(high, b)
    return rows
