// The work on one group of 32 values, for a CUDA thread or any processor. tile.h has the terms.
#pragma once

#include "numeric.h"

namespace arfuse::packing {

constexpr int kGroupValues = 32;
constexpr uint32_t kOnes = 0x01010101;

#define ARFUSE_FOR(i, count) ARFUSE_UNROLL for (int i = 0; i < (count); ++i)

ARFUSE_INLINE int ones_in(uint32_t x) {
#ifdef __CUDA_ARCH__
  return __popc(x);
#else
  return __builtin_popcount(x);
#endif
}

// `Avx2` in packing_x86.cpp has the same members.
template <class Team>
struct Scalar {
  // The arithmetic on values goes a lane at a time. Here a lane is one value.
  using Lane = uint32_t;
  using Floats = float;
  static constexpr int kLanes = kGroupValues;

  struct Values {
    Lane lanes[kLanes];
  };
  struct Halves {
    uint32_t words[16];
  };
  // A byte for each value. The operators work on whole words, so no byte may carry or borrow.
  struct Bytes {
    uint32_t words[8];

#define ARFUSE_OPERATOR(op)                                     \
  friend ARFUSE_DEVICE Bytes operator op(Bytes a, Bytes b) {    \
    ARFUSE_FOR(i, 8) a.words[i] = a.words[i] op b.words[i];     \
    return a;                                                   \
  }                                                             \
  friend ARFUSE_DEVICE Bytes operator op(Bytes a, uint32_t b) { \
    ARFUSE_FOR(i, 8) a.words[i] = a.words[i] op b;              \
    return a;                                                   \
  }                                                             \
  friend ARFUSE_DEVICE Bytes operator op(uint32_t a, Bytes b) { \
    ARFUSE_FOR(i, 8) b.words[i] = a op b.words[i];              \
    return b;                                                   \
  }
    ARFUSE_OPERATOR(+)
    ARFUSE_OPERATOR(-)
    ARFUSE_OPERATOR(&)
    ARFUSE_OPERATOR(|)
    ARFUSE_OPERATOR(<<)
    ARFUSE_OPERATOR(>>)
#undef ARFUSE_OPERATOR

    ARFUSE_DEVICE uint32_t operator[](int i) const { return words[i / 4] >> i % 4 * 8 & 255; }
  };

  // Values and their arithmetic. An fp16 keeps its 5 bits of exponent, so that no bit is changed.

  ARFUSE_DEVICE static Lane from_half(uint32_t x) {
    return (x & 0x8000) << 16 | (x & 0x7fff) << 13;
  }
  ARFUSE_DEVICE static uint32_t to_half(Lane x) { return (x >> 16 & 0x8000) | (x >> 13 & 0x7fff); }
  ARFUSE_DEVICE static Floats widen_half(Lane x) { return widen(Half{uint16_t(to_half(x))}); }
  ARFUSE_DEVICE static Lane round_to_half(Floats x) { return from_half(arfuse::to_half(x).bits); }
  ARFUSE_DEVICE static Lane round_to_bfloat16(Floats x) { return Lane{to_bfloat16(x).bits} << 16; }
  // No product may be fused with a later sum, or two ranks would round differently.
  ARFUSE_DEVICE static Floats multiply(Floats x, float factor) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(x, factor);
#else
    return x * factor;  // the build has -ffp-contract=off
#endif
  }

  ARFUSE_DEVICE static Values load(const void* from, int type) {
    Values values;
    if (type == kFloat) return load_aligned<kLanes>(values.lanes, from), values;
    uint32_t pairs[16];
    load_aligned<16>(pairs, from);
    if (type == kHalf) {
      ARFUSE_FOR(i, kLanes) values.lanes[i] = from_half(pairs[i / 2] >> i % 2 * 16);
    } else {
      ARFUSE_FOR(i, kLanes)
        values.lanes[i] = i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16;
    }
    return values;
  }

  ARFUSE_DEVICE static void store(void* to, const Values& values, int type) {
    const Lane* x = values.lanes;
    if (type == kFloat) return store_aligned<kLanes>(to, x);
    uint32_t pairs[16];
    if (type == kHalf) {
      ARFUSE_FOR(i, 16) pairs[i] = to_half(x[2 * i]) | to_half(x[2 * i + 1]) << 16;
    } else {
      ARFUSE_FOR(i, 16) pairs[i] = pick<0x7632>(x[2 * i], x[2 * i + 1]);
    }
    store_aligned<16>(to, pairs);
  }

