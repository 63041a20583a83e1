// The packed code of one tile of 1,024 values. Both devices run this one description of it.
//
// Every value is taken as a word that is laid out like an fp32: a sign, an exponent, the first 7
// bits of the mantissa, and a *low half* of 16 more. A *group* is 32 neighbouring values. A tile
// has these sections, each of whole words, and its `Entry` says which of them are there:
//
//   zeros      Two masks of the groups: those with some value that is not zero, and those with only
//              such values. A mask of the values follows for each group in between, and if some
//              zero is negative, a mask of those for each group that has zeros. The other sections
//              are of the remaining values, closed up into new groups.
//   signs      A byte for each value, with its sign and the first 7 bits of its mantissa.
//   largest    A byte for each group, with its largest exponent.
//   exponents  Each exponent's distance from that one, in a Rice code.
//   lengths    How many bits each low half has beyond `plain_bits`, up to its last 1, in a Rice
//   code. tails      The first `plain_bits` of each low half and those further bits, without that
//   last 1.
//
// With no lengths, the tails are nothing, the first three bits as planes, or the whole low halves.
//
// A *plane* has one bit of each value, in a word for each group. A Rice code has planes for the
// symbols' last bits, and then the rest of each symbol as that many zeros and a one. A tile that
// would not shrink is stored as it is.
//
// The code is written for a *team*: a warp with a group in each lane, or one core that takes the
// groups in turn. packing_warp.h and packing_cpu.h have the teams, and group.h the work on a group.
#pragma once

#include "group.h"

namespace arfuse::packing {

constexpr int kGroups = 32;
constexpr int kTileValues = kGroups * kGroupValues;
// Room for a tile's code, and for what the padding of its last group reads or writes beyond it.
constexpr int kCodeWords = kTileValues + 32;

// A tile's place in its message, and the shape of its code. A tile of +0 has a size of zero.
struct alignas(8) Entry {
  uint32_t start : 24, exponent_words : 8;  // the latter, like `length_words`, of the unary part
  uint32_t size : 11, has_zeros : 1, has_negative_zeros : 1, exponent_bits : 3;
  uint32_t lows : 2, plain_bits : 4, length_bits : 1, length_words : 9;
};

// How the low halves are written. Values that were bf16 have none, and those that were fp16 three
// bits.
enum Lows { kNoLows, kThreeBits, kWithLengths, kWholeLows };

template <class Team, class T>
using Each = typename Team::template Each<T>;
template <class Team>
using Tile = Each<Team, typename Team::Isa::Values>;

ARFUSE_INLINE uint32_t divide_up(uint32_t x, uint32_t by) { return (x + by - 1) / by; }

// Where a tile's zeros are.
template <class Team>
struct Zeros {
  Each<Team, uint32_t> kept, negative, starts;
  uint32_t some, full, count = kTileValues;

  // A very few zeros are cheaper to code like any other value.
  ARFUSE_DEVICE void find(Team& team, const Tile<Team>& values, Entry& entry) {
    using Isa = typename Team::Isa;
    full = team.ballot(kGroups, [&](int g) {
      return !~(kept[g] = Isa::may_have_zero(values[g]) ? Isa::nonzero(values[g]) : ~0u);
    });
    if (!~full) return;
    some = team.ballot(kGroups, [&](int g) { return kept[g] != 0; });
    add_up(team);
    if (count + 2 >= kTileValues) return void(count = kTileValues);
    entry.has_zeros = 1;
    const auto has_negative = [&](int g) {
      team.fetch_ahead();  // since a tile of zeros goes no further
      return (negative[g] = Isa::negative(values[g]) & ~kept[g]) != 0;
    };
    entry.has_negative_zeros = team.ballot(kGroups, has_negative) != 0;
  }

  ARFUSE_DEVICE uint32_t words(Entry entry) const {
    if (!entry.has_zeros) return 0;
    return 2 + ones_in(some & ~full) + entry.has_negative_zeros * ones_in(~full);
  }

  ARFUSE_DEVICE void write(Team& team, uint32_t* code, Entry entry) const {
    team.each(kGroups, [&](int g) {
      if (g < 2) code[g] = g ? full : some;
      if (full >> g & 1) return;
      if (some >> g & 1) code[kept_at(g)] = kept[g];
      if (entry.has_negative_zeros) code[negative_at(g)] = negative[g];
    });
  }

