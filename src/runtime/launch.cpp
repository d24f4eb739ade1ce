#include "src/runtime/launch.hpp"

#include <atomic>
#include <bit>
#include <cstring>

#include "kernels/host/kernels.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/workspace.hpp"
#if FP8COMM_HAS_CUDA
#include "src/runtime/cuda/launch.hpp"
#else
namespace fp8comm::detail::cuda {
void launch(const auto&...) { gpu::throw_no_cuda(); }
}  // namespace fp8comm::detail::cuda
#endif

namespace fp8comm::detail {
namespace {

void run_pieces(Kernel kernel, std::vector<Piece>& pieces, const Frame& frame, Stream stream) {
  if (pieces.empty() && frame.header_slot == nullptr && frame.padding_bytes == 0) return;
  const gpu::ProfilerRange range(kernel == Kernel::unpack ? "decode" : "cast");
  for (Piece& piece : pieces) merge_rows(piece);
  stream.is_cuda() ? cuda::launch(kernel, pieces, frame, stream) : host::run(kernel, pieces, frame);
}

/// The size of the amaxes that must be measured before the piece can be packed.
std::size_t amax_bytes(const Piece& piece) {
  const bool lacks = piece.has_scales() && piece.amax == nullptr &&
                     has_large_groups(piece.scaling, piece.extent[kColumnAxis]);
  return lacks ? volume(group_counts(piece.extent, piece.scaling)) * sizeof *piece.amax : 0;
}

}  // namespace

void run_amax(std::vector<Piece> pieces, Stream stream) {
  run_pieces(Kernel::amax, pieces, {}, stream);
}

void run_pack(std::vector<Piece> pieces, const Frame& frame, Stream stream) {
  run_pieces(Kernel::pack, pieces, frame, stream);
}

void run_unpack(std::vector<Piece> pieces, const Frame& frame, Stream stream) {
  run_pieces(Kernel::unpack, pieces, frame, stream);
}

std::size_t amax_bytes(std::span<const Piece> pieces) {
  std::size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += amax_bytes(piece);
  return bytes;
}

void run_quantize(std::vector<Piece> pieces, const Frame& frame, std::byte* table, Stream stream) {
  const std::size_t table_bytes = amax_bytes(pieces);
  if (table_bytes == 0) return run_pack(std::move(pieces), frame, stream);
  zero_bytes(table, table_bytes, stream);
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

void run_sum(std::vector<Sum> sums, const Terms& terms, const Frame& frame, Stream stream) {
  const gpu::ProfilerRange range("decode");
  for (Sum& sum : sums) {
    sum.result.strides = dense_strides(sum.result.extent);
    merge_rows(sum.result);
  }
  stream.is_cuda() ? cuda::launch(sums, terms, frame, stream) : host::run_sum(sums, terms, frame);
}

void run_plain_reduce(std::span<const Sum> sums, const Terms& terms, Stream stream) {
  const gpu::ProfilerRange range("decode");
  stream.is_cuda() ? cuda::launch(sums, terms, stream) : host::run_plain_reduce(sums, terms);
}

void run_poison_on_failure(const PeerStatus& status, std::span<const OutputRegion> outputs,
                           Stream stream) {
  if (stream.is_cuda()) return cuda::launch(status, outputs, stream);
  std::atomic_ref(*status.finished).store(status.round);
  // A plain load could be reordered before the call's reads of the other ranks' memory.
  if (std::atomic_ref(*status.failed).fetch_or(0) == 0) return;
  for (const auto [data, bytes, nan] : outputs)
    set_bytes(data, static_cast<int>(nan), bytes, stream);
}

void run_copies(CopyList& list, Stream stream) {
  if (list.copies.empty()) return;
  stream.is_cuda() ? cuda::launch(list, stream) : host::run_copies(list);
}

void run_fill(std::byte* data, std::size_t bytes, std::uint64_t pattern, Stream stream) {
  if (bytes == 0) return;
  if (std::rotl(pattern, 8) == pattern)
    return set_bytes(data, static_cast<std::uint8_t>(pattern), bytes, stream);
  if (stream.is_cuda()) return cuda::launch(std::span(data, bytes), pattern, stream);
  for (; bytes >= sizeof pattern; bytes -= sizeof pattern, data += sizeof pattern)
    std::memcpy(data, &pattern, sizeof pattern);
  std::memcpy(data, &pattern, bytes);
}

void run_adamw(std::span<AdamWJob> jobs, const AdamWRule& rule, Stream stream) {
  stream.is_cuda() ? cuda::launch(jobs, rule, stream) : host::run_adamw(jobs, rule);
}

void run_convert_moment(const MomentJob& job, Stream stream) {
  stream.is_cuda() ? cuda::launch(job, stream) : host::convert_moment(job);
}

}  // namespace fp8comm::detail
