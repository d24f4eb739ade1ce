#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fp8comm/items.hpp"

namespace fp8comm::perf {

struct Collective;

enum class Transport : std::uint8_t { nccl, mpi, mpi_cuda };

/// Which casts a timed call includes.
enum class Form : std::uint8_t {
  both,        ///< Wide in and wide out.
  quantize,    ///< Wide in; codes and scales out.
  dequantize,  ///< Codes and scales in; wide out.
  bytes,       ///< Codes in and out, with no scales.
};

// As the command line spells them.
std::string_view name(Transport transport);
std::string_view name(Form form);
std::string_view nccl_name(DType dtype);

/// What one sweep is to do.
struct Flags {
  std::size_t min_bytes = 0;
  std::size_t max_bytes = 0;
  std::size_t step_bytes = 0;
  int step_factor = 1;
  int iterations = 20;
  int warmups = 1;
  int checks = 1;
  std::vector<DType> dtypes;
  std::string json_path;
  std::chrono::seconds timeout{};

  const Collective* collective = nullptr;
  Form form = Form::both;
  Recipe recipe;
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  int columns = 4096;
  std::optional<int> ranks_per_node;
  bool fp8_baseline = false;
  bool against_all_to_all = false;
  bool skip_in_place = false;
  std::optional<Transport> transport;
  /// FP8COMM_TRANSPORT can ask for it too: Environment::peer_memory has the last word.
  bool peer_memory = false;
  bool overcommit = false;

  /// What --help or --version asked for, which is printed in place of a sweep.
  std::string reply;

  /// The size after `bytes`, unless that would pass max_bytes.
  [[nodiscard]] std::optional<std::size_t> next_size(std::size_t bytes) const;
  [[nodiscard]] std::size_t last_size() const;
};

/// A sweep for each collective named. Throws an error that names the flag at fault.
std::vector<Flags> parse_flags(int argc, char** argv, int ranks);

}  // namespace fp8comm::perf
