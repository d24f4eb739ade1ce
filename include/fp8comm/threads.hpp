#pragma once

#include <vector>

#include "fp8comm/communicator.hpp"

namespace fp8comm {

/// The ranks of one group, for 1 to 1,024 threads of this process to take one each. One thread
/// creates them all. They need neither MPI nor NCCL, and copy directly between host or CUDA
/// buffers. Unless it goes by peer memory, a call blocks its thread until the transfer has ended.
std::vector<Communicator> make_thread_communicators(int size, const Options& options = {});

}  // namespace fp8comm
