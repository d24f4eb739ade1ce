#pragma once

#include <vector>

#include "perf/emulator/wire.hpp"

// Every other rank is taken to do as rank 0 does, so what comes from a peer is what was sent to it.
// Such a message has the header that the receiver expects.

namespace fp8comm::emulator {

struct Message {
  std::byte* data;
  std::int64_t bytes;
  int peer;
};

/// The copies that fill `receives`. Throws std::invalid_argument unless each has a send of the same
/// size to the same peer.
std::vector<Copies> echo(std::vector<Message> sends, std::vector<Message> receives);

}  // namespace fp8comm::emulator
