// How a grid of threads shares one scale-and-cast. The tests run this same code on the CPU.
#pragma once

#include "numeric.h"

namespace arfuse {

constexpr int kAccessBytes = 16;

// Elements per pack: the narrower side makes one 16-byte access, the wider side several.
template <class Dst, class Src>
constexpr int kLanes = kAccessBytes / (sizeof(Dst) < sizeof(Src) ? sizeof(Dst) : sizeof(Src));

struct alignas(kAccessBytes) Access {
  uint32_t words[kAccessBytes / 4];
};

template <class T, int Lanes>
union Pack {
  static constexpr int kAccesses = Lanes * sizeof(T) / kAccessBytes;
  T lanes[Lanes];
  Access accesses[kAccesses];
};

// `head` single elements, then `packs` packs that are aligned on both sides, then single elements.
struct Split {
  int64_t head;
  int64_t packs;
  int64_t singles;  // the head included
};

template <class Dst, class Src>
ARFUSE_INLINE Split split(const Dst* dst, const Src* src, int64_t count) {
  constexpr int lanes = kLanes<Dst, Src>;
  for (int64_t head = 0; head < lanes && head < count; ++head) {
    if ((uintptr_t(dst + head) | uintptr_t(src + head)) % kAccessBytes == 0) {
      const int64_t packs = (count - head) / lanes;
      return {head, packs, count - packs * lanes};
    }
  }
  return {0, 0, count};  // the two sides never line up
}

// The share of thread `thread` of `threads`. `dst` may be `src`.
template <class Dst, class Src>
ARFUSE_INLINE void scale_cast_share(Dst* dst, const Src* src, Split parts, Math<Dst, Src> factor,
                                    int64_t thread, int64_t threads) {
  constexpr int lanes = kLanes<Dst, Src>;
  for (int64_t pack = thread; pack < parts.packs; pack += threads) {
    const int64_t first = parts.head + pack * lanes;
    Pack<Src, lanes> in;
    Pack<Dst, lanes> out;
    for (int i = 0; i < in.kAccesses; ++i) {
      in.accesses[i] = reinterpret_cast<const Access*>(src + first)[i];
    }
    for (int i = 0; i < lanes; ++i) out.lanes[i] = scale_cast<Dst>(in.lanes[i], factor);
    for (int i = 0; i < out.kAccesses; ++i) {
      reinterpret_cast<Access*>(dst + first)[i] = out.accesses[i];
    }
  }
  for (int64_t single = thread; single < parts.singles; single += threads) {
    const int64_t i = single < parts.head ? single : single + parts.packs * lanes;
    dst[i] = scale_cast<Dst>(src[i], factor);
  }
}

}  // namespace arfuse
