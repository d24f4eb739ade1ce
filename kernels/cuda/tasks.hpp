#pragma once

#include "kernels/piece.hpp"

// How pieces are dealt to a grid. A thread takes a span, which is 256 bytes of one strided row. A
// thread block takes a task, in windows of one span a thread.

namespace fp8comm::detail::cuda {

constexpr int kThreads = 128;
constexpr int kSpanBytes = 256;
constexpr std::int64_t kPaddingPerTask = kThreads * kSpanBytes;

/// What a task holds. A block that must measure groups takes whole ones.
enum class Walk : std::uint8_t { spans, rows, tiles };

/// A thread's span. It may lie outside the piece, or be the empty first span of an empty row.
struct Place {
  std::int64_t row;  ///< Counted through all matrices.
  std::int64_t column;
  bool exists;
  int leader;  ///< The window's first thread in the same scale group.
};

class Tasks {
 public:
  FP8COMM_BOTH Tasks(Kernel kernel, const Piece& piece)
      : piece_(piece),
        per_block_(piece.element == Element::f32 ? 2 : 1),
        length_(piece.element == Element::byte  ? kSpanBytes
                : piece.element == Element::f32 ? kBlock / 2
                                                : kBlock) {
    const std::int64_t columns = piece.extent[kColumnAxis];
    per_row_ = columns == 0                     ? 1
               : piece.element == Element::byte ? ceil_div<std::int64_t>(columns, kSpanBytes)
                                                : ceil_div(columns, kBlock) * per_block_;
    const bool measures = piece.element != Element::byte &&
                          (kernel == Kernel::amax || (kernel == Kernel::pack && !piece.amax));
    if (!measures || has_large_groups(piece.scaling, columns)) return;
    if (piece.scaling == Scaling::row) walk_ = Walk::rows;
    if (piece.scaling == Scaling::tile) walk_ = Walk::tiles;
  }

  [[nodiscard]] std::int64_t count() const {
    if (walk_ == Walk::tiles) return volume(group_counts(piece_.extent, Scaling::tile));
    if (walk_ == Walk::rows) return ceil_div<std::int64_t>(row_count(piece_.extent), task_rows());
    return ceil_div<std::int64_t>(row_count(piece_.extent) * per_row_, kThreads);
  }

  [[nodiscard]] FP8COMM_BOTH int windows() const {
    if (walk_ == Walk::rows) return ceil_div(static_cast<int>(per_row_), kThreads);
    return walk_ == Walk::tiles ? per_block_ : 1;
  }

  /// Elements in a full span.
  [[nodiscard]] FP8COMM_BOTH int length() const { return length_; }

  [[nodiscard]] FP8COMM_BOTH Place place(std::uint32_t task, int window, int thread) const {
    const Index& extent = piece_.extent;
    const int turn = window * kThreads + thread;
    Place place{};
    std::int64_t span = 0;
    if (walk_ == Walk::tiles) {
      const auto across = static_cast<std::uint32_t>(ceil_div(extent[kColumnAxis], kBlock));
      const auto down = static_cast<std::uint32_t>(ceil_div(extent[kRowAxis], kBlock));
      const std::uint32_t band = task / across;
      const std::int64_t row = band % down * kBlock + (turn >> (per_block_ - 1));
      place.row = band / down * extent[kRowAxis] + row;
      place.exists = row < extent[kRowAxis];
      span = std::int64_t{task % across} * per_block_ + (turn & (per_block_ - 1));
    } else {
      const std::int64_t first = walk_ == Walk::rows ? task_rows() * per_row_ : kThreads;
      const std::int64_t number = task * first + turn;
      place.row = number / per_row_;
      place.exists = turn < first && place.row < row_count(extent);
      span = number - place.row * per_row_;
    }
    place.column = span * length_;
    place.exists &= span == 0 || place.column < extent[kColumnAxis];
    if (piece_.scaling == Scaling::block) place.leader = thread & -per_block_;
    if (piece_.scaling == Scaling::row && span < thread)
      place.leader = thread - static_cast<int>(span);
    return place;
  }

 private:
  [[nodiscard]] FP8COMM_BOTH int task_rows() const {
    return per_row_ < kThreads ? kThreads / static_cast<int>(per_row_) : 1;
  }

  const Piece& piece_;
  int per_block_;  ///< Spans in 128 elements.
  int length_;
  std::int64_t per_row_;
  Walk walk_ = Walk::spans;
};

/// The one argument of every kernel. It fits the 4 KiB that any driver takes.
struct Grid {
  static constexpr std::size_t kInlinePieces = 24;

  Frame frame;
  Kernel kernel = Kernel::pack;
  std::uint32_t piece_count = 0;
  std::uint32_t piece_tasks = 0;  ///< Later blocks write the frame.
  const Piece* uploaded = nullptr;
  std::array<Piece, kInlinePieces> pieces;
};
static_assert(sizeof(Grid) <= 4096);

/// For cudaLaunchKernel. The first serves Kernel::amax too.
const void* pack_kernel();
const void* unpack_kernel();

}  // namespace fp8comm::detail::cuda
