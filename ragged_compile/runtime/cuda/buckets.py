"""Rounds a call's tokens and sequences up to the sizes that graphs are captured at."""

import bisect

from ragged_compile.core.options import Options

_LIVE_SEQUENCES = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256


class Buckets:
    def __init__(self, options: Options, least_segments: int, is_step: bool = False) -> None:
        """A decode step's tokens are its live sequences."""
        self.sizes = options.token_buckets
        if is_step:
            most = options.max_segments or _LIVE_SEQUENCES[-1]
            self.sizes = (*(size for size in _LIVE_SEQUENCES if size < most), most)
        self.largest = self.sizes[-1]
        self._bound, self._least_segments = options.max_segments, least_segments

    def size_for(self, tokens: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, tokens)] if 0 < tokens <= self.largest else tokens

    def segments_for(self, rows: int) -> int:
        """Of a full graph for that many sequences; 0 if `max_segments` rules one out."""
        if self._bound:
            return self._bound if rows <= self._bound else 0
        return max(self._least_segments, 1 << (rows - 1).bit_length())

    def serve_up_to(self, rows: int) -> None:
        """Smaller batches will share the graphs of this one."""
        self._least_segments = self.segments_for(rows)
