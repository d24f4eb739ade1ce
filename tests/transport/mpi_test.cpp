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

TEST(RanksMpi, ASmallSendIsNotTakenForACollectivesMessage) {
  if (world_size() != 2) GTEST_SKIP() << "it is written for two ranks";
  Communicator communicator = make_mpi_communicator();
  float sent = communicator.rank() == 0 ? 99 : 0;
  std::array<float, 2> values = {1, 2};
  const Tensor tensor{&sent, DType::f32, {1}};
  ReduceItem item;
  item.input = {values.data(), DType::f32, {2}};
  item.output = {&values.at(communicator.rank()), DType::f32, {1}};
  if (communicator.rank() == 0) communicator.send(tensor, 1, Stream::host());
  communicator.reduce_scatter(item, ReduceOp::sum, Stream::host());
  if (communicator.rank() == 1) communicator.receive(tensor, 0, Stream::host());
  EXPECT_EQ(values.at(communicator.rank()), 2 + 2 * communicator.rank());
  EXPECT_EQ(sent, 99);
}

TEST(RanksMpi, ATransferOfAnotherLengthIsCaughtAtTheEndOfASlice) {
  if (world_size() != 2) GTEST_SKIP() << "it is written for two ranks";
  constexpr std::int64_t kSlice = 2 << 20;
  Bytes memory(kSlice + 16);
  for (const bool longer : {true, false}) {
    Communicator communicator = make_mpi_communicator();
    const bool sends = communicator.rank() == 0;
    const Tensor tensor{memory.data(), DType::u8, {sends == longer ? kSlice + 16 : kSlice}};
    if (sends) {
      communicator.send(tensor, 1, Stream::host());
      continue;
    }
    EXPECT_TRUE(throws<Mismatch>(
        longer ? "sends more bytes" : "sends 2097152 bytes, but rank 1 expects 2097168",
        [&] { communicator.receive(tensor, 0, Stream::host()); }));
  }
}

TEST(RanksMpi, ANullCommunicatorIsRefused) {
  EXPECT_TRUE(
      throws<InvalidArgument>("MPI_COMM_NULL", [] { borrow_mpi_communicator(MPI_COMM_NULL); }));
}

}  // namespace
}  // namespace fp8comm::test
