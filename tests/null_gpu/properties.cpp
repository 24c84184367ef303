// What the device says of itself: it is one card under CUDA 13, of the kind that NULL_GPU_CARD names.
#include <dlfcn.h>

#include <cstring>

#include "device.h"

namespace {

constexpr int kVersion = 13000;
const int kSharedBytesPerMultiprocessor = kMostSharedBytes + (kCard >= 80 ? 1024 : 0);

const std::map<int, int> kAttributes = {
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxBlockDimX, 1024},
    {cudaDevAttrMaxBlockDimY, 1024},
    {cudaDevAttrMaxBlockDimZ, 64},
    {cudaDevAttrMaxGridDimX, 2147483647},
    {cudaDevAttrMaxGridDimY, 65535},
    {cudaDevAttrMaxGridDimZ, 65535},
    {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrClockRate, 1980000},
    {cudaDevAttrMultiProcessorCount, kMultiprocessors},
    {cudaDevAttrMemoryClockRate, 2619000},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
    {cudaDevAttrL2CacheSize, 50 << 20},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrUnifiedAddressing, 1},
    {cudaDevAttrComputeCapabilityMajor, kCard / 10},
    {cudaDevAttrComputeCapabilityMinor, kCard % 10},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kSharedBytesPerMultiprocessor},
    {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMostSharedBytes},
    {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
};

template <class Answer, class Value>
CUresult answer(Answer* place, Value value) {
  *place = (Answer)value;
  return CUDA_SUCCESS;
}

}  // namespace

API int cudaGetDeviceCount(int* count) { return answer(count, 1); }
API int cudaGetDevice(int* index) { return answer(index, 0); }
API int cudaDriverGetVersion(int* version) { return answer(version, kVersion); }
API int cudaRuntimeGetVersion(int* version) { return answer(version, kVersion); }

API int cudaDeviceGetAttribute(int* value, int attribute, int) {
  return answer(value, kAttributes.count(attribute) ? kAttributes.at(attribute) : 0);
}

API int cudaGetDeviceProperties(cudaDeviceProp* its, int) {
  *its = {};
  strcpy(its->name, "null GPU, which computes nothing");
  its->major = kCard / 10, its->minor = kCard % 10;
  its->unifiedAddressing = 1, its->warpSize = 32, its->multiProcessorCount = kMultiprocessors;
  its->totalGlobalMem = 80ull << 30, its->l2CacheSize = 50 << 20, its->memoryBusWidth = 5120;
  its->maxThreadsPerBlock = 1024, its->maxThreadsPerMultiProcessor = 2048, its->maxBlocksPerMultiProcessor = 32;
  its->regsPerBlock = its->regsPerMultiprocessor = 65536;
  its->sharedMemPerBlock = 49152, its->sharedMemPerBlockOptin = kMostSharedBytes;
  its->sharedMemPerMultiprocessor = kSharedBytesPerMultiprocessor;
  for (int axis = 0; axis < 3; axis++) {
    its->maxThreadsDim[axis] = kAttributes.at(cudaDevAttrMaxBlockDimX + axis);
    its->maxGridSize[axis] = kAttributes.at(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

API Error cudaPeekAtLastError() { return last_error; }

API Error cudaGetLastError() {
  Error error = last_error;
  last_error = cudaSuccess;
  return error;
}

API const char* cudaGetErrorString(int error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "error";
  }
}

API const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

API int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (status) *status = 0;
  return answer(function, found ? found : (void*)+[] { return 0; });
}

API CUresult cuDriverGetVersion(int* version) { return answer(version, kVersion); }
API CUresult cuDeviceGet(CUdevice* handle, int index) { return answer(handle, index); }
API CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
API CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, &device()); }
API CUresult cuCtxGetDevice(CUdevice* handle) { return answer(handle, 0); }
API CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, &device()); }
API CUresult cuGetErrorString(CUresult error, const char** text) { return answer(text, cudaGetErrorString(error)); }

API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return (CUresult)cudaDeviceGetAttribute(value, attribute, 0);
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}
