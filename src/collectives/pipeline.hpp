#pragma once

#include <array>
#include <cstddef>

#include "kernels/piece.hpp"
#include "src/runtime/hash.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// The frame of one of a call's chunks. An aborted transfer leaves its buffer as it was, and an
/// earlier chunk's message there must not pass for this one's.
inline Frame of_chunk(Frame frame, std::size_t chunk) {
  frame.header.layout = hash_of(frame.header.layout, chunk);
  return frame;
}

/// Takes each chunk through `stages` calls of `step(chunk, stage)`, which may start a transfer that
/// the chunk's next stage needs; the last starts none. Two chunks are under way at a time, so that
/// one's kernels run beside the other's transfers. Chunk c may use the buffers of c - 2.
template <class Step>
void run_pipeline(std::size_t chunks, int stages, Step step) {
  std::array<Join, 2> joins;
  const auto advance = [&](std::size_t lane, std::size_t time) {
    const std::size_t chunk = time / stages * 2 + lane;
    if (chunk >= chunks) return;
    wait_for(joins[lane]);
    joins[lane] = step(chunk, static_cast<int>(time % stages));
  };
  for (std::size_t time = 0; time < (chunks + 1) / 2 * stages; ++time) {
    advance(0, time);
    advance(1, time);
  }
}

}  // namespace fp8comm::detail
