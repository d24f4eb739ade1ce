#include "plugin/csrc/backend/recipe_choice.hpp"

#include <c10/util/accumulate.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <utility>

#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/communicator.hpp"
#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {
namespace {

/// A scale for each shorter row would add more than an eighth to the message.
constexpr std::int64_t kShortestRow = 32;

std::int64_t total_count(const Tensors& parts) { return c10::sum_integers(element_counts(parts)); }

/// The shape past dimension 0, if all have the same and it is worth keeping.
Shape common_row(const Tensors& parts) {
  if (parts[0].dim() < 2 || parts[0].size(-1) < kShortestRow) return {};
  const at::IntArrayRef row = parts[0].sizes().slice(1);
  const bool shared = std::ranges::all_of(parts, [&](const at::Tensor& part) {
    return part.dim() > 1 && part.sizes().slice(1) == row;
  });
  return shared && c10::multiply_integers(row) > 0 ? row.vec() : Shape{};
}

bool follows_rows(const Recipe& recipe) {
  return bridge::has_row_groups(recipe.scaling) || bridge::has_tile_groups(recipe.scaling);
}

/// What keeps the core from running the call at all.
std::string_view obstacle(const Request& request, const Item& item) {
  using Op = c10d::ReduceOp;
  const at::Tensor& input = item.inputs[0];
  const at::ScalarType dtype = input.scalar_type();
  const Op::RedOpType op = request.op;
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) return "dtype";
  if (op != Op::SUM && op != Op::AVG && op != Op::PREMUL_SUM) return "op";
  if (input.layout() != at::kStrided) return "sparse";
  if (request.is_multi_tensor(item) || item.outputs.empty()) return "multi_tensor";
  return {};
}

/// Sets the item's row, and returns the elements of the whole tensor.
std::int64_t measure(Request& request, Item& item, const Recipe& recipe, int size,
                     MaxAmongRanks max_among_ranks) {
  switch (request.collective) {
    case Collective::reduce_scatter:
      item.row = common_row(request.listed ? item.inputs : item.outputs);
      return total_count(item.inputs);
    case Collective::all_gather:
      item.row = common_row(request.listed ? item.outputs : item.inputs);
      return total_count(item.outputs);
    case Collective::all_to_all:
      break;
    default:
      if (follows_rows(recipe)) item.row = common_row(item.inputs);
      return total_count(item.inputs);
  }
  item.row = common_row(flatten({item.inputs, item.outputs}));
  const auto row = static_cast<std::int64_t>(c10::get_hash(item.row) >> 1);
  const auto is_even = [&](const std::vector<std::int64_t>& counts) {
    return std::ranges::count(counts, request.sent[0]) == size;
  };
  const bool uneven = !is_even(request.sent) || !is_even(request.received);
  const std::vector<std::int64_t> most =
      max_among_ranks({total_count(item.inputs), uneven, row, -row});
  // Only then can the core send it in chunks.
  if (most[1] == 0) request.sent = request.received = {};
  if (most[2] != -most[3]) item.row.clear();
  return most[0];
}

}  // namespace

std::vector<std::string_view> choose_recipes(Request& request, const Compression& block, int size,
                                             MaxAmongRanks max_among_ranks) {
  std::vector<std::string_view> fallbacks;
  for (Item& item : request.items) {
    if (is_byte_float(first(item.inputs).scalar_type())) continue;
    if (const std::string_view reason = obstacle(request, item); !reason.empty()) {
      fallbacks.push_back(reason);
      continue;
    }
    const std::int64_t count = measure(request, item, block.recipe, size, max_among_ranks);
    Recipe recipe = block.recipe;
    // A bucket of gradients is one long row, which one scale would ruin.
    if (item.row.empty() && follows_rows(recipe)) recipe.scaling = Scaling::block;
    const DType dtype = dtype_of(item.inputs[0].scalar_type());
    bridge::Payload payload{item.row, dtype, dtype, {}, false, block.min_bytes};
    payload.shape.insert(payload.shape.begin(), count / numel(item.row));
    if (const std::string_view reason = bridge::fallback_reason(payload, recipe); !reason.empty()) {
      item.row.clear();
      fallbacks.push_back(reason);
      continue;
    }
    item.recipe = recipe;
  }
  return fallbacks;
}

}  // namespace fp8comm::plugin
