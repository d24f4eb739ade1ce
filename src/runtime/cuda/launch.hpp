#pragma once

#include "src/runtime/launch.hpp"

// The CUDA side of each function in src/runtime/launch.hpp: it divides the work among thread
// blocks, and launches the kernel unless there is nothing to write.

namespace fp8comm::detail::cuda {

void launch(Kernel kernel, std::span<const Piece> pieces, const Frame& frame, Stream stream);
/// It reorders `sums`.
void launch(std::span<Sum> sums, const Terms& terms, const Frame& frame, Stream stream);
void launch(std::span<const Sum> plain_sums, const Terms& terms, Stream stream);
void launch(const PeerStatus& status, std::span<const OutputRegion> outputs, Stream stream);
void launch(CopyList& list, Stream stream);
void launch(std::span<std::byte> to_fill, std::uint64_t pattern, Stream stream);
void launch(std::span<AdamWJob> jobs, const AdamWRule& rule, Stream stream);
void launch(MomentJob job, Stream stream);

}  // namespace fp8comm::detail::cuda
