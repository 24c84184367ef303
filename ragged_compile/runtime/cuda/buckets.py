"""Rounds a call's tokens and sequences up to the sizes that graphs are captured at."""

import bisect

from ragged_compile.core.options import Options

_LIVE_SEQUENCES = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256


def narrow_size(count: int, size: int, segments: int) -> int:
    """Returns the size of a narrow row set in a bucket of `size`. It takes only two values, to keep captures few."""
    return segments if count <= segments <= size else size


class Buckets:
    """The token counts and the segment counts that one program's graphs are captured at."""

    def __init__(self, options: Options, least_segments: int, is_step: bool = False) -> None:
        self.sizes = options.token_buckets
        if is_step:  # A decode step has one token for each live sequence.
            most = options.max_segments or _LIVE_SEQUENCES[-1]
            self.sizes = (*(size for size in _LIVE_SEQUENCES if size < most), most)
        self.largest = self.sizes[-1]
        self._bound, self._least_segments = options.max_segments, least_segments

    def size_for(self, tokens: int) -> int:
        """Returns the smallest bucket that holds the tokens, or their own count if none does."""
        return self.sizes[bisect.bisect_left(self.sizes, tokens)] if 0 < tokens <= self.largest else tokens

    def segments_for(self, sequences: int) -> int:
        """Returns how many segments a full graph for this many sequences holds, or 0 if `max_segments` rules it out."""
        if self._bound:
            return self._bound if sequences <= self._bound else 0
        return max(self._least_segments, 1 << (sequences - 1).bit_length())

    def serve_up_to(self, sequences: int) -> None:
        """Makes smaller batches share the full graphs of a batch with this many sequences."""
        self._least_segments = self.segments_for(sequences)
