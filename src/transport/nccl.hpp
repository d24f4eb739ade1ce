#pragma once

#include <nccl.h>

#include <chrono>
#include <memory>

#include "src/transport/transport.hpp"

namespace fp8comm::detail {

ncclUniqueId make_nccl_id();

// Both are collective.

std::unique_ptr<Transport> make_nccl_transport(const ncclUniqueId& id, int rank, int size,
                                               int device, std::chrono::milliseconds timeout);

std::unique_ptr<Transport> borrow_nccl_transport(ncclComm_t comm,
                                                 std::chrono::milliseconds timeout);

}  // namespace fp8comm::detail