  // Zeros. A mask has a bit for each value.

  // A quick test, which a subnormal may pass too.
  ARFUSE_DEVICE static bool may_have_zero(const Values& values) {
    Bytes signs, exponents;
    Halves lows;
    split(values, signs, exponents, lows);  // work that the compiler shares with the later call
    uint32_t borrows = 0;
    ARFUSE_FOR(i, 8) borrows |= (exponents.words[i] - kOnes) & ~exponents.words[i];
    return borrows & 0x80808080;
  }

  ARFUSE_DEVICE static uint32_t nonzero(const Values& values) {
    uint32_t mask = 0;
    ARFUSE_FOR(i, kLanes) mask |= values.lanes[i] << 1 ? 1u << i : 0;
    return mask;
  }

  ARFUSE_DEVICE static uint32_t negative(const Values& values) {
    uint32_t mask = 0;
    ARFUSE_FOR(i, kLanes) mask |= values.lanes[i] >> 31 << i;
    return mask;
  }

  // These two take the values that are kept as `words[start]` and those that follow it.
  template <class Words>
  ARFUSE_DEVICE static void close_up(Words words, uint32_t start, const Values& values,
                                     uint32_t kept) {
    ARFUSE_FOR(i, kLanes) {
      if (kept >> i & 1) words[start++] = values.lanes[i];
    }
  }

  template <class Words>
  ARFUSE_DEVICE static Values open_up(Words words, uint32_t start, uint32_t kept,
                                      uint32_t negative) {
    Values values;
    ARFUSE_FOR(i, kLanes) {
      const uint32_t next = words[start], is_kept = kept >> i & 1;
      values.lanes[i] = is_kept ? next : negative >> i << 31, start += is_kept;
    }
    return values;
  }

  // The parts of a value.

  // Returns the largest exponent.
  ARFUSE_DEVICE static uint32_t split(const Values& values, Bytes& signs, Bytes& exponents,
                                      Halves& lows) {
    uint32_t largest = 0;  // in its first byte, whatever follows
    ARFUSE_FOR(i, 8) {
      const Lane* x = values.lanes + 4 * i;
      const uint32_t a = pick<0x7362>(x[0], x[1]), b = pick<0x7362>(x[2], x[3]);
      const uint32_t next = pick<0x5410>(a, b), top = pick<0x7632>(a, b);
      exponents.words[i] = (top << 1 & 0xfefefefe) | (next >> 7 & kOnes);
      signs.words[i] = (top & 0x80808080) | (next & 0x7f7f7f7f);
      ARFUSE_FOR(j, 4) {
        const uint32_t moved = exponents.words[i] << 8 * j;
        largest = moved > largest ? moved : largest;
      }
      lows.words[2 * i] = pick<0x5410>(x[0], x[1]),
                     lows.words[2 * i + 1] = pick<0x5410>(x[2], x[3]);
    }
    return largest >> 24;
  }

  ARFUSE_DEVICE static Values join(Bytes signs, Bytes exponents, const Halves& lows) {
    const Bytes top = (signs & 0x80808080u) | (exponents >> 1 & 0x7f7f7f7fu);
    const Bytes next = (exponents << 7 & 0x80808080u) | (signs & 0x7f7f7f7fu);
    Values values;
    ARFUSE_FOR(i, 16) {
      const uint32_t a = next.words[i / 2], b = top.words[i / 2];
      const uint32_t highs = i % 2 ? pick<0x7362>(a, b) : pick<0x5140>(a, b);
      values.lanes[2 * i] = pick<0x5410>(lows.words[i], highs);
      values.lanes[2 * i + 1] = pick<0x7632>(lows.words[i], highs);
    }
    return values;
  }

  ARFUSE_DEVICE static bool has_bits(const Halves& lows, uint32_t bits) {
    uint32_t any = 0;
    ARFUSE_FOR(i, 16) any |= lows.words[i];
    return any & bits * 0x10001;
  }

