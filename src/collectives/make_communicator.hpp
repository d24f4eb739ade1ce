#pragma once

#include <memory>

#include "fp8comm/communicator.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// Checks the options and fills in those left unset. Factories call it before they connect.
Options resolve(Options options);

/// `drawer` sets this rank's stochastic draws apart, and is by default its rank.
Communicator make_communicator(std::unique_ptr<Transport> transport, const Options& options,
                               std::optional<int> drawer = {});

}  // namespace fp8comm::detail
