#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <ostream>
#include <vector>

#include "fp8comm/fp8comm.hpp"

namespace fp8comm::test {

int world_rank();
int world_size();

/// A transport and a device. Threads bring their own count of ranks, and the rest take mpirun's.
struct Fabric {
  enum Kind : std::uint8_t { kThreads, kMpi, kNccl };

  Kind kind;
  bool cuda;
  int threads = 0;
  bool peer = false;  ///< Peer memory takes the calls that it covers.

  [[nodiscard]] int size() const { return kind == kThreads ? threads : world_size(); }

  friend std::ostream& operator<<(std::ostream& out, const Fabric& fabric);
};

std::vector<Fabric> thread_fabrics();
std::vector<Fabric> process_fabrics();
std::vector<Fabric> with_peer_memory(std::vector<Fabric> fabrics);

constexpr std::size_t kDefaultChunk = std::size_t{256} << 20;
constexpr std::size_t kSmallChunk = 4096;

/// The share of `full` that FP8COMM_TEST_SOAK gives in percent, or else 1%.
int soak_length(int full);

/// Runs `body` on a thread for each rank of a new group, and waits for them.
void on_threads(int size, const std::function<void(Communicator&)>& body,
                const Options& options = {});

/// Before MPI ends.
void drop_communicators();

/// Runs each test on every fabric. Workspace starts as NaN.
class OnEachFabric : public testing::TestWithParam<Fabric> {
 protected:
  using Body = std::function<void(Communicator&, Stream)>;

  void SetUp() override;

  /// On communicators that later tests use again, since NCCL's are slow to create.
  static void each_rank(const Body& body, std::size_t chunk_bytes = kDefaultChunk);

  /// On communicators of its own, which `body` may break.
  static void each_new_rank(Options options, const Body& body);

  /// Of all ranks of the test, apart from the library.
  static void barrier();
};

#define FP8COMM_ON_EACH_FABRIC(Suite)                                          \
  INSTANTIATE_TEST_SUITE_P(Local, Suite, testing::ValuesIn(thread_fabrics()),  \
                           testing::PrintToStringParamName());                 \
  INSTANTIATE_TEST_SUITE_P(Ranks, Suite, testing::ValuesIn(process_fabrics()), \
                           testing::PrintToStringParamName())

}  // namespace fp8comm::test
