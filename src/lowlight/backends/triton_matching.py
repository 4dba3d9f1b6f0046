"""Block matching as a Triton kernel, for CUDA. `torch_patches.match_blocks` is its reference.

As on the CPU, a lane holds one column of a block of candidates, whose nine rows share their loads, and
adjacent references share the sums of a half-patch strip. One warp processes a run of references.
"""

# Triton builds tuples by concatenation, and takes an annotation to mean a compile-time constant.
# mypy: disable-error-code="assignment, var-annotated"

import math

import triton
import triton.language as tl
from torch import Tensor

from lowlight.backends.patch_grid import PatchGrid, compute_search_tables
from lowlight.backends.torch_patches import list_corners
from lowlight.kernels import constants

# References per program. Each run computes one more strip than it has references.
_RUN_LENGTH = 32
_BLOCK_HEIGHT, _BLOCK_WIDTH = map(tl.constexpr, constants.SEARCH_BLOCK_SHAPE)
_GROUP_SIZE, _INDEX_MASK = tl.constexpr(constants.GROUP_SIZE), tl.constexpr(2**constants.INDEX_BIT_COUNT - 1)
_BUCKET_SIZE, _BUCKET_SKEW = tl.constexpr(constants.BUCKET_SIZE), tl.constexpr(constants.BUCKET_SKEW)


def match_blocks(guide: Tensor, grid: PatchGrid) -> Tensor:
    """Implement `Backend.match_blocks`."""
    block_shifts, penalties = compute_search_tables(grid)
    corners, (depth, height, width) = list_corners(grid, guide.device), grid.padded_shape
    groups = corners.new_empty(*corners.shape, constants.GROUP_SIZE)
    _match_patches[len(grid.planes) * len(grid.rows), math.ceil(len(grid.columns) / _RUN_LENGTH)](
        guide.contiguous(), corners, corners.new_tensor(block_shifts), guide.new_tensor(penalties), groups,
        len(grid.columns), width, height * width, (depth - grid.patch_shape[0] + 1) * height * width,
        *grid.patch_shape, len(block_shifts), triton.next_power_of_2(penalties[:, 0].size), _RUN_LENGTH,
        num_warps=1,
    )  # fmt: skip
    return groups


@triton.jit
def _add_squared_differences(sums, reference, candidates, width):
    """Compare a column of four reference pixels with the columns at nine vertical displacements."""
    reference_pixels = ()
    for row in tl.static_range(4):
        reference_pixels += (tl.load(reference + row * width),)
    pixels = ()
    for row in tl.static_range(_BLOCK_HEIGHT + 3):
        pixels += (tl.load(candidates + row * width),)
    totals = ()
    for row in tl.static_range(_BLOCK_HEIGHT):
        total = sums[row]
        for n in tl.static_range(4):
            difference = pixels[row + n] - reference_pixels[n]
            total += difference * difference
        totals += (total,)
    return totals


@triton.jit
def _sum_strip(
    reference, shifts, width, plane_size,
    patch_depth: tl.constexpr, patch_height: tl.constexpr, strip_width: tl.constexpr,
):  # fmt: skip
    sums = ()
    for _ in tl.static_range(_BLOCK_HEIGHT):
        sums += (tl.zeros(shifts.shape, tl.float32),)
    for z in range(patch_depth):
        for y in tl.static_range(0, patch_height, 4):
            for x in tl.static_range(strip_width):
                column = reference + (z * plane_size + y * width + x)
                sums = _add_squared_differences(sums, column, column + shifts, width)
    return sums


@triton.jit
def _select_candidates(keys):
    """Return the indices in the sixteen smallest `keys`, skipping those whose bucket is full."""
    positions = tl.arange(0, _GROUP_SIZE)
    members = tl.zeros((_GROUP_SIZE,), tl.int32)
    member_count = tl.zeros((), tl.int32)
    bucket_counts = tl.zeros((), tl.int64)  # four bits for each bucket
    min_key = tl.zeros((), tl.uint32)
    while member_count < _GROUP_SIZE:
        # The keys that were already taken are below `min_key`, so their unsigned differences wrap round.
        differences = keys[0] - min_key
        for row in tl.static_range(1, _BLOCK_HEIGHT):
            differences = tl.minimum(differences, keys[row] - min_key)
        min_key += tl.min(differences, 0)
        index = (min_key & _INDEX_MASK).to(tl.int32)
        min_key += 1
        bit = (4 * ((index + _BUCKET_SKEW * (index // _BLOCK_WIDTH)) % _BLOCK_WIDTH)).to(tl.int64)
        is_accepted = (bucket_counts >> bit & 15) < _BUCKET_SIZE
        members = tl.where(positions == member_count, index, members)
        member_count += is_accepted.to(tl.int32)
        bucket_counts += is_accepted.to(tl.int64) << bit
    return members


@triton.jit(do_not_specialize=["column_count", "width", "plane_size", "corner_stop"])
def _match_patches(
    guide, corners, block_shifts, penalties, groups, column_count, width, plane_size, corner_stop,
    patch_depth: tl.constexpr, patch_height: tl.constexpr, patch_width: tl.constexpr,
    block_count: tl.constexpr, lane_count: tl.constexpr, run_length: tl.constexpr,
):  # fmt: skip
    step: tl.constexpr = patch_width // 2
    first_column = tl.program_id(1) * run_length
    first_reference = tl.program_id(0) * column_count + first_column
    start = tl.load(corners + first_reference)
    lanes = tl.arange(0, lane_count)
    blocks = tl.minimum(lanes // _BLOCK_WIDTH, block_count - 1)
    shifts = tl.load(block_shifts + blocks) + lanes % _BLOCK_WIDTH
    is_valid = (lanes < block_count * _BLOCK_WIDTH) & (start + shifts >= 0) & (start + shifts < corner_stop)
    shifts = tl.where(is_valid, shifts, 0)
    first_indices = blocks * (_BLOCK_HEIGHT * _BLOCK_WIDTH) + lanes % _BLOCK_WIDTH
    left_sums = _sum_strip(guide + start, shifts, width, plane_size, patch_depth, patch_height, step)
    for n in range(tl.minimum(run_length, column_count - first_column)):
        corner = start + n * step
        right_sums = _sum_strip(
            guide + corner + step, shifts, width, plane_size, patch_depth, patch_height, step
        )
        keys = ()
        for row in tl.static_range(_BLOCK_HEIGHT):
            indices = first_indices + row * _BLOCK_WIDTH
            distances = left_sums[row] + right_sums[row] + tl.load(penalties + indices)
            tagged = (distances.to(tl.int32, bitcast=True) & (-1 - _INDEX_MASK)) | indices
            keys += (tl.where(is_valid, tagged, -1).to(tl.uint32, bitcast=True),)
        members = _select_candidates(keys)
        rows = members // _BLOCK_WIDTH
        member_shifts = tl.load(block_shifts + rows // _BLOCK_HEIGHT) + rows % _BLOCK_HEIGHT * width
        group = groups + (first_reference + n) * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)
        tl.store(group, corner + member_shifts + members % _BLOCK_WIDTH)
        left_sums = right_sums
