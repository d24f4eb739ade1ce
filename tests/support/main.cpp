#include <gtest/gtest.h>
#include <mpi.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "tests/support/group.hpp"
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace {

using fp8comm::test::world_rank;
using fp8comm::test::world_size;

/// Each rank prints its failures at once, since it may never reach the test's end. Rank 0 alone
/// prints the rest, and fails a test that failed anywhere.
class EveryRank : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed() || world_rank() == 0) return;
    const std::string file = result.file_name() != nullptr ? result.file_name() : "";
    std::cerr << "rank " + std::to_string(world_rank()) + ": " + file + ":" +
                     std::to_string(result.line_number()) + ": " + result.message() + "\n";
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    const int failed = test.result()->Failed() ? 1 : 0;
    std::vector<int> all(world_size());
    MPI_Allgather(&failed, 1, MPI_INT, all.data(), 1, MPI_INT, MPI_COMM_WORLD);
    for (int rank = 1; rank < world_size() && world_rank() == 0; ++rank) {
      if (all[rank] != 0) ADD_FAILURE() << "failed on rank " << rank;
    }
  }
};

/// Open MPI loses some of what it allocates at its start.
template <class Step>
void ignoring_leaks(Step step) {
#ifdef __SANITIZE_ADDRESS__
  const __lsan::ScopedDisabler disabler;
#endif
  step();
}

TEST(Listener, DISABLED_FailsOnTheLastRank) { EXPECT_NE(world_rank(), world_size() - 1); }

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  ignoring_leaks([&] { MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided); });
  // NCCL lets ranks share a GPU only if it takes them for different machines.
  setenv("NCCL_HOSTID", ("test-" + std::to_string(world_rank())).c_str(), 1);
  testing::InitGoogleTest(&argc, argv);
  auto& listeners = testing::UnitTest::GetInstance()->listeners();
  if (world_rank() != 0) delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new EveryRank);
  const int status = RUN_ALL_TESTS();
  fp8comm::test::drop_communicators();
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();  // In place of the one at exit, when MPI has dropped its pointers.
#endif
  MPI_Finalize();
  return status;
}
