#pragma once

#include <mpi.h>

#include <chrono>
#include <memory>

#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// Initializes MPI unless someone has. See make_mpi_communicator() for who finalizes it.
void initialize_mpi();

/// Collective over `comm`, which it duplicates.
std::unique_ptr<Transport> make_mpi_transport(MPI_Comm comm, std::chrono::milliseconds timeout);

}  // namespace fp8comm::detail
