#pragma once

#include <nccl.h>

#include "fp8comm/communicator.hpp"

// Communicators over NCCL (link fp8comm::nccl). They take CUDA streams of their own device, and
// their calls do not wait for the GPU.

namespace fp8comm {

/// Call on one rank, and share the bytes with the others by any means.
ncclUniqueId make_nccl_id();

/// Collective among the `size` ranks that hold `id`, which may be processes or threads. A timeout
/// aborts the NCCL communicator, which releases its streams.
Communicator make_nccl_communicator(const ncclUniqueId& id, int rank, int size, int device,
                                    const Options& options = {});

/// Collective over `comm`, which must outlive the result and is never destroyed or aborted here:
/// after a Timeout its owner calls ncclCommAbort to release the stream. The owner's calls and ours
/// must come in one order on all ranks, and never at once. The timeout cannot end a wait inside a
/// blocking communicator, which connects its ranks at first use: create it with `blocking = 0`.
/// The links of docs/collectives.md are further communicators, which the result owns.
Communicator borrow_nccl_communicator(ncclComm_t comm, const Options& options = {});

}  // namespace fp8comm
