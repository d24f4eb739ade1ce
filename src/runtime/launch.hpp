#pragma once

#include <span>
#include <vector>

#include "fp8comm/stream.hpp"
#include "kernels/adamw.hpp"
#include "kernels/copy.hpp"
#include "kernels/poison.hpp"
#include "kernels/sum.hpp"

// Runs the kernels. On a host stream they run at once on the calling thread. On a CUDA stream,
// whose device must be current, one launch serves a whole list.

namespace fp8comm::detail {

/// Measures `strided` into `amax`, which must be zero beforehand where groups are large.
void run_amax(std::vector<Piece> pieces, Stream stream);

/// Quantizes or copies `strided` into `codes` and `scales`.
void run_pack(std::vector<Piece> pieces, const Frame& frame, Stream stream);

/// run_pack(), after a launch that measures the large groups of those pieces that have no amax.
/// `table` is scratch memory for that, of amax_bytes().
void run_quantize(std::vector<Piece> pieces, const Frame& frame, std::byte* table, Stream stream);
std::size_t amax_bytes(std::span<const Piece> pieces);

/// The inverse of run_pack(). A piece whose header differs from the frame's becomes NaN, and sets
/// the frame's fault.
void run_unpack(std::vector<Piece> pieces, const Frame& frame, Stream stream);

/// Decodes or widens the terms, adds them in f32, and divides by the divisor and by the result's
/// headroom factor. A header that differs from the frame's makes the sum NaN, and sets the fault.
void run_sum(std::vector<Sum> sums, const Terms& terms, const Frame& frame, Stream stream);

/// Reduces terms that are not quantized, and all have `own_dtype`, with any ReduceOp.
void run_plain_reduce(std::span<const Sum> sums, const Terms& terms, Stream stream);

/// See kernels/poison.hpp.
void run_poison_on_failure(const PeerStatus& status, std::span<const OutputRegion> outputs,
                           Stream stream);

void run_copies(CopyList& list, Stream stream);

/// Repeats `pattern`, which itself repeats one element, over whole and aligned elements.
void run_fill(std::byte* data, std::size_t bytes, std::uint64_t pattern, Stream stream);

void run_adamw(std::span<AdamWJob> jobs, const AdamWRule& rule, Stream stream);
void run_convert_moment(const MomentJob& job, Stream stream);

}  // namespace fp8comm::detail
