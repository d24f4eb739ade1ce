# Sets FP8COMM_HAS_CUDA, FP8COMM_HAS_NCCL and FP8COMM_HAS_MPI, and FP8COMM_FMT to fmt's target.

function(fp8comm_decide part found missing)
  set(wish "${FP8COMM_${part}}")
  if(NOT wish MATCHES "^(ON|OFF|AUTO)$")
    message(FATAL_ERROR "FP8COMM_${part} is '${wish}'; it takes ON, OFF or AUTO")
  elseif(wish STREQUAL "OFF")
    set(FP8COMM_HAS_${part} OFF PARENT_SCOPE)
  elseif(found)
    set(FP8COMM_HAS_${part} ON PARENT_SCOPE)
  elseif(wish STREQUAL "ON")
    message(FATAL_ERROR "FP8COMM_${part} is ON, but ${missing}")
  else()
    message(STATUS "fp8comm: building without ${part}, since ${missing}")
    set(FP8COMM_HAS_${part} OFF PARENT_SCOPE)
  endif()
endfunction()

if(NOT FP8COMM_CUDA STREQUAL "OFF")
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDACXX ENV CUDA_HOME PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
endif()
fp8comm_decide(CUDA "${CMAKE_CUDA_COMPILER}" "nvcc was not found")
if(FP8COMM_HAS_CUDA)
  # Before enable_language(), whose trial of an old nvcc may fail with a less helpful message.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.1)
    message(FATAL_ERROR "fp8comm needs CUDA 12.1 or newer, and ${CMAKE_CUDA_COMPILER} is "
                        "${CMAKE_MATCH_1}. Put a newer nvcc on the PATH, or set "
                        "-DFP8COMM_CUDA=OFF (with pip: -Ccmake.define.FP8COMM_CUDA=OFF)")
  endif()
  # One architecture: this machine's GPU, or else Hopper. Its PTX serves newer ones too.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE capability ERROR_QUIET)
    set(architecture 90)
    if(capability MATCHES "^([0-9]+)\\.([0-9])")
      set(architecture ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    endif()
    set(CMAKE_CUDA_ARCHITECTURES ${architecture} CACHE STRING "GPU architectures, 80 to 120")
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # These do not know nvcc's flag for it.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit 12.1 REQUIRED)
endif()

if(FP8COMM_HAS_CUDA AND NOT FP8COMM_NCCL STREQUAL "OFF")
  include(${CMAKE_CURRENT_LIST_DIR}/Nccl.cmake)
endif()
fp8comm_decide(NCCL "${NCCL_FOUND}" "CUDA or NCCL was not found (set NCCL_ROOT)")

if(NOT FP8COMM_MPI STREQUAL "OFF")
  set(MPI_CXX_SKIP_MPICXX ON)
  include(${CMAKE_CURRENT_LIST_DIR}/Mpi.cmake)
endif()
fp8comm_decide(MPI "${MPI_CXX_FOUND}" "MPI was not found (Debian and Ubuntu: libopenmpi-dev)")

find_package(Threads REQUIRED)
find_package(fmt 8 QUIET)
if(NOT fmt_FOUND)
  message(FATAL_ERROR "fp8comm needs the fmt library, 8 or newer. Install it (Debian and Ubuntu: "
                      "apt-get install libfmt-dev), or add its prefix to CMAKE_PREFIX_PATH")
endif()
# A wheel must load on a machine that has no libfmt.
if(SKBUILD)
  set(FP8COMM_FMT fmt::fmt-header-only)
else()
  set(FP8COMM_FMT fmt::fmt)
endif()
