# Sets NCCL_FOUND and defines NCCL::nccl, since NCCL has no CMake package. It needs CUDAToolkit, and
# serves the installed package too.

if(NOT TARGET NCCL::nccl)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
            PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
               HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    add_library(NCCL::nccl INTERFACE IMPORTED)
    target_include_directories(NCCL::nccl INTERFACE ${NCCL_INCLUDE_DIR})
    target_link_libraries(NCCL::nccl INTERFACE ${NCCL_LIBRARY} CUDA::cudart_static)
  endif()
endif()
if(TARGET NCCL::nccl)
  set(NCCL_FOUND ON)
else()
  set(NCCL_FOUND OFF)
endif()
