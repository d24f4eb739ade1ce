#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fp8comm/recipe.hpp"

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
  int columns = 4096;
  std::optional<Transport> transport;
  bool overcommit = false;

  /// What --help or --version asked for, which is printed in place of a sweep.
  std::string reply;

  /// The size after `bytes`, unless that would pass max_bytes.
  [[nodiscard]] std::optional<std::size_t> next_size(std::size_t bytes) const;
  [[nodiscard]] std::size_t last_size() const;
};

/// Throws an error that names the flag at fault.
Flags parse_flags(int argc, char** argv);

}  // namespace fp8comm::perf
