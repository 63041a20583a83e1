// Packing on a GPU. A warp is the team for one tile, and a lane holds one group in its registers.
//
// Values and codes pass through the warp's shared memory, so that every global access is coalesced.
// Nothing here needs more than compute capability 7.0.
#pragma once

#include "message.h"

namespace arfuse::packing {

constexpr uint32_t kAllLanes = ~0u;
constexpr int kWarpsInBlock = 4;

// packing_cpu.h says what each member of a team does.
class Warp {
 public:
  using Isa = Scalar<Warp>;
  using Values = Isa::Values;
  static constexpr int kMembers = 32;

  template <class T>
  struct Each {
    T own;
    ARFUSE_DEVICE T& operator[](int) { return own; }
    ARFUSE_DEVICE const T& operator[](int) const { return own; }
  };

  // A gap after each group keeps the lanes on different banks.
  static constexpr int kGapBytes = 16;
  struct alignas(16) Memory {
    uint32_t stage[kTileValues + kGroups * kGapBytes / 4 + 4];  // for values, or for their code
    uint8_t ones[16 + kTileValues];
  };
  static_assert(sizeof(Memory::stage) >= 4 * kCodeWords);

  ARFUSE_DEVICE Warp(Memory& memory, int lane) : memory_(memory), lane_(lane) {}

  ARFUSE_DEVICE int member() const { return lane_; }
  ARFUSE_DEVICE void fetch_ahead() const {}
  ARFUSE_DEVICE void sync() const { __syncwarp(); }
  ARFUSE_DEVICE bool any(bool x) const { return __any_sync(kAllLanes, x); }
  ARFUSE_DEVICE static void merge_into(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }

