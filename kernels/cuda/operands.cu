#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/operands.hpp"
#include "kernels/cuda/warp_copy.cuh"

// Each thread holds a square patch of its block's tile in registers. It transposes the patch there,
// and the threads then swap patches through shared memory, so that both orientations are written in
// runs of 128 bytes.

namespace fp8comm::detail::cuda {
namespace {

constexpr int kPatch = 8;
constexpr int kPatchesAcross = kBlock / kPatch;
static_assert(kPatchesAcross * kPatchesAcross == kTileThreads);
static_assert(2 * kBlock == kTileThreads, "a thread finds the scale of one row or one column");

/// Where a thread's patch lies.
struct PatchPlace {
  __device__ explicit PatchPlace(std::int64_t columns)
      : tile_row(blockIdx.x / static_cast<unsigned>(columns / kBlock)),
        tile_column(blockIdx.x % static_cast<unsigned>(columns / kBlock)) {}

  /// The matrix's row and column at which the patch starts.
  [[nodiscard]] __device__ std::int64_t row() const { return tile_row * kBlock + down * kPatch; }
  [[nodiscard]] __device__ std::int64_t column() const {
    return tile_column * kBlock + across * kPatch;
  }

  unsigned tile_row;
  unsigned tile_column;
  // In patches, within the tile.
  unsigned down = threadIdx.x / kPatchesAcross;
  unsigned across = threadIdx.x % kPatchesAcross;
};

/// Writes the transposed tile into a matrix with rows of `length`. `columns` are those of this
/// thread's patch of codes.
__device__ __forceinline__ void store_transposed(const uint2 (&columns)[kPatch],
                                                 const PatchPlace& place, std::uint8_t* matrix,
                                                 std::int64_t length) {
  __shared__ uint2 tile[kBlock][kPatchesAcross];
  // With this order within a row, neither the stores nor the loads meet in a bank.
  const unsigned slot = place.down ^ place.across;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) tile[place.across * kPatch + i][slot] = columns[i];
  __syncthreads();
  std::uint8_t* first = matrix + (place.tile_column * kBlock + place.down * kPatch) * length +
                        place.tile_row * kBlock + place.across * kPatch;
#pragma unroll
  for (int i = 0; i < kPatch; ++i)
    *reinterpret_cast<uint2*>(first + i * length) = tile[place.down * kPatch + i][slot];
}

template <class Wide>
using PatchRow = Words<kPatch * sizeof(typename Wide::Storage)>;

/// The largest magnitudes in a patch's rows and columns, as the bits of f32s.
struct PatchAmax {
  Words<4 * kPatch> of_rows{};
  Words<4 * kPatch> of_columns{};
};

template <class Wide>
__device__ __forceinline__ PatchAmax measure_patch(const PatchRow<Wide> (&patch)[kPatch]) {
  // Values of 16 bits are compared two at a time, and only the results are widened.
  constexpr bool kPaired = !std::is_same_v<Wide, F32>;
  const auto larger = [](std::uint32_t a, std::uint32_t b) {
    return kPaired ? __vmaxu2(a, b) : max(a, b);
  };
  PatchAmax amax;
  PatchRow<Wide> of_columns{};
#pragma unroll
  for (int row = 0; row < kPatch; ++row) {
    std::uint32_t of_row = 0;
#pragma unroll
    for (int i = 0; i < sizeof of_columns / 4; ++i) {
      const std::uint32_t magnitude = patch[row].word[i] & (kPaired ? 0x7FFF7FFF : ~kSignBit);
      of_row = larger(of_row, magnitude);
      of_columns.word[i] = larger(of_columns.word[i], magnitude);
    }
    if constexpr (kPaired) of_row = bits_of(widen_pair<Wide>(max(of_row >> 16, of_row & 0xFFFF)).x);
    amax.of_rows.word[row] = of_row;
  }
#pragma unroll
  for (int pair = 0; pair < kPatch / 2; ++pair)
    set_pair<F32>(amax.of_columns, pair, get_pair<Wide>(of_columns, pair));
  return amax;
}

/// Stores the fingerprint of the block's tile, and tells all its threads whether to cast the tile.
template <class Wide>
__device__ __forceinline__ bool update_fingerprint(const PatchRow<Wide> (&patch)[kPatch],
                                                   const TwoWayCast& cast) {
  std::uint64_t& stored = cast.fingerprints[blockIdx.x];
  const std::uint64_t earlier = cast.is_refresh ? stored : 0;
  constexpr int kWords = sizeof patch[0] / 4;
  std::uint64_t sum = 0;
#pragma unroll
  for (int row = 0; row < kPatch; ++row) {
#pragma unroll
    for (int i = 0; i < kWords; i += 2)
      sum += fingerprint_term(patch[row].word[i], patch[row].word[i + 1], row * kWords + i);
  }
  // All patches have the same keys, which makes those constants, so this tells their places apart.
  sum = scrambled(sum + threadIdx.x);
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);

