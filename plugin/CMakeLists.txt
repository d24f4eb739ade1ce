include(Torch.cmake)

Python_add_library(
  fp8comm_plugin MODULE WITH_SOABI
  csrc/account.cpp
  csrc/backend.cpp
  csrc/backend_calls.cpp
  csrc/backend_moves.cpp
  csrc/backend_reductions.cpp
  csrc/bind_backend.cpp
  csrc/bind_copies.cpp
  csrc/bind_core.cpp
  csrc/bind_fsdp.cpp
  csrc/bind_optim.cpp
  csrc/coalescing.cpp
  csrc/completion.cpp
  csrc/compression.cpp
  csrc/core_side.cpp
  csrc/done_work.cpp
  csrc/fsdp_unit.cpp
  csrc/group_communicator.cpp
  csrc/group_transport.cpp
  csrc/joint_work.cpp
  csrc/module.cpp
  csrc/nodes.cpp
  csrc/operand.cpp
  csrc/parts.cpp
  csrc/policy.cpp
  csrc/request.cpp
  csrc/retyped_work.cpp
  csrc/run_request.cpp
  csrc/streams.cpp
  csrc/torch_allocator.cpp
  csrc/views.cpp)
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
