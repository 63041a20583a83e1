// A packed message, and the three jobs on a chunk's messages: encode, reduce and decode.
//
// A message holds one *slice* of a chunk: a `Header`, an `Entry` for each tile, and the tiles in
// any order. Its numbers are little-endian, as on every processor that we build for.
#pragma once

#include "tile.h"

namespace arfuse::packing {

// Ranks compare this while wrapping. Raise it with any change to the format.
constexpr uint32_t kVersion = 2;

enum Flags : uint32_t { kOverflowed = 1, kDamaged = 2 };

// This covers all messages of the job that wrote it, and all that this job read. So the ranks agree
// on it with no collective of their own.
struct Agreed {
  uint32_t flags, most_terms_bytes, most_sums_bytes;
};

struct alignas(8) Header {
  uint32_t tag;
  uint32_t count;       // of the chunk's values
  uint32_t size_bytes;  // which is more than the message's room, if it has overflowed
  Agreed agreed;
};

// What the job that ends a collective reports. encodings/encoding.py has the same fields.
struct Outcome {
  float terms_share, sums_share;  // the largest messages, over the room for the longest
  float overflowed;
  float damaged;  // is only ever set
  float overflowed_here;
};

enum Kind : int32_t {
  kEncode,  // every slice but `slice`, times `before`, to its message in the outbox
  kReduce,  // the sum of `slice`, to a message in the outbox or, with none, to `result`
  kDecode,  // every message of the inbox but `slice`, times `after`, to its slice
};

// kernels/packing.py has the same fields. If a message of the inbox has a flag, no value is
// written.
struct Job {
  char* values;
  char* result;
  const uint8_t* inbox;
  uint8_t* outbox;
  uint32_t* counters;  // `kFirstCursor` + `slices` words, which are zero before and after
  Outcome* outcome;
  int64_t row_stride;  // between slices that are rows; or zero, to deal the tiles out in turn
  uint32_t count;      // of a row's values, or of all
  uint32_t in_bytes, out_bytes;  // the room for each message
  int32_t kind, type, slices, slice;
  int32_t received;  // messages in the inbox
  int32_t own;       // the place among them of the term from `values`, whose message is not decoded
  float before, after;

  ARFUSE_INLINE uint32_t tag() const { return 0xa7f00000 | kVersion << 8 | type; }
  ARFUSE_INLINE int item_bytes() const { return type == kFloat ? 4 : 2; }
  ARFUSE_INLINE int written() const { return kind == kEncode ? slices : 1; }
  // The slices that it works on.
  ARFUSE_INLINE int jobs() const { return kind == kReduce ? 1 : slices - (slice >= 0); }
  ARFUSE_INLINE int slice_of(int job) const {
    return kind == kReduce ? slice : job + (slice >= 0 && job >= slice);
  }
};

enum Counter { kTilesDone, kFlagsFound, kFirstCursor };

// Calls `visit` with the job's type, whether it reads messages and whether it writes them, as
// constants.
template <class Visit>
void with_constants(const Job& job, Visit visit) {
  const auto typed = [&](auto type) {
    if (job.kind == kEncode) return visit(type, std::false_type{}, std::true_type{});
    if (job.outbox) return visit(type, std::true_type{}, std::true_type{});
    visit(type, std::true_type{}, std::false_type{});
  };
  if (job.type == kFloat) return typed(std::integral_constant<int, kFloat>{});
  if (job.type == kHalf) return typed(std::integral_constant<int, kHalf>{});
  typed(std::integral_constant<int, kBFloat16>{});
}

// How the values are cut into slices and tiles. Dealt slices share out the last round evenly.
struct Cutting {
  uint32_t width, tiles, last_values;

  explicit Cutting(const Job& job)
      : width(job.row_stride ? job.count : divide_up(job.count, 8 * job.slices) * 8),
        tiles(width ? divide_up(width, kTileValues) : 1),
        last_values(width - (tiles - 1) * kTileValues) {}

  ARFUSE_INLINE uint32_t table_end() const { return sizeof(Header) + tiles * sizeof(Entry); }
  ARFUSE_INLINE uint32_t most_bytes(const Job& job) const {
    return divide_up(table_end() + width * job.item_bytes(), 16) * 16;
  }

  // Returns the tile's first value, and sets its size.
  ARFUSE_INLINE char* find(const Job& job, int slice, uint32_t tile, uint32_t& size_bytes) const {
    uint32_t count = tile + 1 < tiles ? kTileValues : last_values;
    int64_t first = slice * job.row_stride + tile * kTileValues;
    if (!job.row_stride) {
      const uint32_t dealt = tile * job.slices * kTileValues + slice * count;
      first = dealt < job.count ? dealt : job.count;
      count = job.count - first < count ? job.count - first : count;
    }
    size_bytes = count * job.item_bytes();
    return job.values + first * job.item_bytes();
  }
};

// Sums and products are computed in fp32, and rounded to the values' type.
template <class Isa>
struct Arithmetic {
  using Values = typename Isa::Values;
  using Lane = typename Isa::Lane;
  using Floats = typename Isa::Floats;

