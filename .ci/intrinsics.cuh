#pragma once

// Intrinsics of nvcc that clang's CUDA headers lack, declared so that clang-tidy can parse a use.

template <class T>
__device__ void __stwb(T* address, T value);  // NOLINT(bugprone-reserved-identifier)
