#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace fp8comm::perf {

/// Thrown on every rank once a failure has been printed.
struct Reported {};

/// The processes that mpirun started, and the ways in which they stop: with one message, and
/// with none of them left waiting.
class Job {
 public:
  Job(int& argc, char**& argv);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Among the ranks of this machine.
  [[nodiscard]] int local_rank() const { return local_rank_; }
  [[nodiscard]] int local_size() const { return local_size_; }

  // These are collective.
  void barrier() const;
  [[nodiscard]] double max(double value) const;
  [[nodiscard]] double sum(double value) const;
  [[nodiscard]] std::uint64_t sum(std::uint64_t value) const;
  [[nodiscard]] std::vector<std::string> gather(std::string_view text) const;

  /// Collective. Runs a step that does not communicate. If it throws anywhere, the lowest such rank
  /// prints why, after `context`, and all throw Reported.
  void run_local(std::string_view context, const std::function<void()>& step) const;

  /// Runs a step that communicates. If it throws, other ranks may be waiting for this one, so the
  /// job is aborted, with no destructor run outside the step.
  void run_collective(std::string_view context, const std::function<void()>& step) const;

  /// From now on, ends the job when `limit` passes between two collective calls of this class.
  /// The bare calls of NCCL and MPI have no timeout of their own.
  void watch(std::chrono::seconds limit);

 private:
  [[noreturn]] void abort(std::string_view message) const;
  void restart_alarm() const;

  int rank_ = 0;
  int size_ = 0;
  int local_rank_ = 0;
  int local_size_ = 0;
  unsigned alarm_seconds_ = 0;
};

}  // namespace fp8comm::perf
