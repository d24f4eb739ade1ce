#pragma once

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace fp8comm::plugin {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// The casts, the communicator and the counts.
void bind_core(py::module_& module);

/// Concatenation and the fill.
void bind_copies(py::module_& module);

/// The collectives of an FSDP2 unit, and the planning that DDP shares with it.
void bind_fsdp(py::module_& module);

/// The linear layer that multiplies in FP8, and its casts.
void bind_linear(py::module_& module);

/// The step of AdamW.
void bind_optim(py::module_& module);

/// Backend "fp8".
void bind_backend(py::module_& module);

}  // namespace fp8comm::plugin
