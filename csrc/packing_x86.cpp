// The work on one group with AVX2 and BMI2. `Scalar` in group.h says what each function does.
// The build compiles this file again for AVX-512, for its registers and its compression of bytes.
#include <immintrin.h>

#include "packing_cpu.h"

namespace arfuse::packing {
namespace {

// For each byte, how many ones lie below each of its bits.
constexpr std::array<uint64_t, 256> kOnesBelow = [] {
  std::array<uint64_t, 256> table = {};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 1; bit < 8; ++bit) {
      table[byte] |= uint64_t(__builtin_popcount(byte & ~(~0u << bit))) << 8 * bit;
    }
  }
  return table;
}();

template <class Team>
struct Avx2 {
  typedef uint32_t Lane __attribute__((vector_size(32)));
  typedef float Floats __attribute__((vector_size(32)));
  using Bytes = Lane;
  static constexpr int kLanes = 4;

  struct Values {
    Lane lanes[kLanes];
  };
  // As AVX2 packs and unpacks: values 0 to 7 and 16 to 23, and then the others.
  struct Halves {
    __m256i a, b;
  };

  static Lane from_half(Lane x) {
    return Lane(_mm256_srai_epi32(__m256i(x << 16), 3)) & 0x8fffe000;
  }
  static Lane to_half(Lane x) { return (x >> 16 & 0x8000) | (x >> 13 & 0x7fff); }
  static Floats widen_half(Lane x) { return _mm256_cvtph_ps(narrowed(to_half(x))); }
  static Lane round_to_half(Floats x) {
    return from_half(Lane(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))));
  }
  // A NaN computed from bfloat16 has a low half of zeros on x86, so rounding leaves it a NaN.
  static Lane round_to_bfloat16(Floats x) {
    return (Lane(x) + 0x7fff + (Lane(x) >> 16 & 1)) & 0xffff0000;
  }
  static Floats multiply(Floats x, float factor) { return x * factor; }

  static Values load(const void* from, int type) {
    Values values;
    if (type == kFloat) {
      ARFUSE_FOR(i, kLanes) values.lanes[i] = Lane(_mm256_loadu_si256((const __m256i*)from + i));
      return values;
    }
    ARFUSE_FOR(i, kLanes) {
      values.lanes[i] = Lane(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from + i)));
    }
    ARFUSE_FOR(i, kLanes) {
      values.lanes[i] = type == kHalf ? from_half(values.lanes[i]) : values.lanes[i] << 16;
    }
    return values;
  }

  static void store(void* to, const Values& values, int type) {
    if (type == kFloat) {
      ARFUSE_FOR(i, kLanes) _mm256_storeu_si256((__m256i*)to + i, __m256i(values.lanes[i]));
      return;
    }
    ARFUSE_FOR(i, kLanes) {
      const Lane x = type == kHalf ? to_half(values.lanes[i]) : values.lanes[i] >> 16;
      _mm_storeu_si128((__m128i*)to + i, narrowed(x));
    }
  }

  static bool may_have_zero(const Values& values) {
    __m256i least = __m256i(values.lanes[0] + values.lanes[0]);
    ARFUSE_FOR(i, kLanes - 1)
      least = _mm256_min_epu32(least, __m256i(values.lanes[i + 1] + values.lanes[i + 1]));
    return _mm256_movemask_epi8(__m256i(Lane(least) == 0));
  }

  static uint32_t nonzero(const Values& values) {
    Values zeros;
    ARFUSE_FOR(i, kLanes) zeros.lanes[i] = Lane(values.lanes[i] + values.lanes[i] == 0);
    return ~negative(zeros);
  }

  static uint32_t negative(const Values& values) {
    const __m256i* x = reinterpret_cast<const __m256i*>(values.lanes);
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
    return _mm256_movemask_epi8(
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static void close_up(uint32_t* words, uint32_t start, const Values& values, uint32_t kept) {
    if (!~kept) return store(words + start, values, kFloat);
    ARFUSE_FOR(i, kLanes) {
      const uint32_t byte = kept >> 8 * i & 255;
      _mm256_storeu_si256((__m256i*)(words + start),
                          permuted(__m256i(values.lanes[i]), kPlacesOfOnes[0][byte]));
      start += ones_in(byte);
    }
  }

  static Values open_up(const uint32_t* words, uint32_t start, uint32_t kept, uint32_t negative) {
    if (!~kept) return load(words + start, kFloat);
    Values values;
    ARFUSE_FOR(i, kLanes) {
      const uint32_t byte = kept >> 8 * i & 255;
      const Lane to_top = Lane{31, 30, 29, 28, 27, 26, 25, 24} - 8 * i;
      const __m256i x =
          permuted(_mm256_loadu_si256((const __m256i*)(words + start)), kOnesBelow[byte]);
      const Lane zeros = (Lane{} + negative) << to_top & 0x80000000, is_kept = (Lane{} + kept)
                                                                               << to_top;
      values.lanes[i] = Lane(_mm256_blendv_ps(__m256(zeros), __m256(x), __m256(is_kept)));
      start += ones_in(byte);
    }
    return values;
  }

  static uint32_t split(const Values& values, Bytes& signs, Bytes& exponents, Halves& lows) {
    // Each half of a register becomes four words, each with one byte of its four values.
    const __m256i by_byte = table({0, 1, 4, 5, 8, 9, 12, 13, 2, 6, 10, 14, 3, 7, 11, 15});
    __m256i x[kLanes];
    ARFUSE_FOR(i, kLanes) x[i] = _mm256_shuffle_epi8(__m256i(values.lanes[i]), by_byte);
    const __m256i p = _mm256_permute2x128_si256(x[0], x[2], 0x20),
                  q = _mm256_permute2x128_si256(x[0], x[2], 0x31);
    const __m256i r = _mm256_permute2x128_si256(x[1], x[3], 0x20),
                  s = _mm256_permute2x128_si256(x[1], x[3], 0x31);
    lows = {_mm256_unpacklo_epi64(p, q), _mm256_unpacklo_epi64(r, s)};
    const __m256i a = _mm256_unpackhi_epi32(p, q), b = _mm256_unpackhi_epi32(r, s);
    const Lane next = Lane(_mm256_unpacklo_epi64(a, b)), top = Lane(_mm256_unpackhi_epi64(a, b));
    exponents = (top << 1 & 0xfefefefe) | (next >> 7 & kOnes);
    signs = (top & 0x80808080) | (next & 0x7f7f7f7f);
    const __m256i all = __m256i(exponents);
    __m128i least = ~_mm_max_epu8(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    least = _mm_minpos_epu16(_mm_min_epu8(least, _mm_srli_epi16(least, 8)));
    return ~_mm_cvtsi128_si32(least) & 255;
  }

  static Values join(Bytes signs, Bytes exponents, const Halves& lows) {
    const Halves highs = halves_of((exponents << 7 & 0x80808080) | (signs & 0x7f7f7f7f),
                                   (signs & 0x80808080) | (exponents >> 1 & 0x7f7f7f7f));
    const __m256i p = _mm256_unpacklo_epi16(lows.a, highs.a),
                  q = _mm256_unpackhi_epi16(lows.a, highs.a);
    const __m256i r = _mm256_unpacklo_epi16(lows.b, highs.b),
                  s = _mm256_unpackhi_epi16(lows.b, highs.b);
    return {
        Lane(_mm256_permute2x128_si256(p, q, 0x20)), Lane(_mm256_permute2x128_si256(r, s, 0x20)),
        Lane(_mm256_permute2x128_si256(p, q, 0x31)), Lane(_mm256_permute2x128_si256(r, s, 0x31))};
  }

  static bool has_bits(const Halves& lows, uint32_t bits) {
    return !_mm256_testz_si256(lows.a | lows.b, _mm256_set1_epi16(short(bits)));
  }

  static Bytes high_bytes(const Halves& lows) {
    return Bytes(_mm256_packus_epi16(_mm256_srli_epi16(lows.a, 8), _mm256_srli_epi16(lows.b, 8)));
  }
  static Halves with_high_bytes(Bytes bytes) { return halves_of(Bytes{}, bytes); }

  static Bytes lengths(const Halves& lows) {
    // The last 1 of each half, times a de Bruijn sequence, has its own first four bits.
    const auto hashed = [](__m256i x) {
      const __m256i last = x & _mm256_sub_epi16(__m256i{}, x);
      const __m256i hash =
          _mm256_srli_epi16(_mm256_mullo_epi16(last, _mm256_set1_epi16(0x09af)), 12);
      return hash | _mm256_cmpeq_epi16(x, __m256i{});
    };
    const __m256i by_hash = table({16, 15, 14, 11, 13, 7, 10, 5, 1, 12, 8, 6, 2, 9, 3, 4});
    return Bytes(_mm256_shuffle_epi8(by_hash, _mm256_packs_epi16(hashed(lows.a), hashed(lows.b))));
  }

  static Bytes repeat(uint32_t byte) { return Bytes(_mm256_set1_epi8(char(byte))); }

  struct Sum {
    __m256i four = {};

    void add(Bytes bytes) { four += _mm256_sad_epu8(__m256i(bytes), __m256i{}); }
    uint32_t value() const { return four[0] + four[1] + four[2] + four[3]; }
  };

  static uint32_t plane(Bytes bytes, int bit) {
    return _mm256_movemask_epi8(__m256i(bytes << (7 - bit)));
  }

  static Bytes spread(uint32_t mask) {
#ifdef __AVX512VBMI2__
    return Bytes(_mm256_maskz_set1_epi8(mask, 1));
#else
    constexpr int64_t kEach = 0x0101010101010101;
    const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(int(mask)),
                                              _mm256_set_epi64x(3 * kEach, 2 * kEach, kEach, 0));
    const __m256i bits = _mm256_set1_epi64x(int64_t(0x8040201008040201));
    return Bytes(_mm256_min_epu8(bytes & bits, _mm256_set1_epi8(1)));
#endif
  }

  static Bytes load_bytes(const void* from) {
    return Bytes(_mm256_loadu_si256((const __m256i*)from));
  }
  static void store_bytes(void* to, Bytes bytes) {
    _mm256_storeu_si256((__m256i*)to, __m256i(bytes));
  }

  static Halves load_halves(const uint32_t* from) {
    const __m128i* x = reinterpret_cast<const __m128i*>(from);
    return {_mm256_loadu2_m128i(x + 2, x), _mm256_loadu2_m128i(x + 3, x + 1)};
  }

  static void store_halves(uint32_t* to, const Halves& halves) {
    __m128i* x = reinterpret_cast<__m128i*>(to);
    _mm256_storeu2_m128i(x + 2, x, halves.a), _mm256_storeu2_m128i(x + 3, x + 1, halves.b);
  }

  static void load_neighbours(const uint8_t* at, Bytes& here, Bytes& before) {
    here = load_bytes(at), before = load_bytes(at - 1);
  }

  // It starts a stream, and its stores reach 8 bytes beyond the last bit.
  class Writer {
   public:
    Writer(uint32_t* stream, uint32_t) : at_(reinterpret_cast<uint8_t*>(stream)) {}

    // Up to 56 bits.
    void put(uint64_t bits, uint64_t count) {
      pending_ |= bits << used_, used_ += count;
      memcpy(at_, &pending_, 8);
      at_ += used_ / 8, pending_ >>= used_ & 56, used_ %= 8;
    }

    // The bits of two words that their masks select.
    void put_selected(const uint64_t* words, const uint64_t* masks) {
      const uint64_t a = _pext_u64(words[0], masks[0]), first = _mm_popcnt_u64(masks[0]);
      const uint64_t b = _pext_u64(words[1], masks[1]), second = _mm_popcnt_u64(masks[1]);
      if (__builtin_expect(first + second <= 56, 1)) return put(a | b << first, first + second);
      put_long(a, first), put_long(b, second);
    }

    void put_long(uint64_t bits, uint64_t count) {
      put(_bzhi_u64(bits, count / 2), count / 2), put(bits >> count / 2, count - count / 2);
    }

    void finish() {}

   private:
    uint8_t* at_;
    uint64_t pending_ = 0, used_ = 0;
  };

  static void put_unary(Writer& out, Bytes counts) {
    Halves code = {__m256i(looked_up(counts, {1, 2, 4, 8, 16, 32, 64, 128})),
                   __m256i(looked_up(counts, {1, 3, 7, 15, 31, 63, 127, 255}))};
    keep_in_memory(code);
    const uint64_t *ones = words_of(code, 0), *masks = words_of(code, 1);
    if (__builtin_expect(_mm256_testz_si256(__m256i(counts), _mm256_set1_epi8(~7)), 1)) {
      return out.put_selected(ones, masks), out.put_selected(ones + 2, masks + 2);
    }
    for (int i = 0; i < 4; ++i) {  // some count does not fit a byte
      uint64_t eight = __m256i(counts)[i];
      if (!(eight & 0xf8f8f8f8f8f8f8f8)) {
        out.put_long(_pext_u64(ones[i], masks[i]), _mm_popcnt_u64(masks[i]));
        continue;
      }
      for (int j = 0; j < 8; ++j, eight >>= 8) {
        uint32_t count = eight & 255;
        for (; count >= 56; count -= 56) out.put(0, 56);
        out.put(uint64_t{1} << count, count + 1);
      }
    }
  }

  static void put_tails(Writer& out, const Halves& lows, Bytes widths) {
    Halves masks = masks_of(widths);
    keep_in_memory(masks);
    ARFUSE_FOR(i, 4) out.put_selected(words_of(lows, i), words_of(masks, i));
  }

  struct Tails {
    Halves masks, ends;
  };

  static Tails expect_tails(Bytes widths, Bytes last) {
    const Bytes places = widths | (last ^ kOnes) << 7;  // with its top bit, an index gives zero
    return {masks_of(widths),
            halves_of(looked_up(places, {0, 0, 0, 0, 0, 0, 0, 0, 128, 64, 32, 16, 8, 4, 2, 1}),
                      looked_up(places, {128, 64, 32, 16, 8, 4, 2, 1}))};
  }

  static void get_tails(const uint32_t* stream, uint32_t& at, const Tails& tails, Halves& lows) {
    const auto from = [stream](uint32_t bit) {  // at least 57 bits
      uint64_t bits;
      return memcpy(&bits, reinterpret_cast<const uint8_t*>(stream) + bit / 8, 8), bits >> bit % 8;
    };
    ARFUSE_FOR(i, 4) {
      const uint64_t *mask = words_of(tails.masks, i), *end = words_of(tails.ends, i);
      const uint32_t first = _mm_popcnt_u64(mask[0]), both = first + _mm_popcnt_u64(mask[1]);
      uint64_t a = from(at), b = a >> first;
      if (__builtin_expect(both > 56, 0)) {
        a |= from(at + 32) << 32, b = from(at + first) | from(at + first + 32) << 32;
      }
      uint64_t* words = const_cast<uint64_t*>(words_of(lows, i));
      words[0] = _pdep_u64(a, mask[0]) | end[0], words[1] = _pdep_u64(b, mask[1]) | end[1];
      at += both;
    }
  }

 private:
  using Table = std::array<uint8_t, 16>;

  // From there a word is quicker to load than it is to extract from a register.
  static void keep_in_memory(Halves& x) { asm("" : "+m"(x)); }

  // The words of values `8 * i` to `8 * i + 7`.
  static const uint64_t* words_of(const Halves& halves, int i) {
    return reinterpret_cast<const uint64_t*>(&halves) + i % 2 * 4 + i / 2 * 2;
  }

  static __m256i table(Table bytes) {
    return _mm256_broadcastsi128_si256(bit_cast<__m128i>(bytes));
  }
  static Bytes looked_up(Bytes indices, Table bytes) {
    return Bytes(_mm256_shuffle_epi8(table(bytes), __m256i(indices)));
  }

  static __m128i narrowed(Lane x) {
    return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                            _mm256_extracti128_si256(__m256i(x), 1));
  }

  static __m256i permuted(__m256i x, const uint64_t& places) {
    return _mm256_permutevar8x32_epi32(
        x, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&places)));
  }

  static Halves halves_of(Bytes low, Bytes high) {
    return {_mm256_unpacklo_epi8(__m256i(low), __m256i(high)),
            _mm256_unpackhi_epi8(__m256i(low), __m256i(high))};
  }

  // The first `widths` bits of each half.
  static Halves masks_of(Bytes widths) {
    return halves_of(
        looked_up(widths, {0, 0, 0, 0, 0, 0, 0, 0, 0, 128, 192, 224, 240, 248, 252, 254}),
        looked_up(widths,
                  {0, 128, 192, 224, 240, 248, 252, 254, 255, 255, 255, 255, 255, 255, 255, 255}));
  }
};

}  // namespace

#ifdef __AVX512VBMI2__
void run_avx512(const Job& job) { run_job<Core<Avx2>>(job); }
#else
void run_avx2(const Job& job) { run_job<Core<Avx2>>(job); }
#endif

}  // namespace arfuse::packing
