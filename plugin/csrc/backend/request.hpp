#pragma once

#include <optional>
#include <string_view>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "fp8comm/items.hpp"
#include "plugin/csrc/backend/tensor_lists.hpp"

namespace fp8comm::plugin {

enum class Collective : std::uint8_t { all_reduce, reduce, reduce_scatter, all_gather, all_to_all };

/// The enumerator's own spelling.
std::string_view name_of(Collective collective);

/// A tensor of a c10d call, which has several if it is coalesced.
struct Item {
  Tensors inputs;
  Tensors outputs;
  /// Set where it is to be quantized.
  std::optional<Recipe> recipe;
  /// Set with `recipe`: the shape past dimension 0. Empty if it is taken as a vector.
  Shape row;
};

/// A c10d call in any of its forms, which the core may have to run.
struct Request {
  Collective collective;
  std::vector<Item> items;
  bool async_op = false;
  /// Whether the ends that hold every rank's part are lists.
  bool listed = false;
  c10d::ReduceOp op;
  int root = 0;
  /// Of an all-to-all: the elements for each rank and from each. Empty where they are all equal.
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;

  [[nodiscard]] bool reduces() const { return collective <= Collective::reduce_scatter; }
  [[nodiscard]] const at::Tensor& sample() const { return first(items.at(0).inputs); }

  /// Whether the core must take it: it is quantized, or no side reduces it by the core's table.
  [[nodiscard]] bool needs_core(const Item& item) const;

  /// Whether one rank brings several tensors, as for several GPUs in one process.
  [[nodiscard]] bool is_multi_tensor(const Item& item) const;

  /// PREMUL_SUM is a sum, of inputs that have been multiplied.
  [[nodiscard]] ReduceOp core_op() const;

  /// Refuses what the core could not run, before any part of the call starts.
  void check(int rank, int size) const;
};

/// The items of a coalesced call.
std::vector<Item> pair_up(const Tensors& outputs, const Tensors& inputs);

}  // namespace fp8comm::plugin
