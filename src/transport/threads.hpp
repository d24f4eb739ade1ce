#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// One transport a rank, for threads of this process.
std::vector<std::unique_ptr<Transport>> make_thread_transports(int size,
                                                               std::chrono::milliseconds timeout);

}  // namespace fp8comm::detail
