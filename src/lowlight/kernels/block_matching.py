"""Block matching: for each reference patch, find the sixteen most similar patches in a search window."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float32Array, Shape3D
from lowlight.kernels.constants import BUCKET_SIZE, BUCKET_SKEW, INDEX_BIT_COUNT, SEARCH_BLOCK_SHAPE
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    LANE_COUNT,
    Index,
    Pointer,
    Vector,
    make_vector_repeater,
    store_vectors,
    trace_intrinsic,
)

# The rows of the search window whose distances are accumulated together, in registers.
BLOCK_HEIGHT = SEARCH_BLOCK_SHAPE[0]

_initialise_sums = make_vector_repeater(BLOCK_HEIGHT)
_initialise_keys = make_vector_repeater(BUCKET_SIZE)


@trace_intrinsic(vector_count=BLOCK_HEIGHT)
def _add_squared_differences(
    sums: tuple[Vector, ...], guide: Pointer, reference_offset: Index, candidate_offset: Index, width: Index
) -> tuple[Vector, ...]:
    """Compare a column of four reference pixels with the columns at 9 × 16 displacements."""
    totals = list(sums)
    reference = [guide.load_broadcast(reference_offset + width * n) for n in range(4)]
    for row in range(BLOCK_HEIGHT + 3):
        candidates = guide.load(candidate_offset + width * row)
        for n in range(max(row - BLOCK_HEIGHT + 1, 0), min(row + 1, 4)):
            difference = candidates - reference[n]
            totals[row - n] += difference * difference
    return tuple(totals)


@trace_intrinsic(vector_count=BUCKET_SIZE)
def _insert_candidates(
    best_keys: tuple[Vector, ...], left_sums: Pointer, right_sums: Pointer, penalties: Pointer, offset: Index
) -> tuple[Vector, ...]:
    """Insert sixteen candidates into the sorted list of each lane."""
    distances = left_sums.load(offset) + right_sums.load(offset) + penalties.load(offset)
    keys = distances.tag_with_index(offset, INDEX_BIT_COUNT)
    retained_keys = []
    for current_keys in best_keys:
        lower_keys, keys = current_keys.sort_pair(keys)
        # Rotating the lanes distributes the matches along a vertical edge over several lanes.
        retained_keys.append(
            lower_keys.shuffle([(lane + BUCKET_SKEW) % LANE_COUNT for lane in range(LANE_COUNT)])
        )
    return tuple(retained_keys)


def _compare_and_exchange(keys: Vector, partners: Sequence[int]) -> Vector:
    low, high = keys.sort_pair(keys.shuffle(partners))
    return low.shuffle([lane + LANE_COUNT * (lane > partner) for lane, partner in enumerate(partners)], high)


def _merge_bitonic_runs(keys: Vector, run_length: int) -> Vector:
    """Sort each bitonic run of `run_length` lanes."""
    while run_length := run_length // 2:
        keys = _compare_and_exchange(keys, [lane ^ run_length for lane in range(LANE_COUNT)])
    return keys


@trace_intrinsic
def _store_smallest_keys(best_keys: tuple[Vector, ...], groups: Pointer, offset: Index) -> None:
    """Store the sixteen smallest keys in ascending order, using a bitonic sorting network."""
    vectors = list(best_keys)
    for length in (2, 4, 8, 16):
        partners = [lane ^ (length - 1) for lane in range(LANE_COUNT)]
        vectors = [
            _merge_bitonic_runs(_compare_and_exchange(keys, partners), length // 2) for keys in vectors
        ]
    reversed_lanes = range(LANE_COUNT)[::-1]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            _merge_bitonic_runs(a.sort_pair(b.shuffle(reversed_lanes))[0], LANE_COUNT) for a, b in pairs
        ]
    groups.store(offset, vectors[0])


@compile_kernel
def match_patches(
    guide: Float32Array, row_starts: NDArray[np.int64], patches_per_row: int, patch_shape: Shape3D,
    block_shifts: NDArray[np.int64], penalties: Float32Array, left_sums: Float32Array,
    right_sums: Float32Array, groups: NDArray[np.int32],
) -> None:  # fmt: skip
    """Write the flat corner indices of the sixteen best matches of each reference patch to `groups`.

    From each of `row_starts` there are `patches_per_row` references, half a patch apart, so that adjacent
    references reuse the sums of one half-patch strip. `block_shifts` holds the flat displacement of each
    block of 9 × 16 candidates, and `penalties` a term that is added to each candidate's distance.
    `left_sums` and `right_sums` are scratch buffers of the size of `penalties`.
    """
    depth, height, width = guide.shape
    plane_size, step, block_size = height * width, patch_shape[2] // 2, BLOCK_HEIGHT * LANE_COUNT
    for row in range(row_starts.size):
        start, block_start, block_stop = row_starts[row], 0, block_shifts.size
        # Skip the blocks of the search window that are out of bounds along Z.
        while start + block_shifts[block_start] < 0:
            block_start += 1
        while start + block_shifts[block_stop - 1] >= (depth - patch_shape[0] + 1) * plane_size:
            block_stop -= 1
        for strip in range(patches_per_row + 1):
            left_sums, right_sums = right_sums, left_sums
            for block in range(block_start, block_stop):
                sums = _initialise_sums(0.0)
                for z in range(patch_shape[0]):
                    for y in range(0, patch_shape[1], 4):
                        offset = start + z * plane_size + y * width + strip * step
                        for x in range(offset, offset + step):
                            sums = _add_squared_differences(sums, guide, x, x + block_shifts[block], width)
                store_vectors(right_sums, block * block_size, sums)
            if strip:
                best_keys = _initialise_keys(np.inf)
                for offset in range(block_start * block_size, block_stop * block_size, LANE_COUNT):
                    best_keys = _insert_candidates(best_keys, left_sums, right_sums, penalties, offset)
                group_offset = (row * patches_per_row + strip - 1) * LANE_COUNT
                _store_smallest_keys(best_keys, groups, group_offset)
                for member in range(group_offset, group_offset + LANE_COUNT):
                    index = groups[member] & ((1 << INDEX_BIT_COUNT) - 1)
                    dy, dx = index % block_size // LANE_COUNT, index % LANE_COUNT
                    shift = block_shifts[index // block_size] + dy * width + dx
                    groups[member] = start + (strip - 1) * step + shift
