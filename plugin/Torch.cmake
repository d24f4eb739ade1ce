# Defines the target fp8comm_torch and TORCH_VERSION for the PyTorch of this Python. PyTorch's own
# CMake package is not used, since a CUDA build of it demands a CUDA toolkit.

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "The plugin needs Python 3.10 or newer with its headers (Debian and Ubuntu: "
                      "apt-get install python3-dev)")
endif()

# Reading version.py spares the seconds that importing torch takes.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
import importlib.util, runpy
root = importlib.util.find_spec("torch").submodule_search_locations[0]
print(root, runpy.run_path(root + "/version.py")["__version__"], sep=";", end="")]]
  OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "The plugin is built against the PyTorch that it will run with, and "
                      "${Python_EXECUTABLE} sees none. With this folder, sdist or git URL as "
                      "SOURCE, run\n"
                      "  pip install torch scikit-build-core cmake ninja\n"
                      "  pip install --no-build-isolation SOURCE")
endif()
list(GET found 0 torch_root)
list(GET found 1 TORCH_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "The plugin needs PyTorch 2.11 or newer, and found ${TORCH_VERSION}")
endif()
message(STATUS "fp8comm: building against PyTorch ${TORCH_VERSION} in ${torch_root}")

add_library(fp8comm_torch INTERFACE)
target_include_directories(fp8comm_torch SYSTEM INTERFACE ${torch_root}/include)
foreach(name c10 torch_cpu torch_python)
  find_library(library_${name} ${name} HINTS ${torch_root}/lib REQUIRED NO_CACHE)
  target_link_libraries(fp8comm_torch INTERFACE ${library_${name}})
endforeach()

# Only a pybind11 with PyTorch's internals version sees its classes. Wheels bring their own copy,
# and distributions build PyTorch with the system's.
if(NOT EXISTS ${torch_root}/include/pybind11)
  find_package(pybind11 CONFIG REQUIRED)
  target_link_libraries(fp8comm_torch INTERFACE pybind11::headers)
endif()

# Defines FP8COMM_<prefix>_HAS_<method> for each of the methods that the header declares.
function(detect_methods prefix file)
  file(READ ${torch_root}/include/torch/csrc/distributed/c10d/${file} header)
  foreach(method ${ARGN})
    if(header MATCHES "\n  [a-z][^(;/\n]* ${method}\\(")
      target_compile_definitions(fp8comm_torch INTERFACE FP8COMM_${prefix}_HAS_${method})
    endif()
  endforeach()
endfunction()

# What c10d gained after 2.11.
detect_methods(
  C10D Backend.hpp addEphemeralTimeout all_gather_single all_to_all_single collectivesTimingEnabled
  gather_into_tensor isInitialized new_window startTimeEstimate supportsAbortHooks suspend)
detect_methods(C10D Work.hpp getTimeout hasFutureResult)
detect_methods(GLOO ProcessGroupGloo.hpp alltoall)
