include(Torch.cmake)

Python_add_library(
  fp8comm_plugin MODULE WITH_SOABI
  csrc/backend/backend.cpp
  csrc/backend/compression.cpp
  csrc/backend/data_movement.cpp
  csrc/backend/done_work.cpp
  csrc/backend/recipe_choice.cpp
  csrc/backend/reductions.cpp
  csrc/backend/request.cpp
  csrc/backend/retyped_work.cpp
  csrc/backend/routing.cpp
  csrc/backend/run_request.cpp
  csrc/backend/side_communicator.cpp
  csrc/backend/tensor_lists.cpp
  csrc/bindings/bind_backend.cpp
  csrc/bindings/bind_copies.cpp
  csrc/bindings/bind_core.cpp
  csrc/bindings/bind_fsdp.cpp
  csrc/bindings/bind_linear.cpp
  csrc/bindings/bind_optim.cpp
  csrc/bindings/module.cpp
  csrc/fsdp/matmul_operands.cpp
  csrc/fsdp/tile_linear.cpp
  csrc/fsdp/tile_matmuls.cpp
  csrc/fsdp/unit_collectives.cpp
  csrc/ops/completion.cpp
  csrc/ops/group_communicator.cpp
  csrc/ops/operand.cpp
  csrc/ops/stats_source.cpp
  csrc/ops/streams.cpp
  csrc/ops/torch_allocator.cpp
  csrc/ops/views.cpp
  csrc/transport/coalescing.cpp
  csrc/transport/group_transport.cpp
  csrc/transport/joint_work.cpp
  csrc/transport/nccl_links.cpp
  csrc/transport/nodes.cpp)
# Parsing PyTorch's headers is most of the build, so it is done once for all the files.
set_target_properties(fp8comm_plugin PROPERTIES OUTPUT_NAME _C UNITY_BUILD ON
                                                UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(fp8comm_plugin PRIVATE fp8comm::core fp8comm_internal fp8comm_torch)
# The core does the work; optimizing the bindings harder only makes the build longer.
target_compile_options(fp8comm_plugin PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
# The core's static CUDA runtime must not mix with the one that PyTorch has loaded.
target_link_options(fp8comm_plugin PRIVATE LINKER:--exclude-libs,ALL)

if(FP8COMM_HAS_CUDA)
  set(cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
endif()
file(CONFIGURE OUTPUT _built.py CONTENT [[
VERSION = "${PROJECT_VERSION}"
TORCH_VERSION = "${TORCH_VERSION}"
CUDA_VERSION = "${cuda_version}"
CUDA_ARCHITECTURES = "${architectures}"
]])
install(TARGETS fp8comm_plugin LIBRARY DESTINATION fp8comm COMPONENT plugin)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_built.py DESTINATION fp8comm COMPONENT plugin)
