"""Further ways for an intrinsic of `lowlight.kernels.simd` to access memory."""

from dataclasses import dataclass

from llvmlite import ir

from lowlight.kernels.simd import HAS_AVX512, LANE_COUNT, Index, Pointer, Vector
from lowlight.kernels.simd_values import FLOAT_VECTOR

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
_HALF_COUNT = LANE_COUNT // 2
_HALF_VECTOR, _INT16_VECTOR = ir.VectorType(ir.FloatType(), _HALF_COUNT), ir.VectorType(_INT16, LANE_COUNT)


@dataclass(frozen=True)
class _HalfPointer(Pointer):
    """Loads and stores only the first eight lanes, so that LLVM removes the arithmetic on the others."""

    def load(self, offset: Index | int = 0) -> Vector:
        half = self.builder.load(self._emit_address(offset, _HALF_VECTOR), align=4)
        return Vector(self.builder, half).shuffle([lane % _HALF_COUNT for lane in range(LANE_COUNT)])

    def store(self, offset: Index | int, vector: Vector) -> None:
        half = vector.shuffle(range(_HALF_COUNT)).value
        self.builder.store(half, self._emit_address(offset, _HALF_VECTOR), align=4)


def split_lanes(pointer: Pointer) -> list[Pointer]:
    """Return one pointer for each register of a vector. Lane-wise work on each in turn halves the spills."""
    if HAS_AVX512:
        return [pointer]
    return [_HalfPointer(pointer.builder, (pointer + start).value) for start in (0, _HALF_COUNT)]


def prefetch_line(pointer: Pointer) -> None:
    """Start to read a cache line into the L2 cache. The address need not be valid."""
    builder, byte_pointer = pointer.builder, ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte_pointer, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
    builder.call(function, [builder.bitcast(pointer.value, byte_pointer), _INT32(0), _INT32(2), _INT32(1)])


def load_int16(pointer: Pointer) -> Vector:
    """Load sixteen int16 values as floats."""
    builder = pointer.builder
    integers = builder.load(builder.bitcast(pointer.value, _INT16_VECTOR.as_pointer()), align=2)
    return Vector(builder, builder.sitofp(integers, FLOAT_VECTOR))


def store_int16(pointer: Pointer, vector: Vector) -> Vector:
    """Store `vector` truncated to int16, whose range it must be in, and return the stored values."""
    builder = pointer.builder
    integers = builder.fptosi(vector.value, ir.VectorType(_INT32, LANE_COUNT))
    address = builder.bitcast(pointer.value, _INT16_VECTOR.as_pointer())
    builder.store(builder.trunc(integers, _INT16_VECTOR), address, align=2)
    return Vector(builder, builder.sitofp(integers, FLOAT_VECTOR))
