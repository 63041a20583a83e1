// A packed message: a header, one byte for each block's length, and then the blocks.
//
// It is padded with zeros to whole 32-bit words, and these sum to zero. Its numbers are
// little-endian, as on every processor that we build for.
#pragma once

#include "packing.h"

namespace arfuse {
namespace packing {

// Ranks compare this while wrapping. Raise it with any change to the format.
constexpr uint32_t kVersion = 1;

struct Header {
  uint32_t kind;
  uint32_t count;  // of values
  uint32_t size_bytes;
  uint32_t checksum;
};

constexpr int kStored = 255;  // in place of a length: the values as they are
constexpr int kChecksumWord = 3;

template <class T>
constexpr int kBlockBytes = kBlockValues * sizeof(T);

template <class T>
constexpr uint32_t kKind = 0xa7f00000 | kVersion << 8 | sizeof(T) << 1 | std::is_same_v<T, Half>;

ARFUSE_INLINE int64_t blocks_in(int64_t count) { return (count + kBlockValues - 1) / kBlockValues; }
ARFUSE_INLINE int64_t first_block_at(int64_t count) { return sizeof(Header) + blocks_in(count); }
ARFUSE_INLINE int64_t padded(int64_t size_bytes) { return (size_bytes + 3) / 4 * 4; }

// The byte that stands for a block that has taken `written` bytes, if it has been `coded` at all.
template <class T>
ARFUSE_INLINE int length_byte(bool coded, int written) {
  return coded && written < kStored && written < kBlockBytes<T> ? written : kStored;
}

template <class T>
ARFUSE_INLINE int block_bytes(int length_byte) {
  return length_byte == kStored ? kBlockBytes<T> : length_byte;
}

// Whether `header` could start a message for `count` values, in a buffer of `capacity` bytes.
template <class T>
ARFUSE_INLINE bool is_valid(const Header& header, int64_t count, int64_t capacity) {
  const int64_t size = header.size_bytes;
  return header.kind == kKind<T> && header.count == count && size % 4 == 0 &&
         first_block_at(count) <= size && size <= capacity;
}

// Calls `visit` with a value of the type that `code` names, if the code takes that type.
template <class Visit>
void with_packed_type(int code, Visit visit) {
  with_type(code, [&](auto tag) {
    if constexpr (sizeof(tag) <= 4) visit(tag);
  });
}

}  // namespace packing
}  // namespace arfuse
