#include "kernels/kernels.hpp"

#include "kernels/host/kernels.hpp"
#if FP8COMM_HAS_CUDA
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

}  // namespace

void run_amax(std::vector<Piece> pieces, Stream stream) { run(Kernel::amax, pieces, {}, stream); }

void run_pack(std::vector<Piece> pieces, const Frame& frame, Stream stream) {
  run(Kernel::pack, pieces, frame, stream);
}

void run_unpack(std::vector<Piece> pieces, const Frame& frame, Stream stream) {
  run(Kernel::unpack, pieces, frame, stream);
}

Piece cast_piece(const void* data, DType dtype, const Index& whole, const Box& box,
                 const Recipe& recipe) {
  const Element element = dtype == DType::f32    ? Element::f32
                          : dtype == DType::bf16 ? Element::bf16
                                                 : Element::f16;
  Piece piece = locate(data, element, whole, box);
  piece.scaling = recipe.scaling;
  piece.e5m2 = recipe.dtype == DType::e5m2;
  piece.pow2 = recipe.pow2;
  return piece;
}

Piece copy_piece(const void* data, std::size_t width, Index whole, Box box) {
  for (Index* index : {&whole, &box.origin, &box.extent}) {
    (*index)[kColumnAxis] *= static_cast<std::int64_t>(width);
  }
  return locate(data, Element::byte, whole, box);
}

}  // namespace fp8comm::detail