  ARFUSE_DEVICE void read(Team& team, const uint32_t* code, Entry entry) {
    some = code[0], full = code[1];
    team.each(kGroups, [&](int g) {
      const bool is_full = full >> g & 1;
      kept[g] = is_full ? ~0u : some >> g & 1 ? code[kept_at(g)] : 0;
      negative[g] = !is_full && entry.has_negative_zeros ? code[negative_at(g)] : 0;
    });
    add_up(team);
  }

 private:
  ARFUSE_DEVICE int kept_at(int g) const { return 2 + ones_in(some & ~full & ~(~0u << g)); }
  ARFUSE_DEVICE int negative_at(int g) const {
    return 2 + ones_in(some & ~full) + ones_in(~full & ~(~0u << g));
  }
  ARFUSE_DEVICE void add_up(Team& team) {
    count = team.scan(starts, [&](int g) { return ones_in(kept[g]); });
  }
};

// Where each section starts, in words.
struct Sections {
  uint32_t groups, padding, signs, largest, exponents, lengths, tails;

  ARFUSE_INLINE Sections(Entry entry, uint32_t zeros_words, uint32_t count)
      : groups(divide_up(count, kGroupValues)),
        padding(groups * kGroupValues - count),
        signs(zeros_words),
        largest(signs + divide_up(count, 4)),
        exponents(largest + divide_up(groups, 4)),
        lengths(exponents + groups * entry.exponent_bits + entry.exponent_words),
        tails(lengths + groups * entry.length_bits + entry.length_words) {}

  // `tail_bits` is for tails with lengths, and includes the last group's padding, which is left
  // out.
  ARFUSE_INLINE uint32_t end(Entry entry, uint32_t tail_bits) const {
    if (entry.lows == kWithLengths)
      return tails + divide_up(tail_bits - padding * entry.plain_bits, 32);
    if (entry.lows == kWholeLows) return tails + groups * 16 - padding / 2;
    return tails + (entry.lows == kThreeBits ? 3 * groups : 0);
  }
};

template <class Bytes>
ARFUSE_DEVICE Bytes quotients(Bytes symbols, int bits) {
  return symbols >> bits & (255u >> bits) * kOnes;
}

// These two take bytes below 128.
template <class Bytes>
ARFUSE_DEVICE Bytes one_if_any(Bytes x) {
  return (x + 0x7f7f7f7fu) >> 7 & kOnes;
}

template <class Bytes>
ARFUSE_DEVICE Bytes excess_over(Bytes x, uint32_t limit) {
  const Bytes difference = (x | 0x80808080u) - limit * kOnes, reaches = difference & 0x80808080u;
  return difference & (reaches - (reaches >> 7));
}

template <class Bytes>
ARFUSE_DEVICE Bytes tail_widths(Bytes lengths, uint32_t plain_bits) {
  return lengths - one_if_any(lengths) + plain_bits * kOnes;
}

template <class Team>
ARFUSE_DEVICE void write_planes(int g, int groups, typename Team::Isa::Bytes bytes, int bits,
                                uint32_t* code) {
  if (bits) code[g] = Team::Isa::plane(bytes, 0);  // the usual one, outside the loop
  for (int bit = 1; bit < bits; ++bit) code[bit * groups + g] = Team::Isa::plane(bytes, bit);
}

template <class Team>
ARFUSE_DEVICE auto read_planes(int g, int groups, int bits, const uint32_t* code) {
  auto bytes = Team::Isa::spread(bits ? code[g] : 0);
  for (int bit = 1; bit < bits; ++bit)
    bytes = bytes | Team::Isa::spread(code[bit * groups + g]) << bit;
  return bytes;
}

// A symbol for each value, and its Rice code.
template <class Team>
struct Rice {
  using Isa = typename Team::Isa;

  Each<Team, typename Isa::Bytes> symbols;
  uint32_t start;  // of this member's groups in the unary part, in bits

  // Returns the words of the unary part.
  ARFUSE_DEVICE uint32_t measure(Team& team, int groups, int bits) {
    const auto lengths = [&](int g) { return quotients(symbols[g], bits) + kOnes; };
    return divide_up(team.lay_out(groups, start, lengths), 32);
  }

  ARFUSE_DEVICE void write(Team& team, int groups, int bits, uint32_t* code) const {
    typename Isa::Writer unary(code + bits * groups, start);
    team.each(groups, [&](int g) {
      write_planes<Team>(g, groups, symbols[g], bits, code);
      Isa::put_unary(unary, quotients(symbols[g], bits));
    });
    team.sync();
    unary.finish();
  }

