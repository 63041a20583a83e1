// Runs the packing jobs of the CPU and of a warp on whole, damaged, short and overflowing messages,
// in buffers of exactly their size. Both must refuse the same messages, and read the others alike.
#include <cmath>
#include <random>
#include <vector>

#include "../cuda-standin/src/warps.h"
#ifdef __AVX2__
#include "packing_x86.cpp"
#define ISA Avx2
#else
#include "packing_cpu.h"
#define ISA Scalar
#endif
#include "packing_warp.h"

using namespace arfuse;
using namespace arfuse::packing;
using Bytes = std::vector<uint8_t>;

constexpr int kType = ARFUSE_TYPE;
std::mt19937 draw(0);

#define CHECK(x) (x) || (fprintf(stderr, "line %d: %s\n", __LINE__, #x), exit(1), false)

template <bool kReads, bool kWrites>
void run(const Job& job, bool on_warps) {
  if (!on_warps) return run_tiles<Core<ISA>, kType, kReads, kWrites>(job);
  const Cutting cutting(job);
  standin::run_grid(divide_up(job.jobs() * cutting.tiles, kWarpsInBlock), kWarpsInBlock * 32,
                    [&] { packing_kernel<kType, kReads, kWrites>(job, cutting); });
}

Bytes random_values(uint32_t count) {
  const uint32_t kept = ~0u << draw() % 24, spread = draw() % 2 * draw() % 90, zeros = draw() % 5;
  const int item_bytes = kType == kFloat ? 4 : 2;
  Bytes bytes(count * item_bytes);
  for (uint32_t i = 0; i < count; ++i) {
    float x = std::ldexp(std::normal_distribution<float>()(draw), -int(draw() % (spread + 1)));
    x = draw() % 4 < zeros ? (spread % 2 ? x * 0 : 0)
                           : bit_cast<float>(bit_cast<uint32_t>(x) & kept);
    const uint32_t bits = kType == kFloat  ? bit_cast<uint32_t>(x)
                          : kType == kHalf ? to_half(x).bits
                                           : to_bfloat16(x).bits;
    memcpy(&bytes[i * item_bytes], &bits, item_bytes);
  }
  return bytes;
}

void damage(Bytes& message, uint32_t table_end) {
  for (int changes = 1 + draw() % 4; changes--;) {
    const size_t at = draw() % (draw() % 2 ? table_end : message.size()), fill = draw() % 4;
    const size_t end = std::min(message.size(), at + (draw() % 4 ? 1 : draw() % 300));
    for (size_t i = at; i < end; ++i)
      message[i] = fill < 2 ? message[i] ^ 1 << draw() % 8 : -fill % 2;
  }
  if (draw() % 4 == 0) {
    const uint32_t size = std::max(sizeof(Header), draw() % message.size() / 8 * 8);
    message = Bytes(message.begin(), message.begin() + size);
    if (draw() % 2) reinterpret_cast<Header*>(message.data())->size_bytes = size;
  }
}

// Returns whether the message was refused.
bool attempt() {
  uint32_t counters[kFirstCursor + 1] = {};
  Job job = {};
  job.count = 1 + draw() % 2500, job.type = kType, job.slices = 1, job.slice = -1;
  job.before = job.after = 1, job.counters = counters;
  Bytes values = random_values(job.count);
  job.values = reinterpret_cast<char*>(values.data());
  const auto encode = [&](uint32_t room) {
    Bytes message(room);
    Job encoding = job;
    encoding.kind = kEncode, encoding.outbox = message.data(), encoding.out_bytes = room;
    return run<false, true>(encoding, draw() % 2), message;
  };
  const auto header_of = [](const Bytes& message) {
    return *reinterpret_cast<const Header*>(message.data());
  };
  const uint32_t size = header_of(encode(sizeof(Header))).size_bytes;
  const bool overflows = draw() % 8 == 0, is_damaged = !overflows && draw() % 6;
  Bytes message = encode(overflows ? std::max(sizeof(Header), draw() % size) : size);
  CHECK(header_of(message).size_bytes == size && size <= Cutting(job).most_bytes(job));
  if (is_damaged) damage(message, Cutting(job).table_end());

  job.inbox = message.data(), job.in_bytes = message.size(), job.received = 1;
  Outcome outcomes[2] = {};
  Bytes results[2];
  uint32_t flags[2];
  for (bool on_warps : {false, true}) {
    Job decoding = job, adding = job;
    results[on_warps].resize(values.size());
    decoding.kind = kDecode, decoding.outcome = &outcomes[on_warps];
    decoding.values = reinterpret_cast<char*>(results[on_warps].data());
    run<true, false>(decoding, on_warps);
    Bytes sum(Cutting(job).most_bytes(job));
    adding.kind = kReduce, adding.slice = 0, adding.own = 1, adding.outbox = sum.data(),
    adding.out_bytes = sum.size();
    run<true, true>(adding, on_warps);
    flags[on_warps] = header_of(sum).agreed.flags;
    CHECK(!counters[kTilesDone] && !counters[kFlagsFound] && !counters[kFirstCursor]);
  }
  const bool refused = outcomes[0].damaged || outcomes[0].overflowed;
  CHECK(!memcmp(&outcomes[0], &outcomes[1], sizeof(Outcome)));
  CHECK(flags[0] == flags[1] && refused == bool(flags[0]));
  CHECK(refused || results[0] == results[1]);
  CHECK(is_damaged ||
        (overflows ? outcomes[0].overflowed && !outcomes[0].damaged : results[0] == values));
  return refused;
}

int main(int argc, char** argv) {
  const int attempts = atoi(argv[1]);
  int refused = 0;
  for (int i = 0; i < attempts; ++i) refused += attempt();
  printf("refused %d\n", refused);
  return refused < attempts / 2;
}