  ARFUSE_DEVICE static Bytes high_bytes(const Halves& lows) {
    Bytes bytes;
    ARFUSE_FOR(i, 8) bytes.words[i] = pick<0x7531>(lows.words[2 * i], lows.words[2 * i + 1]);
    return bytes;
  }

  ARFUSE_DEVICE static Halves with_high_bytes(Bytes bytes) {
    Halves lows;
    ARFUSE_FOR(i, 8) {
      lows.words[2 * i] = pick<0x1404>(bytes.words[i], 0);
      lows.words[2 * i + 1] = pick<0x3424>(bytes.words[i], 0);
    }
    return lows;
  }

  // The bits of each half, from its highest down to its last 1.
  ARFUSE_DEVICE static Bytes lengths(const Halves& lows) {
    Bytes found = {};
    ARFUSE_FOR(i, kLanes) {
      const uint32_t x = i % 2 ? lows.words[i / 2] & 0xffff0000 : lows.words[i / 2] << 16;
      found.words[i / 4] += uint32_t(ones_in(x | -x)) << i % 4 * 8;
    }
    return found;
  }

  // Bytes, and the words of a code.

  ARFUSE_DEVICE static Bytes repeat(uint32_t byte) { return Bytes{} + byte * kOnes; }

  // Adds up the bytes of up to 32 groups.
  struct Sum {
    uint32_t total = 0;

    ARFUSE_DEVICE void add(Bytes bytes) {
      uint32_t pairs = 0;
      ARFUSE_FOR(i, 8) pairs += (bytes.words[i] & 0xff00ff) + pick<0x4341>(bytes.words[i], 0);
      total += (pairs + (pairs >> 16)) & 0xffff;
    }
    ARFUSE_DEVICE uint32_t value() const { return total; }
  };

  // The mask of one bit of each byte, and bytes of 0 or 1 from such a mask.
  ARFUSE_DEVICE static uint32_t plane(Bytes bytes, int bit) {
    uint32_t mask = 0;
    ARFUSE_FOR(i, 8) mask |= (bytes.words[i] >> bit & kOnes) * 0x10204080 >> 28 << 4 * i;
    return mask;
  }

  ARFUSE_DEVICE static Bytes spread(uint32_t mask) {
    Bytes bytes;
    ARFUSE_FOR(i, 8) bytes.words[i] = (mask >> 4 * i & 15) * 0x204081 & kOnes;
    return bytes;
  }

  ARFUSE_DEVICE static Bytes load_bytes(const uint32_t* from) {
    Bytes bytes;
    ARFUSE_FOR(i, 8) bytes.words[i] = from[i];
    return bytes;
  }

  ARFUSE_DEVICE static void store_bytes(uint32_t* to, Bytes bytes) {
    ARFUSE_FOR(i, 8) to[i] = bytes.words[i];
  }

  ARFUSE_DEVICE static Halves load_halves(const uint32_t* from) {
    Halves halves;
    ARFUSE_FOR(i, 16) halves.words[i] = from[i];
    return halves;
  }

  ARFUSE_DEVICE static void store_halves(uint32_t* to, const Halves& halves) {
    ARFUSE_FOR(i, 16) to[i] = halves.words[i];
  }

  // Loads the bytes from `at` on, and those from one byte earlier.
  ARFUSE_DEVICE static void load_neighbours(const uint8_t* at, Bytes& here, Bytes& before) {
    load_aligned<8>(here.words, at);
    before.words[0] = here.words[0] << 8 | at[-1];
    ARFUSE_FOR(i, 7) before.words[i + 1] = pick<0x6543>(here.words[i], here.words[i + 1]);
  }

  // Bit streams. Each word fills from its lowest bit, and starts as zero.

  // It stores the words that it completes. Once all members have, `finish` adds the rest to the
  // word that the next one has begun.
  class Writer {
   public:
    ARFUSE_DEVICE Writer(uint32_t* stream, uint32_t at) : word_(stream + at / 32), used_(at % 32) {}

    // Up to 32 bits.
    ARFUSE_DEVICE void put(uint32_t bits, uint32_t count) {
      const uint32_t word = pending_ | bits << used_, rest = bits >> 1 >> (31 - used_);
      const uint32_t end = used_ + count, is_full = end / 32;
      if (is_full) *word_ = word;
      word_ += is_full, pending_ = is_full ? rest : word, used_ = end % 32;
    }

