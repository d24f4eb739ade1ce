#include "src/ops/operands.hpp"

#include <initializer_list>
#include <string_view>

#include "kernels/cuda/operands.hpp"
#include "kernels/host/operands.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#if FP8COMM_HAS_CUDA
#include "src/runtime/cuda/upload.hpp"
#endif

namespace fp8comm::detail {
namespace {

void require_operand_alignment(std::string_view operation,
                               std::initializer_list<const void*> pointers) {
  for (const void* pointer : pointers) {
    FP8COMM_REQUIRE(reinterpret_cast<std::uintptr_t>(pointer) % kOperandAlignment == 0,
                    "{}: a matrix starts at {}; it takes a multiple of {}", operation, pointer,
                    kOperandAlignment);
  }
}

#if FP8COMM_HAS_CUDA
const void* kernel_for(const TwoWayCast& cast) { return cuda::two_way_cast_kernel(cast.element); }
const void* kernel_for(const TileTranspose&) { return cuda::tile_transpose_kernel(); }
#endif

template <class Job>
void run_on_tiles(Job& job, Stream stream) {
  const std::int64_t tiles = ceil_div(job.rows, kBlock) * (job.columns / kBlock);
  if (tiles == 0) return;
  if (!stream.is_cuda()) return host::run(job);
  const gpu::DeviceGuard guard(stream);
#if FP8COMM_HAS_CUDA
  cuda::start_kernel(kernel_for(job), tiles, cuda::kTileThreads, &job, stream);
#endif
}

}  // namespace

void cast_two_ways(TwoWayCast cast, Stream stream) {
  FP8COMM_REQUIRE(cast.columns % kBlock == 0,
                  "cast_two_ways: the matrix has {} columns; it takes a multiple of {}",
                  cast.columns, kBlock);
  require_operand_alignment("cast_two_ways",
                            {cast.wide, cast.upright.codes, cast.transposed.codes});
  run_on_tiles(cast, stream);
}

void transpose_tiles(TileTranspose transpose, Stream stream) {
  FP8COMM_REQUIRE(transpose.rows % kBlock == 0 && transpose.columns % kBlock == 0,
                  "transpose_tiles: the matrix has shape [{}, {}]; it takes multiples of {}",
                  transpose.rows, transpose.columns, kBlock);
  require_operand_alignment("transpose_tiles", {transpose.codes, transpose.transposed_codes});
  run_on_tiles(transpose, stream);
}

}  // namespace fp8comm::detail
