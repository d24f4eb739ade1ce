#include "fp8comm/nccl.hpp"

#include <mpi.h>

#include "fp8comm/nccl_mpi.hpp"
#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

TEST(RanksNccl, ABorrowedCommunicatorStaysItsOwners) {
  FP8COMM_NEEDS_GPU();
  ncclUniqueId id = world_rank() == 0 ? make_nccl_id() : ncclUniqueId{};
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  const OwnStream owner(true);
  const Stream stream = owner;
  ncclComm_t comm = nullptr;
  ASSERT_EQ(ncclCommInitRank(&comm, world_size(), id, world_rank()), ncclSuccess);
  {
    Communicator communicator = borrow_nccl_communicator(comm);
    EXPECT_EQ(communicator.rank(), world_rank());
    check_gather(pattern_case({5, 200}, communicator, {Scaling::tile}), communicator, stream);
    EXPECT_TRUE(throws<Unsupported>("the stream is on the host", [&] {
      check_gather(pattern_case({5, 200}, communicator), communicator, Stream::host());
    }));
  }
  const Buffer count(stream, Bytes{1});
  EXPECT_EQ(ncclAllReduce(count.data(), count.data(), 1, ncclUint8, ncclSum, comm,
                          static_cast<cudaStream_t>(stream.handle)),
            ncclSuccess);
  EXPECT_EQ(count.read()[0], world_size());
  EXPECT_EQ(ncclCommDestroy(comm), ncclSuccess);
}

TEST(RanksNccl, StallThatFillsTheLaunchQueueIsNoTimeout) {
  FP8COMM_NEEDS_GPU();
  if (world_size() != 2) GTEST_SKIP() << "it is written for two ranks";
  const std::chrono::seconds timeout(5);
  const OwnStream stream(true);
  Communicator communicator = make_nccl_communicator(MPI_COMM_WORLD, 0, {timeout});
  const Gathering gathering(pattern_case({4, 16}, communicator), communicator, stream);
  communicator.all_gather(gathering.item, stream).wait();
  stall(stream, timeout + std::chrono::seconds(2));
  for (int call = 0; call < 600; ++call) communicator.all_gather(gathering.item, stream);
  communicator.barrier(stream).wait();
  gathering.check();
}

TEST(LocalNccl, BadArgumentsAreRefused) {
  EXPECT_TRUE(throws<InvalidArgument>("rank is 2", [] { make_nccl_communicator({}, 2, 2, 0); }));
  EXPECT_TRUE(
      throws<InvalidArgument>("device is -1", [] { make_nccl_communicator({}, 0, 1, -1); }));
  EXPECT_TRUE(throws<InvalidArgument>("null", [] { borrow_nccl_communicator(nullptr); }));
}

TEST(LocalNccl, StallOfAPeerThatNeverComesEndsCreation) {
  FP8COMM_NEEDS_GPU();
  EXPECT_TRUE(throws<Timeout>("creating an NCCL communicator timed out", [] {
    make_nccl_communicator(make_nccl_id(), 0, 2, 0, {std::chrono::seconds(1)});
  }));
}

}  // namespace
}  // namespace fp8comm::test