  ARFUSE_DEVICE static void widen(Values& x, int type) {
    if (type != kHalf) return;
    ARFUSE_FOR(i, Isa::kLanes) x.lanes[i] = bit_cast<Lane>(Isa::widen_half(x.lanes[i]));
  }

  ARFUSE_DEVICE static void round(Values& x, int type) {
    if (type == kHalf) {
      ARFUSE_FOR(i, Isa::kLanes) x.lanes[i] = Isa::round_to_half(bit_cast<Floats>(x.lanes[i]));
    } else if (type == kBFloat16) {
      ARFUSE_FOR(i, Isa::kLanes) x.lanes[i] = Isa::round_to_bfloat16(bit_cast<Floats>(x.lanes[i]));
    }
  }

  // A factor of 1 changes no bit, not even a NaN's.
  ARFUSE_DEVICE static void scale(Values& x, float factor, int type) {
    if (factor == 1) return;
    widen(x, type);
    ARFUSE_FOR(i, Isa::kLanes) {
      x.lanes[i] = bit_cast<Lane>(Isa::multiply(bit_cast<Floats>(x.lanes[i]), factor));
    }
    round(x, type);
  }

  ARFUSE_DEVICE static void add(Values& x, const Values& y) {
    ARFUSE_FOR(i, Isa::kLanes) {
      x.lanes[i] = bit_cast<Lane>(bit_cast<Floats>(y.lanes[i]) + bit_cast<Floats>(x.lanes[i]));
    }
  }
};

// What a team does with one tile of a job.
template <class Team>
struct Work {
  using Isa = typename Team::Isa;
  using Values = typename Isa::Values;
  using Math = Arithmetic<Isa>;

  Team& team;
  const Job& job;
  const Cutting& cutting;

  // Returns the flags of the inbox's messages.
  ARFUSE_DEVICE uint32_t survey() const {
    uint32_t flags = 0;
    for (int i = team.member(); i < job.received; i += Team::kMembers) {
      const Header header = header_of(i);
      const bool fits =
          cutting.table_end() <= header.size_bytes && header.size_bytes <= job.in_bytes;
      const bool is_ours = header.tag == job.tag() && header.count == job.count;
      flags |= is_ours && (fits || header.agreed.flags) ? header.agreed.flags : kDamaged;
    }
    return (team.any(flags & kOverflowed) ? kOverflowed : 0) | (team.any(flags > 1) ? kDamaged : 0);
  }

  // Codes a tile, or gives its sum or its values. Returns whether all that it read was whole.
  template <bool kReads, bool kWrites>
  ARFUSE_DEVICE bool run(int slice, uint32_t tile) const {
    uint32_t size_bytes;
    char* values = cutting.find(job, slice, tile, size_bytes);
    Tile<Team> total;
    const bool is_sum = kReads && job.kind == kReduce;
    // The last term of a sum is added on the way out, if it is our own. Two terms commute.
    const bool own_is_last = is_sum && job.received && (terms() == 2 || job.own == terms() - 1);
    if (kReads && !add_up(total, slice, tile, values, size_bytes, own_is_last)) return false;
    const auto finish = [&](auto give) {
      if constexpr (kWrites) {
        team.each(kGroups, [&](int g) { total[g] = give(g); });
      } else {
        char* to = is_sum ? job.result + int64_t{tile} * kTileValues * job.item_bytes() : values;
        team.store(to, size_bytes, job.type, [&](int g) {
          Values x = give(g);
          return Math::scale(x, job.after, job.type), x;
        });
      }
    };
    if (!kReads || own_is_last) {
      const auto own = team.load(values, size_bytes, job.type);
      finish([&](int g) {
        Values x = own(g);
        Math::scale(x, job.before, job.type);
        if (kReads) Math::widen(x, job.type), Math::add(x, total[g]), Math::round(x, job.type);
        return x;
      });
    } else if (!kWrites || job.type != kFloat) {
      finish([&](int g) {
        Values x = total[g];
        if (is_sum) Math::round(x, job.type);
        return x;
      });
    }
    if constexpr (kWrites) write(total, kReads ? 0 : slice, tile, size_bytes);
    return true;
  }

  // Writes the outbox's headers, once every tile has taken its place. `flags` are the inbox's.
  ARFUSE_DEVICE void seal(uint32_t flags) const {
    const volatile uint32_t* counters = job.counters;  // which other warps have written
    const uint32_t found = counters[kFlagsFound];
    uint32_t most = 0;
    for (int i = team.member(); i < job.written(); i += Team::kMembers) {
      // The size of a sum that was never made is unknown.
      const uint32_t size =
          flags ? cutting.most_bytes(job) : cutting.table_end() + 4 * counters[kFirstCursor + i];
      header_out(i).size_bytes = size, job.counters[kFirstCursor + i] = 0;
      most = size > most ? size : most;
    }
    most = team.most(most);
    Agreed agreed = merged_headers(flags | found | (most > job.out_bytes ? kOverflowed : 0));
    if (job.kind == kEncode) agreed.most_terms_bytes = most;
    if (job.kind == kReduce && most > agreed.most_sums_bytes) agreed.most_sums_bytes = most;
    for (int i = team.member(); i < job.written(); i += Team::kMembers) {
      header_out(i).tag = job.tag(), header_out(i).count = job.count, header_out(i).agreed = agreed;
    }
    if (!team.member()) job.counters[kTilesDone] = job.counters[kFlagsFound] = 0;
  }

