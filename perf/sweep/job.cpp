#include "perf/sweep/job.hpp"

#include <fmt/core.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <numeric>
#include <optional>
#include <thread>

// MPI_COMM_WORLD keeps its fatal error handler, so no call on it returns an error.

namespace fp8comm::perf {
namespace {

/// Enough for a rank that ends the job to do so before the next one speaks.
constexpr std::chrono::seconds kHeadStart{3};
constexpr int kFailureTag = 1;

std::string alarm_message;

extern "C" void on_alarm(int /*signal*/) {
  [[maybe_unused]] const auto written =
      write(STDERR_FILENO, alarm_message.data(), alarm_message.size());
  _exit(EXIT_FAILURE);
}

std::optional<std::string> failure_of(std::string_view context, const std::function<void()>& step) {
  try {
    step();
    return std::nullopt;
  } catch (const std::exception& error) {
    return context.empty() ? error.what() : fmt::format("{}: {}", context, error.what());
  }
}

template <class T>
T all_reduce(T value, MPI_Datatype type, MPI_Op op) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, type, op, MPI_COMM_WORLD);
  return value;
}

}  // namespace

Job::Job(int& argc, char**& argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &local_rank_);
  MPI_Comm_size(machine, &local_size_);
  MPI_Comm_free(&machine);
}

Job::~Job() { MPI_Finalize(); }

void Job::barrier() const {
  restart_alarm();
  MPI_Barrier(MPI_COMM_WORLD);
}

double Job::max(double value) const {
  restart_alarm();
  return all_reduce(value, MPI_DOUBLE, MPI_MAX);
}

double Job::sum(double value) const {
  restart_alarm();
  return all_reduce(value, MPI_DOUBLE, MPI_SUM);
}

std::uint64_t Job::sum(std::uint64_t value) const {
  restart_alarm();
  return all_reduce(value, MPI_UINT64_T, MPI_SUM);
}

std::vector<std::string> Job::gather(std::string_view text) const {
  restart_alarm();
  const int length = static_cast<int>(text.size());
  std::vector<int> lengths(size_);
  MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, MPI_COMM_WORLD);
  std::vector<int> offsets(size_ + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  std::string joined(offsets.back(), '\0');
  MPI_Allgatherv(text.data(), length, MPI_CHAR, joined.data(), lengths.data(), offsets.data(),
                 MPI_CHAR, MPI_COMM_WORLD);
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) {
    texts[rank] = joined.substr(offsets[rank], lengths[rank]);
  }
  return texts;
}

void Job::run_local(std::string_view context, const std::function<void()>& step) const {
  const auto failure = failure_of(context, step);
  restart_alarm();
  const int first = all_reduce(failure ? rank_ : size_, MPI_INT, MPI_MIN);
  if (first == size_) return;
  if (first == rank_) {
    fmt::print(stderr, "fp8comm-perf: {}{}\n", rank_ > 0 ? fmt::format("rank {}: ", rank_) : "",
               *failure);
  }
  throw Reported{};
}

void Job::run_collective(std::string_view context, const std::function<void()>& step) const {
  if (const auto failure = failure_of(context, step)) abort(*failure);
}

void Job::abort(std::string_view message) const {
  alarm(0);
  // The lowest rank that failed speaks for all: each warns those above it, and listens for a while.
  for (int above = rank_ + 1; above < size_; ++above) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(nullptr, 0, MPI_BYTE, above, kFailureTag, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
  }
  int warned = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (std::chrono::steady_clock::now() < deadline) {
    MPI_Iprobe(MPI_ANY_SOURCE, kFailureTag, MPI_COMM_WORLD, &warned, MPI_STATUS_IGNORE);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (warned != 0) {
    std::this_thread::sleep_for(kHeadStart);
  } else {
    fmt::print(stderr, "fp8comm-perf: rank {}: {}\n", rank_, message);
  }
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

void Job::watch(std::chrono::seconds limit) {
  alarm_message = fmt::format(
      "fp8comm-perf: rank {}: a step took more than {} s. Either a rank is stuck, or --timeout "
      "must be longer\n",
      rank_, limit.count());
  std::signal(SIGALRM, on_alarm);
  // The library's own timeout has the same limit and says more, so it goes first. Then comes rank
  // 0, and then rank 1, in case rank 0 is the one that has stopped.
  alarm_seconds_ = (limit + kHeadStart * (1 + std::min(rank_, 2))).count();
  restart_alarm();
}

void Job::restart_alarm() const { alarm(alarm_seconds_); }

}  // namespace fp8comm::perf
