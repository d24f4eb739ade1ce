#include "kernels/kernels.hpp"

#include <algorithm>

#include "kernels/host/kernels.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/workspace.hpp"
#if FP8COMM_HAS_CUDA
#include "kernels/cuda/job.hpp"
#include "kernels/cuda/launch.hpp"
#endif

namespace fp8comm::detail {
namespace {

/// Joins rows that follow each other in memory, where that moves no group's boundary.
void join_rows(Piece& piece) {
  const bool one_group = piece.element == Element::byte || piece.scaling == Scaling::tensor;
  const bool blocks = piece.scaling == Scaling::block || piece.scaling == Scaling::mx;
  const std::int64_t group = group_extent(piece.scaling)[kColumnAxis];
  Index& extent = piece.extent;
  if (!one_group && !(blocks && piece.amax == nullptr && extent[kColumnAxis] % group == 0)) return;
  for (int axis = kRowAxis; axis >= 0; --axis) {
    if (extent[axis] > 1 && piece.strides[axis] != extent[kColumnAxis]) return;
    extent[kColumnAxis] *= extent[axis];
    extent[axis] = 1;
  }
}

void run(Kernel kernel, std::vector<Piece>& pieces, const Frame& frame,
         [[maybe_unused]] Stream stream) {
  if (pieces.empty() && frame.header_slot == nullptr && frame.padding_bytes == 0) return;
  const gpu::Range range(kernel == Kernel::unpack ? "decode" : "cast");
  for (Piece& piece : pieces) join_rows(piece);
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) return cuda::launch(kernel, pieces, frame, stream);
#endif
  host::run(kernel, pieces, frame);
}

Piece locate(const void* data, Element element, const Index& whole, const Box& box) {
  Piece piece;
  piece.element = element;
  piece.extent = box.extent;
  piece.strides = dense_strides(whole);
  piece.strided = mutable_bytes(data) + dot(box.origin, piece.strides) * width_of(element);
  return piece;
}

/// The bytes of a table that must be measured before the piece can be packed.
std::size_t amax_bytes(const Piece& piece) {
  const bool lacks = piece.has_scales() && piece.amax == nullptr &&
                     has_large_groups(piece.scaling, piece.extent[kColumnAxis]);
  return lacks ? scale_bytes(piece.extent, piece.scaling) : 0;
}

}  // namespace

std::size_t amax_bytes(std::span<const Piece> pieces) {
  std::size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += amax_bytes(piece);
  return bytes;
}

void run_quantize(std::vector<Piece> pieces, const Frame& frame, std::byte* table, Stream stream) {
  zero_bytes(table, amax_bytes(pieces), stream);
  std::vector<Piece> first_pass;
  for (Piece& piece : pieces) {
    const std::size_t bytes = amax_bytes(piece);
    if (bytes == 0) continue;
    piece.amax = reinterpret_cast<std::uint32_t*>(table);
    piece.amax_strides = dense_strides(group_counts(piece.extent, piece.scaling));
    table += bytes;
    if (volume(piece.extent) > 0) first_pass.push_back(piece);
  }
  run_amax(std::move(first_pass), stream);
  run_pack(std::move(pieces), frame, stream);
}

void run_sum(std::vector<Sum> sums, const Terms& terms, const Frame& frame,
             [[maybe_unused]] Stream stream) {
  const gpu::Range range("decode");
  for (Sum& sum : sums) {
    sum.result.strides = dense_strides(sum.result.extent);
    join_rows(sum.result);
  }
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) {
    // One odd vector among a layer's matrices must not send them all to the slower kernel.
    const auto others = std::ranges::partition(sums, cuda::is_regular);
    cuda::launch({sums.begin(), others.begin()}, terms, &frame, stream);
    return cuda::launch(others, terms, &frame, stream);
  }
#endif
  host::run_sum(sums, terms, frame);
}

void run_combine(std::span<const Sum> sums, const Terms& terms, [[maybe_unused]] Stream stream) {
  const gpu::Range range("decode");
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) return cuda::launch(sums, terms, nullptr, stream);
#endif
  host::run_combine(sums, terms);
}

void run_amax(std::vector<Piece> pieces, Stream stream) { run(Kernel::amax, pieces, {}, stream); }

void run_pack(std::vector<Piece> pieces, const Frame& frame, Stream stream) {
  run(Kernel::pack, pieces, frame, stream);
}

void run_unpack(std::vector<Piece> pieces, const Frame& frame, Stream stream) {
  run(Kernel::unpack, pieces, frame, stream);
}

Piece cast_piece(const void* data, DType dtype, const Index& whole, const Box& box,
                 const Recipe& recipe) {
  Piece piece = locate(data, element_of(dtype), whole, box);
  piece.scaling = recipe.scaling;
  piece.e5m2 = recipe.dtype == DType::e5m2;
  piece.pow2 = recipe.pow2;
  piece.stochastic = recipe.stochastic;
  piece.draw = dot(box.origin, piece.strides);
  return piece;
}

Piece unscaled_piece(const void* data, DType dtype, DType wire, const Index& whole,
                     const Box& box) {
  Piece piece = locate(data, element_of(dtype), whole, box);
  piece.wire = element_of(wire);
  return piece;
}

Piece copy_piece(const void* data, std::size_t width, Index whole, Box box) {
  for (Index* index : {&whole, &box.origin, &box.extent}) {
    (*index)[kColumnAxis] *= static_cast<std::int64_t>(width);
  }
  return locate(data, Element::byte, whole, box);
}

}  // namespace fp8comm::detail
