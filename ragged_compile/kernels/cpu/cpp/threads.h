// Parallel regions on torch's own OpenMP threads.
//
// `#pragma omp` would link the compiler's runtime, which for clang is not the one that torch loads. Two runtimes fight
// over the cores. So the loader gives us the entry points of torch's, and the loops are shared out here.
//
// Layout: the only shared data is `openmp`, four function pointers that cpu/build.py fills in, in the order given here.

#pragma once

#include "vectors.h"

struct OpenMp {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  void (*barrier)();
  int (*thread_number)();
  int (*thread_count)();
};

extern "C" OpenMp openmp;

// Each thread of a team runs `body`. The team may have fewer threads than were asked for.
template <typename Body>
INLINE void in_parallel(int64_t threads, Body body) {
  openmp.parallel([](void *data) { (*(Body *)data)(); }, &body, threads, 0);
}

struct Share {
  int64_t first, end;
};

// Returns this thread's part of a range that the team divides evenly.
INLINE Share own_share(int64_t first, int64_t end) {
  const int64_t thread = openmp.thread_number();
  const int64_t threads = openmp.thread_count();
  const int64_t each = (end - first) / threads;
  const int64_t left_over = (end - first) % threads;
  const int64_t start = first + thread * each + least(thread, left_over);
  return {start, start + each + (thread < left_over)};
}

// Runs `task` on each index below `count`. A thread that is free takes the next `at_once` of them.
template <typename Task>
INLINE void share_tasks(int64_t threads, int64_t count, int64_t at_once, Task task) {
  int64_t taken = 0;
  in_parallel(threads, [&] {
    for (int64_t first; (first = __atomic_fetch_add(&taken, at_once, __ATOMIC_RELAXED)) < count;)
      for (int64_t index = first; index < least(count, first + at_once); index++) task(index);
  });
}
