#include "fp8comm/mpi.hpp"

#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

TEST(RanksMpi, ABorrowedCommunicatorStaysItsOwners) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() % 2, 0, &half);
  Communicator communicator = borrow_mpi_communicator(half);
  EXPECT_EQ(communicator.rank(), world_rank() / 2);
  int members = 1;
  MPI_Allreduce(MPI_IN_PLACE, &members, 1, MPI_INT, MPI_SUM, half);
  EXPECT_EQ(communicator.size(), members);
  MPI_Comm_free(&half);
  check_gather(pattern_case({5, 200}, communicator), communicator, Stream::host());
}

TEST(RanksMpi, ANullCommunicatorIsRefused) {
  EXPECT_TRUE(
      throws<InvalidArgument>("MPI_COMM_NULL", [] { borrow_mpi_communicator(MPI_COMM_NULL); }));
}

}  // namespace
}  // namespace fp8comm::test