  // Returns whether the unary part held a symbol for each value, and no more.
  ARFUSE_DEVICE bool read(Team& team, int groups, int bits, const uint32_t* code, int words) {
    const uint8_t* ones = team.find_ones(code + bits * groups, words, groups * kGroupValues);
    if (!ones) return false;
    const uint32_t mask = (bits ? 255u >> bits : 127) * kOnes;
    team.each(groups, [&](int g) {
      typename Isa::Bytes here, before;
      Isa::load_neighbours(ones + g * kGroupValues, here, before);
      const auto zeros = ((here | 0x80808080u) - (before & 0x7f7f7f7fu) - kOnes) & mask;
      symbols[g] = zeros << bits | read_planes<Team>(g, groups, bits, code);
    });
    return true;
  }
};

// The low halves of a tile's values.
template <class Team>
struct LowHalves {
  using Isa = typename Team::Isa;

  Each<Team, typename Isa::Halves> halves;
  Rice<Team> lengths;
  uint32_t start, tail_bits = 0;

  // Chooses how they are written.
  ARFUSE_DEVICE void measure(Team& team, int groups, Entry& entry) {
    const auto have = [&](uint32_t bits) {
      return team.any_group(groups, [&](int g) { return Isa::has_bits(halves[g], bits); });
    };
    if (!have(0xffff)) return;
    if (!have(0x1fff)) return void(entry.lows = kThreeBits);
    const uint32_t count = groups * kGroupValues;
    const uint32_t total =
        team.sum(groups, [&](int g) { return lengths.symbols[g] = Isa::lengths(halves[g]); });
    if (total > 13 * count) return void(entry.lows = kWholeLows);
    // Few values are more than two bits shorter than the mean, so those bits go without saying.
    const uint32_t plain_bits = total < 3 * count ? 0 : (total - 7 * count / 4) / count;
    const int length_bits = 4 * total > 7 * count;
    tail_bits = team.lay_out(groups, start, [&](int g) {
      lengths.symbols[g] = excess_over(lengths.symbols[g], plain_bits);
      return tail_widths(lengths.symbols[g], plain_bits);
    });
    const uint32_t words = lengths.measure(team, groups, length_bits);
    if (tail_bits + 32 * words >= (16 - length_bits) * count) return void(entry.lows = kWholeLows);
    entry.lows = kWithLengths, entry.plain_bits = plain_bits;
    entry.length_bits = length_bits, entry.length_words = words;
  }

  ARFUSE_DEVICE void write(Team& team, Entry entry, const Sections& at, uint32_t* code) const {
    uint32_t* tails = code + at.tails;
    if (entry.lows == kWithLengths) {
      lengths.write(team, at.groups, entry.length_bits, code + at.lengths);
      typename Isa::Writer out(tails, start);
      team.each(at.groups, [&](int g) {
        Isa::put_tails(out, halves[g], tail_widths(lengths.symbols[g], entry.plain_bits));
      });
      team.sync();
      out.finish();
    } else if (entry.lows == kThreeBits) {
      team.each(at.groups, [&](int g) {
        write_planes<Team>(g, at.groups, quotients(Isa::high_bytes(halves[g]), 5), 3, tails);
      });
    } else if (entry.lows == kWholeLows) {
      team.each(at.groups, [&](int g) { Isa::store_halves(tails + g * 16, halves[g]); });
    }
  }

  // Returns whether they end where the tile does.
  ARFUSE_DEVICE bool read(Team& team, Entry entry, const Sections& at, const uint32_t* code) {
    if (entry.lows != kWithLengths) return at.end(entry, 0) == entry.size;
    if (!lengths.read(team, at.groups, entry.length_bits, code + at.lengths, entry.length_words)) {
      return false;
    }
    const uint32_t plain_bits = entry.plain_bits;
    Each<Team, typename Isa::Tails> tails;
    tail_bits = team.lay_out(at.groups, start, [&](int g) {
      const auto stated = lengths.symbols[g] & 0x7f7f7f7fu;
      const auto beyond = stated - excess_over(stated, 16 - plain_bits);
      tails[g] = Isa::expect_tails(tail_widths(beyond, plain_bits), one_if_any(beyond));
      return tail_widths(beyond, plain_bits);
    });
    if (at.end(entry, tail_bits) != entry.size) return false;
    uint32_t bit = start;
    team.each(at.groups, [&](int g) { Isa::get_tails(code + at.tails, bit, tails[g], halves[g]); });
    return true;
  }