  ARFUSE_DEVICE uint32_t most(uint32_t x) const {
    ARFUSE_FOR(i, 5) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, x, 1 << i);
      x = other > x ? other : x;
    }
    return x;
  }

  template <class Visit>
  ARFUSE_DEVICE void each(int groups, Visit visit) const {
    if (groups == kGroups || lane_ < groups) visit(lane_);
  }

  template <class Visit>
  ARFUSE_DEVICE uint32_t ballot(int groups, Visit visit) const {
    return __ballot_sync(kAllLanes, (groups == kGroups || lane_ < groups) && visit(lane_));
  }

  template <class Visit>
  ARFUSE_DEVICE bool any_group(int groups, Visit visit) const {
    return ballot(groups, visit);
  }

  template <class Visit>
  ARFUSE_DEVICE uint32_t sum(int groups, Visit visit) const {
    uint32_t x = own_sum(groups, visit);
    ARFUSE_FOR(i, 5) x += __shfl_xor_sync(kAllLanes, x, 1 << i);
    return x;
  }

  template <class Visit>
  ARFUSE_DEVICE uint32_t lay_out(int groups, uint32_t& start, Visit visit) const {
    return running_total(own_sum(groups, visit), start);
  }

  template <class Visit>
  ARFUSE_DEVICE uint32_t scan(Each<uint32_t>& starts, Visit visit) const {
    return running_total(visit(lane_), starts.own);
  }

  ARFUSE_DEVICE auto load(const void* from, uint32_t size_bytes, int type) const {
    sync();
    if (is_whole(from, size_bytes, type)) {
      const uint4* units = static_cast<const uint4*>(from) + lane_;
      type == kFloat ? stage_whole<kFloat>(units) : stage_whole<kHalf>(units);
    } else {
      with_unit(from, size_bytes, [&](auto zero) {
        using Unit = decltype(zero);
#pragma unroll 8
        for (uint32_t i = lane_; i < kGroups * group_bytes(type) / sizeof(Unit); i += kMembers) {
          *staged<Unit>(i, type) =
              i < size_bytes / sizeof(Unit) ? static_cast<const Unit*>(from)[i] : zero;
        }
      });
    }
    sync();
    return [values = Isa::load(own_group(type), type)](int) { return values; };
  }

  template <class Give>
  ARFUSE_DEVICE void store(void* to, uint32_t size_bytes, int type, Give give) const {
    sync();
    Isa::store(own_group(type), give(lane_), type);
    sync();
    if (is_whole(to, size_bytes, type)) {
      uint4* units = static_cast<uint4*>(to) + lane_;
      return type == kFloat ? unstage_whole<kFloat>(units) : unstage_whole<kHalf>(units);
    }
    with_unit(to, size_bytes, [&](auto zero) {
      using Unit = decltype(zero);
      for (uint32_t i = lane_; i < size_bytes / sizeof(Unit); i += kMembers) {
        static_cast<Unit*>(to)[i] = *staged<Unit>(i, type);
      }
    });
  }

  ARFUSE_DEVICE Each<Values> close_up(const Each<Values>& values, const Each<uint32_t>& kept,
                                      const Each<uint32_t>& starts, uint32_t count) const {
    sync();
    const Gapped words{memory_.stage};
    Isa::close_up(words, starts.own, values.own, kept.own);
    sync();
    if (lane_ < int(-count % kGroupValues)) words[count + lane_] = words[count - 1] & 0x7f800000;
    sync();
    return {Isa::load(own_group(kFloat), kFloat)};
  }

  template <class Give, class Take>
  ARFUSE_DEVICE void open_up(int groups, Give give, const Each<uint32_t>& kept,
                             const Each<uint32_t>& negative, const Each<uint32_t>& starts,
                             Take take) const {
    Values closed = {};
    if (lane_ < groups) closed = give(lane_);
    sync();
    Isa::store(own_group(kFloat), closed, kFloat);
    sync();
    take(lane_, Isa::open_up(Gapped{memory_.stage}, starts.own, kept.own, negative.own));
  }

  ARFUSE_DEVICE uint32_t* code() const { return memory_.stage; }

  ARFUSE_DEVICE void clear(uint32_t* words, uint32_t count) const {
    for (uint32_t i = lane_; i < count; i += kMembers) words[i] = 0;
  }

  ARFUSE_DEVICE void fetch_code(const uint32_t* from, uint32_t words) const {
    sync();
    copy_words(memory_.stage, from, words);
    sync();
  }

  ARFUSE_DEVICE void flush_code(uint32_t* to, uint32_t words) const {
    copy_words(to, memory_.stage, words);
  }

  ARFUSE_DEVICE uint32_t take_place(uint32_t* cursor, uint32_t words) const {
    return lane_ ? 0 : atomicAdd(cursor, words);
  }
  ARFUSE_DEVICE uint32_t from_first(uint32_t x) const { return __shfl_sync(kAllLanes, x, 0); }

  // Each lane takes an equal run of the stream's half words.
  ARFUSE_DEVICE const uint8_t* find_ones(const uint32_t* stream, int words, uint32_t count) const {
    const uint16_t* halves = reinterpret_cast<const uint16_t*>(stream);
    const int run = divide_up(2 * words, kMembers), first = lane_ * run;
    const int end = first + run < 2 * words ? first + run : 2 * words;
    uint32_t own = 0, start;
    for (int i = first; i < end; ++i) own += ones_in(halves[i]);
    if (running_total(own, start) != count) return nullptr;
    uint8_t *ones = memory_.ones + 16, *next = ones + start;
    sync();
    if (!lane_) ones[-1] = 255;
    for (int i = first; i < end; ++i) {
      const uint32_t bits = halves[i];
      ARFUSE_FOR(bit, 16) {
        if (bits >> bit & 1) *next++ = 16 * i + bit;
      }
    }
    sync();
    return ones;
  }

 private:
  // The words of fp32 values in the stage.
  struct Gapped {
    uint32_t* words;
    ARFUSE_DEVICE uint32_t& operator[](uint32_t i) const {
      return words[i + i / kGroupValues * (kGapBytes / 4)];
    }
  };

  ARFUSE_DEVICE static uint32_t group_bytes(int type) { return type == kFloat ? 128 : 64; }

  ARFUSE_DEVICE void* own_group(int type) const {
    return reinterpret_cast<char*>(memory_.stage) + lane_ * (group_bytes(type) + kGapBytes);
  }

  template <class Unit>
  ARFUSE_DEVICE Unit* staged(uint32_t index, int type) const {
    const uint32_t at = index * sizeof(Unit), group = at >> (type == kFloat ? 7 : 6);
    return reinterpret_cast<Unit*>(reinterpret_cast<char*>(memory_.stage) + at + group * kGapBytes);
  }

  ARFUSE_DEVICE static bool is_whole(const void* at, uint32_t size_bytes, int type) {
    return uintptr_t(at) % 16 == 0 && size_bytes == kGroups * group_bytes(type);
  }

  // A whole tile moves 512 bytes at a time, which in the stage are `kStep` units of 16 apart.
  template <int kType>
  static constexpr int kRounds = kType == kFloat ? 8 : 4;
  template <int kType>
  static constexpr int kStep = kMembers + kGroups / kRounds<kType>;

  template <int kType>
  ARFUSE_DEVICE void stage_whole(const uint4* from) const {
    uint4 held[kRounds<kType>];
    ARFUSE_FOR(i, kRounds<kType>) held[i] = from[i * kMembers];
    ARFUSE_FOR(i, kRounds<kType>) staged<uint4>(lane_, kType)[i * kStep<kType>] = held[i];
  }

  template <int kType>
  ARFUSE_DEVICE void unstage_whole(uint4* to) const {
    ARFUSE_FOR(i, kRounds<kType>) to[i * kMembers] = staged<uint4>(lane_, kType)[i * kStep<kType>];
  }

  // Loads come in batches, so that their waits overlap. One is enough for most tiles of one rank.
  ARFUSE_DEVICE void copy_words(uint32_t* to, const uint32_t* from, uint32_t words) const {
    constexpr int kAtOnce = 12;
    ARFUSE_ROLLED for (uint32_t first = lane_; first < words; first += kAtOnce * kMembers) {
      uint32_t held[kAtOnce];
      const int left = words - first;
      ARFUSE_FOR(i, kAtOnce) held[i] = i * kMembers < left ? (from + first)[i * kMembers] : 0;
      ARFUSE_FOR(i, kAtOnce) {
        if (i * kMembers < left) (to + first)[i * kMembers] = held[i];
      }
    }
  }

  // Calls `visit` with a zero of a type in which these bytes can be moved.
  template <class Visit>
  ARFUSE_DEVICE static void with_unit(const void* at, uint32_t size_bytes, Visit visit) {
    (uint32_t(uintptr_t(at)) | size_bytes) % 4 ? visit(uint16_t{}) : visit(uint32_t{});
  }

  template <class Visit>
  ARFUSE_DEVICE uint32_t own_sum(int groups, Visit visit) const {
    Isa::Sum sum;
    each(groups, [&](int g) { sum.add(visit(g)); });
    return sum.value();
  }

  // Returns the total of all lanes, and sets `start` to that of the earlier ones.
  ARFUSE_DEVICE uint32_t running_total(uint32_t own, uint32_t& start) const {
    uint32_t end = own;
    ARFUSE_FOR(i, 5) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, end, 1 << i);
      end += lane_ >= 1 << i ? earlier : 0;
    }
    start = end - own;
    return __shfl_sync(kAllLanes, end, kMembers - 1);
  }

  Memory& memory_;
  const int lane_;
};

