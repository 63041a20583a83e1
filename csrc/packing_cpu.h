// Packing on the CPU. One core is the team, and takes the tiles and their groups in turn.
// This is compiled once for each instruction set.
#pragma once

#include <array>

#include "message.h"

namespace arfuse::packing {

void run_portable(const Job& job);
void run_avx2(const Job& job);
void run_avx512(const Job& job);

namespace {  // so that the linker never takes one instruction set's copy for another's

// For each value of each byte of 64 bits, the places of its ones among them, a byte each.
constexpr auto kPlacesOfOnes = [] {
  std::array<std::array<uint64_t, 256>, 8> tables = {};
  for (int index = 0; index < 8 * 256; ++index) {
    uint64_t& places = tables[index / 256][index % 256];
    for (int bit = 8; bit--;)
      places = index >> bit & 1 ? places << 8 | (index / 256 * 8 + bit) : places;
  }
  return tables;
}();

// Writes the place of each one, plus a byte of `first`, and up to 64 bytes in all.
inline void write_places(uint8_t* to, uint64_t bits, uint64_t first) {
#ifdef __AVX512VBMI2__
  const __m512i eights = _mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7) * 0x0808080808080808;
  const __m512i all = eights + int64_t(0x0706050403020100 + first);
  _mm512_storeu_si512(to, _mm512_mask_compress_epi8(all, bits, all));
#else
  uint64_t places[8];  // all loaded first, since no load may pass a store to an unknown address
  ARFUSE_FOR(i, 8) places[i] = kPlacesOfOnes[i][bits >> 8 * i & 255] + first;
  ARFUSE_FOR(i, 8) memcpy(to + (i ? __builtin_popcountll(bits << (64 - 8 * i)) : 0), &places[i], 8);
#endif
}

template <template <class> class Instructions>
class Core {
 public:
  using Isa = Instructions<Core>;
  using Values = typename Isa::Values;
  static constexpr int kMembers = 1;

  // A `T` for each group.
  template <class T>
  struct Each {
    T all[kGroups];
    ARFUSE_INLINE T& operator[](int g) { return all[g]; }
    ARFUSE_INLINE const T& operator[](int g) const { return all[g]; }
  };

  // The members of a team meet in these.
  int member() const { return 0; }
  void sync() const {}
  bool any(bool x) const { return x; }
  uint32_t most(uint32_t x) const { return x; }
  uint32_t from_first(uint32_t x) const { return x; }
  static void merge_into(uint32_t* word, uint32_t bits) { *word |= bits; }

  // These call `visit(g)` for the first `groups`.
  template <class Visit>
  void each(int groups, Visit visit) const {
    for (int g = 0; g < groups; ++g) visit(g);
  }

  template <class Visit>
  uint32_t ballot(int groups, Visit visit) const {
    uint32_t mask = 0;
    for (int g = groups; g--;) mask = 2 * mask + visit(g);
    return mask;
  }

  template <class Visit>
  bool any_group(int groups, Visit visit) const {
    for (int g = 0; g < groups; ++g) {
      if (visit(g)) return true;
    }
    return false;
  }

  // Adds up the `Bytes` that `visit` returns.
  template <class Visit>
  uint32_t sum(int groups, Visit visit) const {
    typename Isa::Sum sum;
    each(groups, [&](int g) { sum.add(visit(g)); });
    return sum.value();
  }

  // The same, for the lengths of a stream's fields. `start` gets that of this member's first.
  template <class Visit>
  uint32_t lay_out(int groups, uint32_t& start, Visit visit) const {
    return start = 0, sum(groups, visit);
  }

  // Adds up a number for each of a tile's groups, and gives each the total of those before it.
  template <class Visit>
  uint32_t scan(Each<uint32_t>& starts, Visit visit) const {
    uint32_t total = 0;
    each(kGroups, [&](int g) { starts[g] = total, total += visit(g); });
    return total;
  }

  // Returns what gives the values of each group of a tile. Zeros follow its `size_bytes`.
  auto load(const void* from, uint32_t size_bytes, int type) {
    const uint32_t step = group_bytes(type);
    if (size_bytes < kGroups * step) {
      memset(reinterpret_cast<char*>(&spare_) + size_bytes, 0, kGroups * step - size_bytes);
      from = memcpy(&spare_, from, size_bytes);
    }
    return [=](int g) { return Isa::load(static_cast<const char*>(from) + g * step, type); };
  }

  // Writes the first `size_bytes` of the groups that `give(g)` returns.
  template <class Give>
  void store(void* to, uint32_t size_bytes, int type, Give give) {
    const uint32_t step = group_bytes(type);
    char* whole = static_cast<char*>(size_bytes < kGroups * step ? &spare_ : to);
    for (int g = 0; g < kGroups; ++g) Isa::store(whole + g * step, give(g), type);
    if (whole != to) memcpy(to, whole, size_bytes);
  }

