// What `lanes` threads do with one row of a table. On the CPU there is one lane.
#pragma once

#include "numeric.h"

namespace arfuse {

// As kernels/rows.py numbers them.
enum Move : int { kGather, kScatter, kScatterAdd };

// Moves row `index` of the packed side from or to row `rows[index]` of the table. No row is named
// twice, so each element has one writer: the result needs no atomics and is always the same.
template <class Dst, class Src>
ARFUSE_INLINE void move_row(Dst* dst, const Src* src, const int64_t* rows, int64_t index,
                            int64_t width, Math<Dst, Src> factor, int move, int lane, int lanes) {
  dst += (move == kGather ? index : rows[index]) * width;
  src += (move == kGather ? rows[index] : index) * width;
  if (move == kScatterAdd) {
    for (int64_t i = lane; i < width; i += lanes) {
      dst[i] = scale_cast<Dst>(Math<Dst, Src>(widen(dst[i])) + widen(src[i]), factor);
    }
  } else {
    for (int64_t i = lane; i < width; i += lanes) dst[i] = scale_cast<Dst>(src[i], factor);
  }
}

template <class Word>
ARFUSE_INLINE bool words_differ(const void* table, const void* base, int64_t row, int64_t bytes,
                                int lane, int lanes) {
  const int64_t words = bytes / sizeof(Word);
  const Word* ours = static_cast<const Word*>(table) + row * words;
  Word bits = 0;
  if (base) {
    const Word* theirs = static_cast<const Word*>(base) + row * words;
    for (int64_t i = lane; i < words; i += lanes) bits |= ours[i] ^ theirs[i];
  } else {
    for (int64_t i = lane; i < words; i += lanes) bits |= ours[i];
  }
  return bits != 0;
}

// Whether this lane finds a bit of the row that is not as in `base`, or is set if `base` is null.
ARFUSE_INLINE bool row_differs(const void* table, const void* base, int64_t row, int64_t bytes,
                               int lane, int lanes) {
  return (uintptr_t(table) | uintptr_t(base) | bytes) % sizeof(uint64_t) == 0
             ? words_differ<uint64_t>(table, base, row, bytes, lane, lanes)
             : words_differ<uint16_t>(table, base, row, bytes, lane, lanes);
}

}  // namespace arfuse
