#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>

#include "src/transport/peer/link.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::detail::peer {

/// A link, or else the reason why there is none. Either all ranks have a link, or none has.
struct Connection {
  std::unique_ptr<Link> link;
  std::string obstacle;
};

/// Collective over `transport`, and blocks. Among the ranks of `node`, which are on one machine and
/// in order, it maps buffers of `capacity` bytes on the device of `stream`, and tries them out.
Connection connect(Transport& transport, std::span<const int> node, Stream stream,
                   std::size_t capacity, std::chrono::milliseconds timeout);

}  // namespace fp8comm::detail::peer
