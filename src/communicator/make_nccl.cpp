#include "fp8comm/nccl.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/transport/nccl.hpp"

namespace fp8comm {

ncclUniqueId make_nccl_id() { return detail::make_nccl_id(); }

Communicator make_nccl_communicator(const ncclUniqueId& id, int rank, int size, int device,
                                    const Options& options) {
  const Options resolved = detail::resolve(options);
  return detail::make_communicator(
      detail::make_nccl_transport(id, rank, size, device, resolved.timeout), resolved);
}

Communicator borrow_nccl_communicator(ncclComm_t comm, const Options& options) {
  const Options resolved = detail::resolve(options);
  return detail::make_communicator(detail::borrow_nccl_transport(comm, resolved.timeout), resolved);
}

}  // namespace fp8comm
