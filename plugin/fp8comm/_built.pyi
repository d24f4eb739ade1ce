VERSION: str
TORCH_VERSION: str
# Both are empty in a build without CUDA. The second is CMake's list, such as "80-real;90".
CUDA_VERSION: str
CUDA_ARCHITECTURES: str
