// Memory and copies, which are real; and what Python reads of the device.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "device.h"

namespace {

constexpr size_t kAddressSpace = 1ull << 38, kPage = 2 << 20;

char* reserve(int protection) {
  return static_cast<char*>(mmap(nullptr, kAddressSpace, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

char* bytes_of(const void* address) {
  char* at = (char*)address;
  return on_device(at) ? device().shadow + (at - device().memory) : at;
}

}  // namespace

thread_local Error last_error = cudaSuccess;

Device::Device() : memory(reserve(PROT_NONE)), shadow(reserve(PROT_READ | PROT_WRITE)) {
  used = kPage - (size_t)memory % kPage;
}

Device& device() {
  static Device* only = new Device;  // never destroyed, as libraries call in while the process exits
  return *only;
}

bool on_device(const void* address) { return address >= device().memory && address < device().memory + kAddressSpace; }

bool is_pinned(const void* address) {
  auto block = device().pinned.upper_bound((char*)address);
  return block != device().pinned.begin() && (--block, address < block->first + block->second);
}

void note(const std::string& event) {
  if (device().is_tracing) device().trace += event + "\n";
}

Error fail(Error error, const std::string& why) {
  device().faults += why + "\n";
  return last_error = error;
}

API long null_shadow_offset() { return device().shadow - device().memory; }
API void null_drop_copies(int drops) { device().drops_copies = drops; }
API const char* null_trace() { return device().trace.c_str(); }
API const char* null_faults() { return device().faults.c_str(); }
API void null_clear_faults() { device().faults.clear(); }

API void null_set_tracing(int is_tracing) {
  LOCKED;
  device().is_tracing = is_tracing;
  if (is_tracing) device().trace.clear();
}

API Error cudaMalloc(char** address, size_t size) {
  LOCKED;
  if (Error error = refuse_in_capture("cudaMalloc")) return error;
  *address = device().memory + device().used;
  device().allocated[*address] = size;
  device().used += round_up(size, kPage);
  return cudaSuccess;
}

API Error cudaFree(char* address) {
  LOCKED;
  if (!address) return cudaSuccess;
  if (Error error = refuse_in_capture("cudaFree")) return error;
  madvise(bytes_of(address), device().allocated[address], MADV_DONTNEED);
  device().allocated.erase(address);
  return cudaSuccess;
}

API Error cudaHostAlloc(char** address, size_t size, unsigned) {
  LOCKED;
  if (Error error = refuse_in_capture("cudaHostAlloc")) return error;
  *address = static_cast<char*>(aligned_alloc(4096, round_up(size, 4096)));
  device().pinned[*address] = size;
  return cudaSuccess;
}

API Error cudaFreeHost(char* address) {
  LOCKED;
  device().pinned.erase(address);
  free(address);
  return cudaSuccess;
}

API Error cudaMemGetInfo(size_t* available, size_t* total) {
  *available = 70ull << 30, *total = 80ull << 30;
  return cudaSuccess;
}

API Error cudaGetSymbolAddress(void** address, const void*) {
  *address = device().memory;
  return cudaSuccess;
}

API Error cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* address) {
  LOCKED;
  *attributes = {};
  attributes->devicePointer = address;
  if (on_device(address)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned(address)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

API Error cudaMemcpyAsync(void* to, const void* from, size_t size, int, Stream stream) {
  LOCKED;
  auto is_pageable = [](const void* address) { return !on_device(address) && !is_pinned(address); };
  std::string work = std::string("copy ") + (on_device(from) ? "D2" : "H2") + (on_device(to) ? "D" : "H");
  if (capture_on(stream)) {
    if (is_pageable(to) || is_pageable(from)) device().faults += "captured a copy of pageable memory\n";
  } else if (!(device().drops_copies && on_device(to))) {
    memmove(bytes_of(to), bytes_of(from), size);
  }
  return enqueue(stream, work);
}

API Error cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  LOCKED;
  if (Error error = refuse_in_capture("cudaMemcpy")) return error;
  note("sync copy");
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

API Error cudaMemsetAsync(void* address, int value, size_t size, Stream stream) {
  LOCKED;
  if (!capture_on(stream) && !device().drops_copies) memset(bytes_of(address), value, size);
  return enqueue(stream, "kernel memset");
}

API CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute question, CUdeviceptr pointer) {
  LOCKED;
  void* address = (void*)pointer;
  if (!on_device(address) && !is_pinned(address)) return CUDA_ERROR_INVALID_VALUE;
  if (question == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    *(CUdeviceptr*)answer = pointer;
  } else {
    *(int*)answer = question == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  }
  return CUDA_SUCCESS;
}

API CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* questions, void** answers, CUdeviceptr pointer) {
  for (unsigned at = 0; at < count; at++) cuPointerGetAttribute(answers[at], questions[at], pointer);
  return CUDA_SUCCESS;
}