  ARFUSE_DEVICE void report(uint32_t flags) const {
    const Agreed agreed = merged_headers(flags);
    if (team.member()) return;
    const float most_bytes = cutting.most_bytes(job);
    job.outcome->terms_share = agreed.most_terms_bytes / most_bytes;
    job.outcome->sums_share = agreed.most_sums_bytes / most_bytes;
    job.outcome->overflowed = job.outcome->overflowed_here = flags & kOverflowed ? 1 : 0;
    if (flags & kDamaged) job.outcome->damaged = 1;
  }

 private:
  ARFUSE_DEVICE int terms() const { return job.received + (job.own == job.received); }
  ARFUSE_DEVICE const uint8_t* message(int i) const {
    return job.inbox + int64_t{i} * job.in_bytes;
  }
  ARFUSE_DEVICE Header header_of(int i) const {
    return *reinterpret_cast<const Header*>(message(i));
  }

  ARFUSE_DEVICE Header& header_out(int i) const {
    return *reinterpret_cast<Header*>(job.outbox + int64_t{i} * job.out_bytes);
  }

  ARFUSE_DEVICE Agreed merged_headers(uint32_t flags) const {
    uint32_t terms = 0, sums = 0;
    for (int i = team.member(); i < job.received; i += Team::kMembers) {
      const Agreed theirs = header_of(i).agreed;
      terms = theirs.most_terms_bytes > terms ? theirs.most_terms_bytes : terms;
      sums = theirs.most_sums_bytes > sums ? theirs.most_sums_bytes : sums;
    }
    if (job.received) terms = team.most(terms), sums = team.most(sums);
    return {flags, terms, sums};
  }

  // Adds the terms in their order. To decode is to take one term, and leave its bits as they are.
  ARFUSE_DEVICE bool add_up(Tile<Team>& total, int slice, uint32_t tile, const char* values,
                            uint32_t size_bytes, bool without_own) const {
    const bool is_sum = job.kind == kReduce;
    const int first = is_sum ? without_own && !job.own : slice;
    const int end = is_sum ? terms() - (without_own && job.own) : slice + 1;
    for (int term = first; term < end; ++term) {
      const bool is_own = is_sum && term == job.own;
      const auto take = [&](int g, Values x) {
        if (is_sum) Math::widen(x, job.type);
        if (term != first) Math::add(x, total[g]);
        total[g] = x;
      };
      const char* stored = values;
      if (!is_own) {
        const Entry entry = reinterpret_cast<const Entry*>(message(term) + sizeof(Header))[tile];
        const uint32_t start = cutting.table_end() + 4 * entry.start;
        const uint32_t most = divide_up(size_bytes, 4);
        if (entry.size > most || start + 4 * entry.size > header_of(term).size_bytes) return false;
        stored = reinterpret_cast<const char*>(message(term)) + start;
        if (entry.size && entry.size < most) {
          team.fetch_code(reinterpret_cast<const uint32_t*>(stored), entry.size);
          if (!decode_tile(team, entry, take)) return false;
          continue;
        }
        if (!entry.size) {
          team.each(kGroups, [&](int g) { team.fetch_ahead(), take(g, Values()); });
          continue;
        }
      }
      const float factor = is_own ? job.before : 1;
      const auto group = team.load(stored, size_bytes, job.type);
      team.each(kGroups, [&](int g) {
        Values x = group(g);
        Math::scale(x, factor, job.type), take(g, x);
      });
    }
    return true;
  }

  // Nothing is written past the message's room.
  ARFUSE_DEVICE void write(const Tile<Team>& values, int index, uint32_t tile,
                           uint32_t size_bytes) const {
    const uint32_t stored_words = divide_up(size_bytes, 4);
    const Entry entry =
        encode_tile(team, values, stored_words, job.counters + kFirstCursor + index);
    const uint32_t start = cutting.table_end() + 4 * entry.start;
    if (start + 4 * entry.size > job.out_bytes) return;
    uint8_t* out = job.outbox + int64_t{index} * job.out_bytes;
    if (!team.member()) reinterpret_cast<Entry*>(out + sizeof(Header))[tile] = entry;
    if (entry.size < stored_words) {
      team.flush_code(reinterpret_cast<uint32_t*>(out + start), entry.size);
    } else {
      team.store(out + start, 4 * stored_words, job.type, [&](int g) { return values[g]; });
    }
  }
};

}  // namespace arfuse::packing
