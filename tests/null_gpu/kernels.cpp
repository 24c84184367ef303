// Kernels and cuBLAS's products. Each launch is checked against an H100's limits, and computes nothing.
#include "device.h"

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  Stream stream;
};
thread_local std::vector<Configuration> configurations;

struct Blas {
  Stream stream = nullptr;
};

int product(Stream stream) { return enqueue(stream, "kernel gemm") ? 13 : 0; }  // CUBLAS_STATUS_EXECUTION_FAILED

template <class Answer, class Value>
int answer(Answer* place, Value value) {
  *place = (Answer)value;
  return 0;
}

}  // namespace

Error launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, Stream stream) {
  LOCKED;
  bool grid_fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
  bool block_fits = block.x && block.x * block.y * block.z <= 1024 && shared_bytes <= kMostSharedBytes;
  if (!grid_fits || !block_fits) return fail(cudaErrorInvalidConfiguration, "a bad launch of " + device().kernel_names[kernel]);
  if (!device().is_tracing && device().captures.empty()) return cudaSuccess;
  return enqueue(stream, "kernel " + device().kernel_names[kernel].substr(0, 100));
}

// What nvcc's code calls

API void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

API void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, ...) {
  LOCKED;
  device().kernel_names[kernel] = name;
}

API int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, Stream stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, Stream* stream) {
  Configuration last = configurations.back();
  configurations.pop_back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
  return 0;
}

API int __cudaGetKernel(const void** handle, const void* kernel) { return answer(handle, kernel); }

API Error __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes, Stream stream) {
  return launch(kernel, grid, block, shared_bytes, stream);
}

API Error cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes, Stream stream) {
  return launch(kernel, grid, block, shared_bytes, stream);
}

API Error cudaLaunchKernelExC(const cudaLaunchConfig_t* given, const void* kernel, void**) {
  return launch(kernel, given->gridDim, given->blockDim, given->dynamicSmemBytes, given->stream);
}

API int cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return 0;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, ...) { return answer(blocks, 2); }

// What Triton and Inductor call

API CUresult cuModuleLoad(CUmodule* module, const char*) { return (CUresult)answer(module, new int); }
API CUresult cuModuleLoadData(CUmodule* module, const void*) { return (CUresult)answer(module, new int); }

API CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  LOCKED;
  *kernel = (CUfunction) new int;
  device().kernel_names[*kernel] = name;
  return CUDA_SUCCESS;
}

API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return (CUresult)answer(value, 1024);
  return (CUresult)answer(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

API CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return (CUresult)answer(blocks, 2);
}

API CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                            unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void**, void**) {
  return (CUresult)launch(kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream);
}

API CUresult cuLaunchKernelEx(const CUlaunchConfig* given, CUfunction kernel, void**, void**) {
  dim3 grid{given->gridDimX, given->gridDimY, given->gridDimZ}, block{given->blockDimX, given->blockDimY, given->blockDimZ};
  return (CUresult)launch(kernel, grid, block, given->sharedMemBytes, given->hStream);
}

// cuBLAS

API int cublasCreate_v2(Blas** handle) {
  LOCKED;
  return refuse_in_capture("cublasCreate") ? 1 : answer(handle, new Blas);
}

API int cublasSetStream_v2(Blas* handle, Stream stream) { return answer(&handle->stream, stream); }
API int cublasGetMathMode(Blas*, int* mode) { return answer(mode, 0); }
API int cublasGetPointerMode_v2(Blas*, int* mode) { return answer(mode, 0); }

API int cublasGemmEx(Blas* handle) { return product(handle->stream); }
API int cublasGemmStridedBatchedEx(Blas* handle) { return product(handle->stream); }
API int cublasSgemm_v2(Blas* handle) { return product(handle->stream); }
API int cublasSgemmEx(Blas* handle) { return product(handle->stream); }
API int cublasSgemmStridedBatched(Blas* handle) { return product(handle->stream); }
API int cublasDgemm_v2(Blas* handle) { return product(handle->stream); }
API int cublasDgemmStridedBatched(Blas* handle) { return product(handle->stream); }

using Unread = void*;
static const int kAnyHandle = 0;

API size_t cublasLtGetVersion() { return 130101; }
API int cublasLtMatrixLayoutCreate(void** layout) { return answer(layout, &kAnyHandle); }
API int cublasLtMatmulDescCreate(void** description) { return answer(description, &kAnyHandle); }
API int cublasLtMatmulPreferenceCreate(void** preference) { return answer(preference, &kAnyHandle); }

API int cublasLtMatmulAlgoGetHeuristic(Unread, Unread, Unread, Unread, Unread, Unread, Unread, int, Unread, int* found) {
  return answer(found, 1);
}

API int cublasLtMatmul(Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread,
                       Unread, Unread, size_t, Stream stream) {
  return product(stream);
}
