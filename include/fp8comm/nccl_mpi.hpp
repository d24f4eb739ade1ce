#pragma once

#include <mpi.h>

#include "fp8comm/communicator.hpp"

namespace fp8comm {

/// Collective over `comm`: an NCCL communicator (see nccl.hpp) with the same ranks, on `device`.
/// MPI carries only the id, and `comm` stays the caller's. Link fp8comm::nccl_mpi.
Communicator make_nccl_communicator(MPI_Comm comm, int device, const Options& options = {});

}  // namespace fp8comm
