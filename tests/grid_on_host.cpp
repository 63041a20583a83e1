// Runs every thread of the CUDA kernel's grid in turn, on the CPU.
#include "../csrc/grid.h"

ARFUSE_EXPORT int64_t run_grid(void* dst, int dst_type, const void* src, int src_type,
                               int64_t count, double factor, int64_t threads) {
  using namespace arfuse;
  int64_t singles = 0;
  with_types(dst_type, src_type, [&](auto dst_tag, auto src_tag) {
    auto* to = static_cast<decltype(dst_tag)*>(dst);
    auto* from = static_cast<const decltype(src_tag)*>(src);
    const Split parts = split(to, from, count);
    singles = parts.singles;
    for (int64_t thread = 0; thread < threads; ++thread) {
      scale_cast_share(to, from, parts, factor, thread, threads);
    }
  });
  return singles;
}
