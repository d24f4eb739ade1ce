#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "fp8comm/recipe.hpp"

namespace fp8comm::plugin {

/// What one fp8comm.compress block asks for.
struct Compression {
  Recipe recipe;
  std::vector<std::string> collectives;
  std::size_t min_bytes = 0;
  /// Unset for all of them. The block keeps them alive.
  std::optional<std::vector<const c10d::Backend*>> backends;
};

// These act on every thread, since autograd has threads of its own. Blocks may end in any order.

void begin_compression(std::shared_ptr<Compression> block);
void end_compression(const std::shared_ptr<Compression>& block);

/// While it is paused, this thread's calls are exact in any block. Returns the previous setting.
bool pause_compression(bool paused);

/// Whether any block is open. It takes no lock.
bool is_compressing();

/// The latest open block that covers `backend`, if it names `collective`. Otherwise null.
std::shared_ptr<const Compression> compression_of(const c10d::Backend& backend,
                                                  std::string_view collective);

}  // namespace fp8comm::plugin
