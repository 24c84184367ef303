// Streams, events and graphs. The rules of a capture are those of CUDA's documentation.
#include "device.h"

namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local char this_thread;

Error invalidate(Graph* graph, const std::string& call) {
  graph->is_invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported, call + " during a capture");
}

template <class Handle>
Error create(Handle* handle) {
  *handle = new int;
  return cudaSuccess;
}

}  // namespace

Graph* capture_on(Stream stream) {
  auto found = device().captures.find(stream);
  return found == device().captures.end() ? nullptr : found->second;
}

Error refuse_in_capture(const char* call) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& [stream, graph] : device().captures) {
    bool is_own = graph->thread == &this_thread && graph->mode != cudaStreamCaptureModeRelaxed;
    bool both_global = thread_mode == cudaStreamCaptureModeGlobal && graph->mode == cudaStreamCaptureModeGlobal;
    if (is_own || both_global) return invalidate(graph, call);
  }
  return cudaSuccess;
}

Error enqueue(Stream stream, const std::string& work) {
  LOCKED;
  if (Graph* graph = capture_on(stream)) {
    if (graph->is_invalid) return last_error = cudaErrorStreamCaptureInvalidated;
    graph->nodes.push_back(work);
    return cudaSuccess;
  }
  for (auto& [other, graph] : device().captures) {
    if (graph->thread == &this_thread) device().faults += work + " escaped its thread's capture\n";
  }
  note(work);
  return cudaSuccess;
}

API Error cudaStreamCreate(Stream* stream) { return create(stream); }
API Error cudaStreamCreateWithFlags(Stream* stream, unsigned) { return create(stream); }
API Error cudaStreamCreateWithPriority(Stream* stream, unsigned, int) { return create(stream); }

API Error cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

API Error cudaStreamSynchronize(Stream stream) {
  LOCKED;
  if (Graph* graph = capture_on(stream)) return invalidate(graph, "cudaStreamSynchronize");
  note("sync stream");
  return refuse_in_capture("cudaStreamSynchronize");
}

// It waits for every stream, so it breaks a capture in any thread and any mode.
API Error cudaDeviceSynchronize() {
  LOCKED;
  for (auto& [stream, graph] : device().captures) return invalidate(graph, "cudaDeviceSynchronize");
  note("sync device");
  return cudaSuccess;
}

API Error cudaEventCreate(void** event) { return create(event); }
API Error cudaEventCreateWithFlags(void** event, unsigned) { return create(event); }

API Error cudaEventDestroy(int* event) {
  delete event;
  return cudaSuccess;
}

API Error cudaEventQuery(void*) {
  LOCKED;
  return refuse_in_capture("cudaEventQuery");
}

API Error cudaEventSynchronize(void*) {
  LOCKED;
  note("sync event");
  return refuse_in_capture("cudaEventSynchronize");
}

API Error cudaEventElapsedTime(float* milliseconds, void*, void*) {
  *milliseconds = 10;  // long enough to keep autotuners' loops short
  return cudaSuccess;
}

API Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

API Error cudaStreamBeginCapture(Stream stream, cudaStreamCaptureMode mode) {
  LOCKED;
  static size_t ids = 0;
  if (!stream || capture_on(stream)) return fail(cudaErrorIllegalState, "a capture began on an unfit stream");
  device().captures[stream] = new Graph{{}, mode, &this_thread, ++ids};
  return cudaSuccess;
}

API Error cudaStreamEndCapture(Stream stream, Graph** result) {
  LOCKED;
  Graph* graph = capture_on(stream);
  if (!graph) return fail(cudaErrorIllegalState, "a capture ended that never began");
  device().captures.erase(stream);
  *result = graph->is_invalid ? nullptr : graph;
  return graph->is_invalid ? last_error = cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

API Error cudaStreamIsCapturing(Stream stream, cudaStreamCaptureStatus* status) {
  LOCKED;
  Graph* graph = capture_on(stream);
  *status = cudaStreamCaptureStatusNone;
  if (graph) *status = graph->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

API Error cudaStreamGetCaptureInfo(Stream stream, cudaStreamCaptureStatus* status, unsigned long long* id, Graph** result,
                                   void** dependencies, void** edges, size_t* count) {
  LOCKED;
  Graph* graph = capture_on(stream);
  if (id) *id = graph ? graph->id : 0;
  if (result) *result = graph;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

API Error cudaGraphGetNodes(Graph* graph, void*, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

API Error cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  *executable = graph;
  return cudaSuccess;
}

API Error cudaGraphExecDestroy(Graph*) {
  LOCKED;
  return refuse_in_capture("cudaGraphExecDestroy");
}

API Error cudaGraphLaunch(Graph* graph, Stream stream) {
  LOCKED;
  if (Graph* outer = capture_on(stream)) return invalidate(outer, "cudaGraphLaunch");
  if (device().is_tracing) {
    note("replay");
    for (auto& node : graph->nodes) note("captured " + node);
  }
  return cudaSuccess;
}