template <int kType, bool kReads, bool kWrites>
__global__ void __launch_bounds__(kWarpsInBlock* Warp::kMembers)
    packing_kernel(Job job, const Cutting cutting) {
  job.type = kType;  // for the compiler to know
  __shared__ Warp::Memory memory[kWarpsInBlock];
  const uint32_t warp = threadIdx.x / Warp::kMembers, number = blockIdx.x * kWarpsInBlock + warp;
  const uint32_t jobs = job.jobs(), warps = jobs * cutting.tiles;
  if (number >= warps) return;
  Warp team(memory[warp], threadIdx.x % Warp::kMembers);
  const Work<Warp> work{team, job, cutting};
  const uint32_t flags = kReads ? work.survey() : 0, tile = jobs == 1 ? number : number / jobs;
  const bool whole = flags || work.run<kReads, kWrites>(job.slice_of(number - tile * jobs), tile);
  if constexpr (kWrites) {
    // The last warp to get here knows every size, so the headers need no launch of their own.
    uint32_t done = 0;
    if (!team.member()) {
      if (!whole) atomicOr(job.counters + kFlagsFound, kDamaged);
      __threadfence();
      done = atomicAdd(job.counters + kTilesDone, 1) + 1;
    }
    if (team.any(done == warps)) __threadfence(), work.seal(flags);
  } else {
    if (!whole && !team.member()) job.outcome->damaged = 1;
    if (!number) work.report(flags);
  }
}

}  // namespace arfuse::packing
