#pragma once

#include <mpi.h>

#include "fp8comm/communicator.hpp"

// Communicators over MPI (link fp8comm::mpi). They take host streams, and CUDA streams through
// pinned staging. MPI moves data only while it is polled, so a call blocks its thread until the
// transfer has ended. MPI cannot cancel a collective either: after a Timeout, keep that call's
// host tensors alive.

namespace fp8comm {

/// Collective over MPI_COMM_WORLD. Initializes MPI if nobody has, and only then finalizes it at
/// exit: not after a nonzero status or a lost rank, since that would wait for ever.
Communicator make_mpi_communicator(const Options& options = {});

/// Collective over `comm`. Works on a duplicate, so `comm` stays the caller's to use and to free,
/// unless this times out. Threads that call at once need MPI_THREAD_MULTIPLE. Throws
/// InvalidArgument for a null `comm`, an intercommunicator, or if MPI is not running.
Communicator borrow_mpi_communicator(MPI_Comm comm, const Options& options = {});

}  // namespace fp8comm
