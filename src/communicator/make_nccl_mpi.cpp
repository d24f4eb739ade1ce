#include "fp8comm/mpi.hpp"
#include "fp8comm/nccl.hpp"
#include "fp8comm/nccl_mpi.hpp"
#include "src/runtime/arguments.hpp"

namespace fp8comm {

Communicator make_nccl_communicator(MPI_Comm comm, int device, const Options& options) {
  detail::require_cuda_device(device, "make_nccl_communicator");
  // A gather in which only rank 0 has a shard, so that the timeout covers it.
  Communicator bootstrap = borrow_mpi_communicator(
      comm, {.timeout = options.timeout, .chunk_bytes = options.chunk_bytes, .peer_memory = false});
  constexpr std::int64_t kBytes = sizeof(ncclUniqueId);
  const bool root = bootstrap.rank() == 0;
  const ncclUniqueId made = root ? make_nccl_id() : ncclUniqueId{};
  ncclUniqueId id{};
  GatherItem item{ConstTensor{&made, DType::u8, {root ? kBytes : 0}},
                  Tensor{&id, DType::u8, {kBytes}}};
  item.sizes.resize(bootstrap.size());
  item.sizes[0] = kBytes;
  bootstrap.all_gather(item, Stream::host());
  return make_nccl_communicator(id, bootstrap.rank(), bootstrap.size(), device, options);
}

}  // namespace fp8comm
