#pragma once

#include <memory>

#include "fp8comm/communicator.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// Checks the options and fills in those left unset. Factories call it before they connect.
Options resolve(Options options);

Communicator make_communicator(std::unique_ptr<Transport> transport, const Options& options);

}  // namespace fp8comm::detail
