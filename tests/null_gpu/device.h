// The state of the null GPU, which the stand-ins for the CUDA runtime, the driver and cuBLAS share.
#pragma once

#include <cuda.h>
#include <driver_types.h>
#include <vector_types.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))
#define LOCKED std::lock_guard<std::recursive_mutex> guard(device().lock)

using Error = cudaError_t;
using Stream = void*;
using Blocks = std::map<char*, size_t>;  // sizes, by first address

// The card is a T4 (75), an A10 (86) or an H100 (90).
const int kCard = getenv("NULL_GPU_CARD") ? atoi(getenv("NULL_GPU_CARD")) : 90;
const int kMultiprocessors = kCard == 75 ? 40 : kCard == 86 ? 72 : 132;
const int kMostSharedBytes = kCard == 75 ? 65536 : kCard == 86 ? 101376 : 232448;

struct Graph {
  std::vector<std::string> nodes;
  cudaStreamCaptureMode mode;
  const void* thread;  // that captures it
  size_t id;
  bool is_invalid = false;
};

struct Device {
  std::recursive_mutex lock;
  // As on a GPU, the host can't read a device address. Its bytes lie at the same offset in `shadow`.
  char *memory, *shadow;
  size_t used = 0;
  Blocks allocated, pinned;
  std::unordered_map<const void*, std::string> kernel_names;
  std::map<Stream, Graph*> captures;
  bool is_tracing = false;
  bool drops_copies = false;  // for timing: on a GPU the host doesn't move those bytes
  std::string trace, faults;  // a line for each

  Device();
};

Device& device();
extern thread_local Error last_error;

bool on_device(const void* address);
bool is_pinned(const void* address);
void note(const std::string& event);
Error fail(Error error, const std::string& why);

Graph* capture_on(Stream stream);
// For the calls that CUDA's documentation names as potentially unsafe during a capture.
Error refuse_in_capture(const char* call);
Error enqueue(Stream stream, const std::string& work);
Error launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, Stream stream);
