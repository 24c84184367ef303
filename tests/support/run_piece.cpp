// Runs one piece where there is no Python, as under an emulator. It reads sized blobs: the piece, then its tensors.
// It writes the tensors back.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../../ragged_compile/kernels/cpu/cpp/threads.h"

extern "C" int64_t workspace_bytes(const void *, int64_t, int64_t);
extern "C" void run_piece(const void *, char *const *, int64_t, int64_t, char *);

int main(int, char **arguments) {
  // There is no torch here to lend its threads, so each team has one.
  openmp = {[](void (*body)(void *), void *data, unsigned, unsigned) { body(data); }, [] {}, [] { return 0; }, [] { return 1; }};
  std::vector<char *> blobs;
  std::vector<int64_t> sizes;
  for (int64_t size; fread(&size, 8, 1, stdin); sizes.push_back(size))
    if (blobs.push_back((char *)malloc(size)), !fread(blobs.back(), size, 1, stdin)) return 1;
  const int64_t rows = atoi(arguments[1]), schedule[] = {(int64_t)blobs[0], false, atoi(arguments[2])};
  run_piece(schedule, &blobs[1], rows, 2, (char *)aligned_alloc(64, workspace_bytes(schedule, rows, 2) / 64 * 64 + 64));
  for (size_t i = 1; i < blobs.size(); i++) fwrite(blobs[i], sizes[i], 1, stdout);
}
