#include "kernels/piece.hpp"

namespace fp8comm::detail {
namespace {

Piece piece_of_box(const void* data, Element element, const Index& whole, const Box& box) {
  Piece piece;
  piece.element = element;
  piece.extent = box.extent;
  piece.strides = dense_strides(whole);
  piece.strided = mutable_bytes(data) + dot(box.origin, piece.strides) * element_bytes(element);
  return piece;
}

}  // namespace

Piece cast_piece(const void* data, DType dtype, const Index& whole, const Box& box,
                 const Recipe& recipe) {
  Piece piece = piece_of_box(data, element_of(dtype), whole, box);
  piece.scaling = recipe.scaling;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the caller has validated the recipe.
  piece.format = find_format(recipe.dtype).value();
  piece.pow2 = recipe.pow2;
  piece.stochastic = recipe.stochastic;
  piece.rng_offset = dot(box.origin, piece.strides);
  return piece;
}

Piece unscaled_piece(const void* data, DType dtype, DType wire, const Index& whole,
                     const Box& box) {
  Piece piece = piece_of_box(data, element_of(dtype), whole, box);
  piece.wire = element_of(wire);
  return piece;
}

Piece copy_piece(const void* data, DType dtype, Index whole, Box box) {
  for (Index* index : {&whole, &box.origin, &box.extent}) {
    (*index)[kColumnAxis] *= static_cast<std::int64_t>(size_of(dtype));
  }
  return piece_of_box(data, Element::byte, whole, box);
}

void merge_rows(Piece& piece) {
  Index& extent = piece.extent;
  const bool ignores_rows = piece.element == Element::byte || has_one_group(piece.scaling);
  const bool rows_hold_whole_groups =
      has_run_groups(piece.scaling) && piece.amax == nullptr &&
      (extent[kColumnAxis] & (group_extent(piece.scaling)[kColumnAxis] - 1)) == 0;
  if (!ignores_rows && !rows_hold_whole_groups) return;
  if (volume(extent) > 0 && !fills_its_bytes(piece.wire_bits(), extent[kColumnAxis])) return;
  for (int axis = kRowAxis; axis >= 0; --axis) {
    if (extent[axis] > 1 && piece.strides[axis] != extent[kColumnAxis]) return;
    extent[kColumnAxis] *= extent[axis];
    extent[axis] = 1;
  }
}

}  // namespace fp8comm::detail
