#include "fp8comm/mpi.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/transport/mpi.hpp"

namespace fp8comm {

Communicator make_mpi_communicator(const Options& options) {
  detail::initialize_mpi();
  return borrow_mpi_communicator(MPI_COMM_WORLD, options);
}

Communicator borrow_mpi_communicator(MPI_Comm comm, const Options& options) {
  const Options resolved = detail::resolve(options);
  return detail::make_communicator(detail::make_mpi_transport(comm, resolved.timeout), resolved);
}

}  // namespace fp8comm
