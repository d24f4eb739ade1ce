#include <ATen/ops/empty.h>

#include <optional>
#include <utility>

#include "fp8comm/cast.hpp"
#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/ops/group_communicator.hpp"
#include "plugin/csrc/ops/stats_source.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/torch_allocator.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/communicator.hpp"
#include "src/bridge/runtime.hpp"

// Python checks devices, and allocates the outputs.

namespace fp8comm::plugin {
namespace {

/// One int64 from PyTorch's generator. The CPU's serves every device, so that all give the same
/// bits, except in a CUDA graph, where only the GPU's moves on at a replay.
at::Tensor draw_rng_key(Stream stream) {
  const bool captured = stream.is_cuda() && bridge::is_capturing(stream);
  return at::empty({}, at::dtype(at::kLong).device(captured ? device_of(stream) : at::kCPU))
      .random_();
}

std::optional<std::uint64_t> current_capture_id(at::Device device) {
  if (!device.is_cuda()) return {};
  const Stream stream = current_stream(device);
  const bridge::DeviceGuard guard(stream);
  return bridge::capture_id(stream);
}

/// An int64 on the host or on the call's device, plus `offset`.
bridge::RngKey rng_key_of(const at::Tensor& key, std::uint64_t offset) {
  const auto* data = static_cast<const std::uint64_t*>(key.const_data_ptr());
  if (key.is_cpu()) return {.value = *data + offset};
  return {offset, {std::make_shared<at::Tensor>(key), data}};
}

/// While it is set, this thread's stochastic calls take it, and leave the generator alone.
thread_local std::optional<bridge::RngKey> fixed_rng_key;

bridge::RngKey next_rng_key(Stream stream) {
  return fixed_rng_key ? *fixed_rng_key : rng_key_of(draw_rng_key(stream), 0);
}

void quantize_into(const Scaled& output, const at::Tensor& input,
                   const std::optional<at::Tensor>& amax) {
  const auto dense = std::get<at::Tensor>(contiguous(input));
  const QuantizeItem item{view_of(dense), view_of(output),
                          amax ? static_cast<const float*>(view_of(*amax).data) : nullptr};
  quantize(item, current_stream(input.device()), torch_allocator().get());
}

void dequantize_into(const at::Tensor& output, const Scaled& input) {
  const auto dense = std::get<Scaled>(contiguous(input));
  dequantize({view_of(dense), view_of(output)}, current_stream(output.device()));
}

}  // namespace

void bind_core(py::module_& module) {
  bridge::attach_framework(&next_rng_key);
  module.attr("BUILT_WITH_CUDA") = built_with_cuda();

  py::class_<Recipe>(module, "Recipe")
      .def(py::init([](std::string_view scaling, std::string_view format, bool pow2,
                       bool stochastic, std::uint64_t seed) {
        return Recipe{bridge::parse_scaling(scaling), bridge::parse_format(format), pow2,
                      stochastic, seed};
      }));
  module.def("scale_shape", [](const Shape& shape, const Recipe& recipe) {
    return scale_shape(shape, recipe.scaling);
  });
  py::dict groups;
  for (const auto& [scaling, rows, columns] : bridge::scale_groups())
    groups[py::cast(name(scaling))] =
        py::make_tuple(rows, columns, torch_dtype_of(scale_dtype(scaling)));
  module.attr("SCALE_GROUPS") = groups;
  module.def("quantize", &quantize_into, WithoutGil());
  module.def("dequantize", &dequantize_into, WithoutGil());

  module.def("capture_id", &current_capture_id);
  module.def("can_use_side_stream",
             [](at::Device device) { return device.is_cuda() && can_use_side_stream(device); });
  module.def("draw_rng_key",
             [](at::Device device) { return draw_rng_key(current_stream(device)); });
  module.def("fix_rng_key", [](const std::optional<at::Tensor>& key, std::uint64_t offset) {
    TORCH_CHECK_VALUE(!key || (key->scalar_type() == at::kLong && key->numel() == 1),
                      "fix_rng_key: it takes one int64, or None");
    fixed_rng_key = key ? std::optional(rng_key_of(*key, offset)) : std::nullopt;
  });

  py::class_<Stats>(module, "Stats")
      .def(py::init())
      .def("__add__", [](Stats total, const Stats& part) { return total += part; })
      .def_readonly("collectives", &Stats::collectives)
      .def_readonly("original_bytes", &Stats::original_bytes)
      .def_readonly("wire_bytes", &Stats::wire_bytes)
      .def_readonly("internode_bytes", &Stats::internode_bytes)
      .def_readonly("peer_collectives", &Stats::peer_collectives)
      .def_readonly("fallbacks", &Stats::fallbacks);
  module.def("process_stats", &StatsSource::totals, WithoutGil());

  py::class_<Completion>(module, "Work")
      .def("is_completed", &Completion::is_completed)
      .def("wait", &Completion::wait, WithoutGil());

  py::class_<GroupCommunicator, std::shared_ptr<GroupCommunicator>>(
      module, "Communicator", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](GroupPtr group, bool shares) {
             const py::gil_scoped_release release;
             return std::make_shared<GroupCommunicator>(std::move(group), shares);
           }),
           py::arg("group"), py::kw_only(), py::arg("shares") = true)
      .def("stats", &GroupCommunicator::stats)
      .def(
          "connect_links",
          [](GroupCommunicator& self, at::Device device) {
            const c10::DeviceGuard guard(device);
            bridge::connect_links(self.core(device), current_stream(guard.current_device()));
          },
          WithoutGil())
      .def(
          "peer_obstacle",
          [](GroupCommunicator& self, at::Device device) {
            const c10::DeviceGuard guard(device);
            return self.core(device).peer_obstacle(current_stream(guard.current_device()));
          },
          WithoutGil())
      .def("nodes",
           [](GroupCommunicator& self) {
             std::vector<std::uint64_t> nodes(self.any_core().size());
             for (int rank = 0; rank < std::ssize(nodes); ++rank)
               nodes[rank] = self.any_core().node_of(rank);
             return nodes;
           })
      .def("count_unquantized",
           [](GroupCommunicator& self, std::size_t bytes, bool scatters) {
             bridge::count_unquantized(self.any_core(), bytes, scatters);
           })
      .def("count_fallbacks",
           [](GroupCommunicator& self, std::string_view reason, std::size_t tensors) {
             bridge::count_fallbacks(self.any_core(), reason, tensors);
           })
      .def("all_gather", &GroupCommunicator::all_gather, WithoutGil())
      .def("all_gather_codes", &GroupCommunicator::all_gather_codes, WithoutGil())
      .def("broadcast", &GroupCommunicator::broadcast, WithoutGil())
      .def("all_to_all", &GroupCommunicator::all_to_all, WithoutGil())
      .def("reduce_scatter", &GroupCommunicator::reduce_scatter, WithoutGil())
      .def("all_reduce", &GroupCommunicator::all_reduce, WithoutGil())
      .def("all_reduce_max", &GroupCommunicator::all_reduce_max, WithoutGil())
      .def("all_reduce_list", &GroupCommunicator::all_reduce_list, WithoutGil());
}

}  // namespace fp8comm::plugin