  // Returns the `count` values that are kept. Their last group is padded with the last exponent.
  const Each<Values>& close_up(const Each<Values>& values, const Each<uint32_t>& kept,
                               const Each<uint32_t>& starts, uint32_t count) {
    uint32_t* words = reinterpret_cast<uint32_t*>(&spare_);
    each(kGroups, [&](int g) { Isa::close_up(words, starts[g], values[g], kept[g]); });
    const uint32_t padding = words[count - 1] & 0x7f800000;
    for (int i = 0; i < kGroupValues; ++i) words[count + i] = padding;
    return spare_.values;
  }

  // Puts the zeros back among the values that `give(g)` returns, and calls `take(g, values)`.
  template <class Give, class Take>
  void open_up(int groups, Give give, const Each<uint32_t>& kept, const Each<uint32_t>& negative,
               const Each<uint32_t>& starts, Take take) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(&spare_);
    each(groups, [&](int g) { spare_.values[g] = give(g); });
    each(kGroups, [&](int g) { take(g, Isa::open_up(words, starts[g], kept[g], negative[g])); });
  }

  // A tile's code is written and read in a buffer of the team's, and copied to or from its message.
  uint32_t* code() { return code_; }
  void clear(uint32_t* words, uint32_t count) const { memset(words, 0, 4 * count); }
  void fetch_code(const uint32_t* from, uint32_t words) {
    memcpy(code_, from, 4 * words), next_code_ = uintptr_t(from + words);
  }
  void flush_code(uint32_t* to, uint32_t words) const { memcpy(to, code_, 4 * words); }
  // Only the first member learns the place.
  uint32_t take_place(uint32_t* cursor, uint32_t words) const { return (*cursor += words) - words; }

  // Returns the last 7 bits of the place of each one in the stream, after those of -1; or null,
  // unless there are `count` ones.
  const uint8_t* find_ones(const uint32_t* stream, int words, uint32_t count) {
    uint8_t *ones = ones_ + 32, *next = ones;
    ones[-1] = 255;
    uint64_t first = 0;
    for (int word = 0; word < words && next <= ones + count; word += 2) {
      const uint64_t bits =
          stream[word] | (word + 1 < words ? uint64_t{stream[word + 1]} << 32 : 0);
      fetch_ahead(), fetch_line(next_code_), next_code_ += 64;  // while memory is idle
      write_places(next, bits, first);
      next += __builtin_popcountll(bits), first ^= 0x4040404040404040;
    }
    return next == ones + count ? ones : nullptr;
  }

  // Has the coming tile's values fetched, a group at a time, while this one is worked on.
  void expect(const char* values, uint32_t size_bytes) {
    ahead_ = uintptr_t(values), ahead_end_ = ahead_ + size_bytes;
  }
  void fetch_ahead() {
    if (ahead_ < ahead_end_) fetch_line(ahead_), fetch_line(ahead_ + 64), ahead_ += 128;
  }

 private:
  static void fetch_line(uintptr_t at) { __builtin_prefetch(reinterpret_cast<const void*>(at)); }
  static uint32_t group_bytes(int type) { return type == kFloat ? 128 : 64; }

  struct {
    Each<Values> values;
    Values beyond;
  } spare_ = {};
  uint32_t code_[kCodeWords] = {};
  alignas(32) uint8_t ones_[32 + kTileValues + 96] = {};
  uintptr_t ahead_ = 0, ahead_end_ = 0, next_code_ = 0;
};

template <class Team, int kType, bool kReads, bool kWrites>
__attribute__((flatten, noinline)) void run_tiles(const Job& given) {
  Job job = given;
  job.type = kType;  // for the compiler to know
  Team team;
  const Cutting cutting(job);
  const Work<Team> work{team, job, cutting};
  const uint32_t flags = work.survey(), jobs = job.jobs(), all = flags ? 0 : jobs * cutting.tiles;
  bool whole = true;
  for (uint32_t number = 0, next = 1; number < all; ++number, ++next) {
    if (uint32_t size_bytes; next < all) {
      const char* values = cutting.find(job, job.slice_of(next % jobs), next / jobs, size_bytes);
      team.expect(values, size_bytes);
    }
    whole &= work.template run<kReads, kWrites>(job.slice_of(number % jobs), number / jobs);
  }
  if constexpr (kWrites) {
    job.counters[kFlagsFound] = whole ? 0 : kDamaged;
    work.seal(flags);
  } else {
    work.report(whole ? flags : kDamaged);
  }
}

template <class Team>
void run_job(const Job& job) {
  with_constants(job, [&](auto type, auto reads, auto writes) {
    run_tiles<Team, type.value, reads.value, writes.value>(job);
  });
}

}  // namespace
}  // namespace arfuse::packing