  // One group's, after `read`.
  ARFUSE_DEVICE typename Isa::Halves of(int g, Entry entry, const Sections& at,
                                        const uint32_t* code) const {
    if (entry.lows == kNoLows) return Isa::with_high_bytes(Isa::repeat(0));
    if (entry.lows == kWithLengths) return halves[g];
    if (entry.lows == kWholeLows) return Isa::load_halves(code + at.tails + g * 16);
    return Isa::with_high_bytes(read_planes<Team>(g, at.groups, 3, code + at.tails) << 5);
  }
};

// Writes the tile's code to `team.code()`, unless it would take `stored_words` or more. The entry
// then has that size. The tile takes its place in the message at `cursor`, and moves that on.
template <class Team>
ARFUSE_DEVICE Entry encode_tile(Team& team, const Tile<Team>& values, uint32_t stored_words,
                                uint32_t* cursor) {
  using Isa = typename Team::Isa;
  Entry entry = {};
  Zeros<Team> zeros;
  zeros.find(team, values, entry);
  if (!zeros.count && !entry.has_negative_zeros) return {};
  const int groups = divide_up(zeros.count, kGroupValues);

  Each<Team, typename Isa::Bytes> signs;
  Each<Team, uint8_t> largest;
  Rice<Team> distances;
  LowHalves<Team> lows;
  const auto split = [&](const Tile<Team>& kept) {
    return team.sum(groups, [&](int g) {
      team.fetch_ahead();
      typename Isa::Bytes exponents;
      const uint32_t most = largest[g] = Isa::split(kept[g], signs[g], exponents, lows.halves[g]);
      return distances.symbols[g] = Isa::repeat(most) - exponents;
    });
  };
  const uint32_t total = entry.has_zeros && zeros.count
                             ? split(team.close_up(values, zeros.kept, zeros.starts, zeros.count))
                             : split(values);
  int bits = 1;  // the logarithm of the mean distance
  ARFUSE_FOR(i, 6) bits += total + 16 * groups >= uint32_t(groups * kGroupValues) << (i + 2);
  entry.exponent_bits = bits;
  entry.exponent_words = distances.measure(team, groups, bits);
  lows.measure(team, groups, entry);
  const Sections at(entry, zeros.words(entry), zeros.count);
  const uint32_t size = at.end(entry, lows.tail_bits);
  if (size >= stored_words) entry = {};
  entry.size = size < stored_words ? size : stored_words;
  const uint32_t start = team.take_place(cursor, entry.size);  // which a GPU answers meanwhile
  if (size >= stored_words) return entry.start = team.from_first(start), entry;

  // The padding's signs reach past their section, but they are zeros too.
  uint32_t* code = team.code();
  team.sync();
  team.clear(code + at.largest, (entry.lows == kWithLengths ? size : at.tails) - at.largest);
  if (entry.has_zeros) zeros.write(team, code, entry);
  team.each(groups, [&](int g) { Isa::store_bytes(code + at.signs + g * 8, signs[g]); });
  team.sync();
  team.each(groups, [&](int g) { reinterpret_cast<uint8_t*>(code + at.largest)[g] = largest[g]; });
  distances.write(team, groups, bits, code + at.exponents);
  lows.write(team, entry, at, code);
  team.sync();
  entry.start = team.from_first(start);
  return entry;
}

// Reads the code in `team.code()`, and calls `take(g, values)` for each group. Whatever the entry
// and the code hold, it stays inside `kCodeWords`. Returns false, with no call, if they disagree.
template <class Team, class Take>
ARFUSE_DEVICE bool decode_tile(Team& team, Entry entry, Take take) {
  using Isa = typename Team::Isa;
  const uint32_t* code = team.code();
  Zeros<Team> zeros;
  if (entry.has_zeros) zeros.read(team, code, entry);
  const Sections at(entry, zeros.words(entry), zeros.count);
  Rice<Team> distances;
  LowHalves<Team> lows;
  if (at.tails > entry.size || !lows.read(team, entry, at, code) ||
      !distances.read(team, at.groups, entry.exponent_bits, code + at.exponents,
                      entry.exponent_words)) {
    return false;
  }
  const auto joined = [&](int g) {
    const uint32_t largest = reinterpret_cast<const uint8_t*>(code + at.largest)[g];
    return Isa::join(Isa::load_bytes(code + at.signs + g * 8),
                     Isa::repeat(largest) - distances.symbols[g], lows.of(g, entry, at, code));
  };
  if (entry.has_zeros) {
    team.open_up(at.groups, joined, zeros.kept, zeros.negative, zeros.starts, take);
  } else {
    team.each(kGroups, [&](int g) { take(g, joined(g)); });
  }
  return true;
}

}  // namespace arfuse::packing
