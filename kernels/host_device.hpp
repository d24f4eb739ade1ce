#pragma once

// Lets one definition serve the host compiler and nvcc.

#ifdef __CUDACC__
#define FP8COMM_HOST_DEVICE __host__ __device__ __forceinline__
/// Stands before a template whose argument may be a function for only one of the two sides.
#define FP8COMM_ANY_CALLEE _Pragma("nv_exec_check_disable")
#else
#define FP8COMM_HOST_DEVICE inline
#define FP8COMM_ANY_CALLEE
#endif
