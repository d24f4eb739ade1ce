# The core, and a library for each transport that brings a dependency of its own.

# What code inside the project compiles with.
add_library(fp8comm_internal INTERFACE)
target_include_directories(fp8comm_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(
  fp8comm_internal
  INTERFACE FP8COMM_HAS_CUDA=$<BOOL:${FP8COMM_HAS_CUDA}>
            FP8COMM_HAS_NCCL=$<BOOL:${FP8COMM_HAS_NCCL}>
            FP8COMM_HAS_MPI=$<BOOL:${FP8COMM_HAS_MPI}> FP8COMM_VERSION="${PROJECT_VERSION}")
# A switch over a table must list every row.
# A contracted multiply-add would round differently from one compiler to the next.
target_compile_options(
  fp8comm_internal
  INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Werror=switch -Wno-missing-field-initializers
            -ffp-contract=off -fno-trapping-math> $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -fmad=false>)
if(SKBUILD) # GCC 13 warns falsely within fmt 9, once that is compiled from its headers.
  target_compile_options(fp8comm_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-array-bounds>)
endif()

function(fp8comm_library name)
  add_library(fp8comm_${name} STATIC ${ARGN})
  add_library(fp8comm::${name} ALIAS fp8comm_${name})
  set_target_properties(fp8comm_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(fp8comm_${name}
                             PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_features(fp8comm_${name} PUBLIC cxx_std_20)
  target_link_libraries(fp8comm_${name} PRIVATE $<BUILD_INTERFACE:fp8comm_internal>
                                                ${FP8COMM_FMT} Threads::Threads)
endfunction()

fp8comm_library(
  core
  kernels/copy.cpp
  kernels/host/adamw.cpp
  kernels/host/avx2.cpp
  kernels/host/copy.cpp
  kernels/host/kernels.cpp
  kernels/host/operands.cpp
  kernels/host/span_ops.cpp
  kernels/host/sum.cpp
  kernels/piece.cpp
  src/bridge/communicator.cpp
  src/bridge/fsdp.cpp
  src/bridge/runtime.cpp
  src/collectives/all_gather.cpp
  src/collectives/all_to_all.cpp
  src/collectives/barrier.cpp
  src/collectives/broadcast.cpp
  src/collectives/gather_scatter.cpp
  src/collectives/items.cpp
  src/collectives/maximum.cpp
  src/collectives/reduce_ops.cpp
  src/collectives/reductions.cpp
  src/collectives/send_receive.cpp
  src/collectives/split.cpp
  src/communicator/call_cache.cpp
  src/communicator/communicator.cpp
  src/communicator/group.cpp
  src/communicator/health.cpp
  src/communicator/make_threads.cpp
  src/communicator/options.cpp
  src/communicator/peer_links.cpp
  src/communicator/signature.cpp
  src/communicator/work.cpp
  src/execute/executor.cpp
  src/execute/steps.cpp
  src/fsdp/gradients.cpp
  src/fsdp/layout.cpp
  src/fsdp/parameters.cpp
  src/fsdp/scales.cpp
  src/fsdp/traffic.cpp
  src/fsdp/unit.cpp
  src/fsdp/unsharded.cpp
  src/fsdp/weight_gather.cpp
  src/fsdp/weight_layout.cpp
  src/ops/adamw.cpp
  src/ops/cast.cpp
  src/ops/concat.cpp
  src/ops/fill.cpp
  src/ops/operands.cpp
  src/plan/all_to_all.cpp
  src/plan/builder.cpp
  src/plan/call_spec.cpp
  src/plan/gather.cpp
  src/plan/gather_layout.cpp
  src/plan/hierarchy.cpp
  src/plan/hops.cpp
  src/plan/message_layout.cpp
  src/plan/pieces.cpp
  src/plan/reduction.cpp
  src/runtime/arguments.cpp
  src/runtime/device_check.cpp
  src/runtime/launch.cpp
  src/runtime/multi_stream_buffer.cpp
  src/runtime/names.cpp
  src/runtime/parse_size.cpp
  src/runtime/shapes.cpp
  src/runtime/workspace.cpp
  src/transport/call.cpp
  src/transport/mailbox.cpp
  src/transport/nccl_subgroups.cpp
  src/transport/peer/connect.cpp
  src/transport/peer/link.cpp
  src/transport/peer/peer_watchdog.cpp
  src/transport/peer/segment.cpp
  src/transport/peer/signal_pad.cpp
  src/transport/threads.cpp
  src/transport/transport.cpp)
if(FP8COMM_HAS_CUDA)
  target_sources(
    fp8comm_core
    PRIVATE kernels/cuda/adamw.cu
            kernels/cuda/copy.cu
            kernels/cuda/fill.cu
            kernels/cuda/job.cpp
            kernels/cuda/operands.cu
            kernels/cuda/pack.cu
            kernels/cuda/plain_reduce.cu
            kernels/cuda/poison.cu
            kernels/cuda/sum.cu
            kernels/cuda/unpack.cu
            src/runtime/cuda/gpu.cpp
            src/runtime/cuda/gpu_sharing.cpp
            src/runtime/cuda/launch.cpp
            src/runtime/cuda/pointer_query.cpp
            src/runtime/cuda/upload.cpp)
  # The static runtime loads on a machine that has no driver.
  target_link_libraries(fp8comm_core PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(fp8comm_core PRIVATE src/runtime/gpu_absent.cpp)
endif()
# Most files take longer to parse their headers than to compile. The kernels gain nothing from it,
# and their private names clash. CMake merges CUDA files too from 3.31 on.
get_target_property(sources fp8comm_core SOURCES)
list(FILTER sources INCLUDE REGEX "^kernels/host|[.]cu$")
set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(fp8comm_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)

if(FP8COMM_HAS_MPI)
  fp8comm_library(mpi src/communicator/make_mpi.cpp src/transport/mpi.cpp)
  target_link_libraries(fp8comm_mpi PUBLIC fp8comm::core MPI::MPI_CXX)
endif()
if(FP8COMM_HAS_NCCL)
  fp8comm_library(nccl src/communicator/make_nccl.cpp src/transport/nccl.cpp
                  src/transport/watchdog.cpp)
  target_link_libraries(fp8comm_nccl PUBLIC fp8comm::core NCCL::nccl)
endif()
if(FP8COMM_HAS_NCCL AND FP8COMM_HAS_MPI)
  fp8comm_library(nccl_mpi src/communicator/make_nccl_mpi.cpp)
  target_link_libraries(fp8comm_nccl_mpi PUBLIC fp8comm::nccl fp8comm::mpi)
endif()