  __shared__ std::uint64_t of_warps[kTileThreads / kWarp];
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  std::uint64_t fingerprint = 0;
#pragma unroll
  for (const std::uint64_t of_warp : of_warps) fingerprint += of_warp;
  if (threadIdx.x == 0) stored = fingerprint;
  return !cast.is_refresh || fingerprint != earlier;
}

/// The codes of eight values, which `value_at(i)` gives.
template <class ValueAt>
__device__ __forceinline__ uint2 encode_line(ValueAt value_at, float scale) {
  const auto pair = [&](int i) {
    return to_codes<kOperandFormat>({value_at(i) * scale, value_at(i + 1) * scale});
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <class Wide>
__global__ void __launch_bounds__(kTileThreads, std::is_same_v<Wide, F32> ? 2 : 3)
    two_way_cast(const __grid_constant__ TwoWayCast cast) {
  const std::int64_t rows = cast.padded_rows();
  const PatchPlace place(cast.columns);
  const std::int64_t start = place.row() * cast.columns + place.column();
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(cast.wide);
  PatchRow<Wide> patch[kPatch] = {};
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    if (place.row() + i < cast.rows)
      patch[i] = *reinterpret_cast<const PatchRow<Wide>*>(wide + start + i * cast.columns);
  }
  if (cast.fingerprints != nullptr && !update_fingerprint<Wide>(patch, cast)) return;

  // A line is one of the tile's rows or, from kBlock on, one of its columns. The four spare words
  // spread the stores over the banks.
  __shared__ __align__(16) std::uint32_t partial_amax[kPatchesAcross][2 * kBlock + 4];
  __shared__ float scale_of_line[2 * kBlock];
  const unsigned first_row = place.down * kPatch;
  const unsigned first_column = kBlock + place.across * kPatch;
  const PatchAmax own = measure_patch<Wide>(patch);
  *reinterpret_cast<Words<4 * kPatch>*>(&partial_amax[place.across][first_row]) = own.of_rows;
  *reinterpret_cast<Words<4 * kPatch>*>(&partial_amax[place.down][first_column]) = own.of_columns;
  __syncthreads();

  const bool is_row = threadIdx.x < kBlock;
  if (const BlockOperand& operand = is_row ? cast.upright : cast.transposed; operand.codes) {
    std::uint32_t amax = 0;
#pragma unroll
    for (const auto& of_patches : partial_amax) amax = max(amax, of_patches[threadIdx.x]);
    const std::int64_t first = is_row ? place.tile_column * rows + place.tile_row * kBlock
                                      : place.tile_row * cast.columns + place.tile_column * kBlock;
    scale_of_line[threadIdx.x] =
        make_operand_scale(amax, operand.scales + first + threadIdx.x % kBlock);
  }
  __syncthreads();

  const auto value_at = [&](int row, int column) {
    const float2 both = get_pair<Wide>(patch[row], column / 2);
    return column % 2 == 0 ? both.x : both.y;
  };
  if (cast.upright.codes != nullptr) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      *reinterpret_cast<uint2*>(cast.upright.codes + start + i * cast.columns) =
          encode_line([&](int j) { return value_at(i, j); }, scale_of_line[first_row + i]);
    }
  }
  if (cast.transposed.codes == nullptr) return;
  uint2 columns[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    columns[i] =
        encode_line([&](int j) { return value_at(j, i); }, scale_of_line[first_column + i]);
  }
  store_transposed(columns, place, cast.transposed.codes, rows);
}

__global__ void __launch_bounds__(kTileThreads)
    tile_transpose(const __grid_constant__ TileTranspose job) {
  const PatchPlace place(job.columns);
  const std::uint8_t* first = job.codes + place.row() * job.columns + place.column();
  uint2 rows[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i)
    rows[i] = *reinterpret_cast<const uint2*>(first + i * job.columns);

  uint2 columns[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const auto word = [&](int row) { return i < 4 ? rows[row].x : rows[row].y; };
    // Byte i of two neighbouring rows, and then of four.
    const auto two = [&](int row) {
      return __byte_perm(word(row), word(row + 1), 0x40 + 0x11 * (i % 4));
    };
    columns[i] = {__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410)};
  }
  store_transposed(columns, place, job.transposed_codes, job.rows);
  if (threadIdx.x == 0) job.move_scale(place.tile_row, place.tile_column);
}

}  // namespace

const void* two_way_cast_kernel(Element element) {
  const void* kernel = nullptr;
  visit_wide(element, [&]<class Wide>(Wide) {
    kernel = reinterpret_cast<const void*>(&two_way_cast<Wide>);
  });
  return kernel;
}

const void* tile_transpose_kernel() { return reinterpret_cast<const void*>(&tile_transpose); }

}  // namespace fp8comm::detail::cuda