    ARFUSE_DEVICE void finish() {
      if (pending_) Team::merge_into(word_, pending_);
    }

   private:
    uint32_t* word_;
    uint32_t used_, pending_ = 0;
  };

  // For each count, so many zeros and a one.
  ARFUSE_DEVICE static void put_unary(Writer& out, Bytes counts) {
    ARFUSE_FOR(i, 8) {
      uint32_t four = counts.words[i];
      const uint32_t places = four * kOnes + 0x03020100;
      if ((places | four) & 0xe0e0e0e0) {  // they do not fit a word
        ARFUSE_ROLLED for (int j = 0; j < 4; ++j, four >>= 8) {
          ARFUSE_ROLLED for (uint32_t word = 0; word < four / 32 % 8; ++word) out.put(0, 32);
          out.put(1u << four % 32, four % 32 + 1);
        }
      } else {
        uint32_t bits = 0;
        ARFUSE_FOR(j, 4) bits |= 1u << (places >> 8 * j & 31);
        out.put(bits, (places >> 24) + 1);
      }
    }
  }

  // The first `widths` bits of each half. A width is at most 15.
  ARFUSE_DEVICE static void put_tails(Writer& out, const Halves& lows, Bytes widths) {
    ARFUSE_FOR(i, 16) {
      const uint32_t first = widths[2 * i], second = widths[2 * i + 1], pair = lows.words[i];
      out.put((pair & 0xffff) << first >> 16 | (pair >> 16) << second >> 16 << first,
              first + second);
    }
  }

  // How to read a group's tails. Each half gets the bit in `last` after those of the stream.
  struct Tails {
    Bytes widths, last;
  };
  ARFUSE_DEVICE static Tails expect_tails(Bytes widths, Bytes last) { return {widths, last}; }

  ARFUSE_DEVICE static void get_tails(const uint32_t* stream, uint32_t& at, const Tails& tails,
                                      Halves& lows) {
    const auto& [widths, last] = tails;
    ARFUSE_FOR(i, 16) {
      const uint32_t first = widths[2 * i], second = widths[2 * i + 1];
      const uint32_t bits = (uint64_t{stream[at / 32 + 1]} << 32 | stream[at / 32]) >> at % 32;
      const uint32_t a = (bits * 2 + last[2 * i]) << (15 - first);
      const uint32_t b = ((bits >> first) * 2 + last[2 * i + 1]) << (15 - second);
      lows.words[i] = pick<0x5410>(a, b), at += first + second;
    }
  }

 private:
  // Each hex digit names one of the eight bytes of `a` and `b`, as for CUDA's `__byte_perm`.
  template <uint32_t kBytes>
  ARFUSE_DEVICE static uint32_t pick(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    return __byte_perm(a, b, kBytes);
#else
    uint32_t picked = 0;
    ARFUSE_FOR(i, 4) {
      const uint32_t byte = kBytes >> 4 * i & 7;
      picked |= ((byte < 4 ? a : b) >> byte % 4 * 8 & 255) << 8 * i;
    }
    return picked;
#endif
  }

  // On a GPU these are in shared memory, and start on 16 bytes.
  template <int kWords>
  ARFUSE_DEVICE static void load_aligned(uint32_t* to, const void* from) {
#ifdef __CUDA_ARCH__
    ARFUSE_FOR(i, kWords / 4) {
      const uint4 x = static_cast<const uint4*>(from)[i];
      to[4 * i] = x.x, to[4 * i + 1] = x.y, to[4 * i + 2] = x.z, to[4 * i + 3] = x.w;
    }
#else
    memcpy(to, from, 4 * kWords);
#endif
  }

  template <int kWords>
  ARFUSE_DEVICE static void store_aligned(void* to, const uint32_t* x) {
#ifdef __CUDA_ARCH__
    ARFUSE_FOR(i, kWords / 4) {
      static_cast<uint4*>(to)[i] = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
    }
#else
    memcpy(to, x, 4 * kWords);
#endif
  }
};

}  // namespace arfuse::packing
