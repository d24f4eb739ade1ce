# It stands in for NCCL under LD_PRELOAD, so it takes NCCL's header but not its library.
add_library(fp8comm_emulator MODULE nccl_api.cpp echo.cpp wire.cu)
target_include_directories(fp8comm_emulator SYSTEM PRIVATE
                           $<TARGET_PROPERTY:NCCL::nccl,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(fp8comm_emulator PRIVATE fp8comm_internal CUDA::cudart_static)
# Its static CUDA runtime must not take the place of PyTorch's.
target_link_options(fp8comm_emulator PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(fp8comm_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                  ${PROJECT_BINARY_DIR}/lib)
