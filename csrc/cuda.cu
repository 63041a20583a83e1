// The CUDA kernels, behind a plain C interface. Each function returns null, or an error's text.
#include <cuda_runtime.h>

#include <algorithm>

#include "packing_warp.h"
#include "rows.h"

namespace arfuse {
namespace {

constexpr int kBlockThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;  // past this, a thread takes several rows
constexpr int kWarp = 32;

unsigned blocks_for(int64_t threads) {
  return std::min((threads + kBlockThreads - 1) / kBlockThreads, kMaxBlocks);
}

// A warp takes a row at a time.
template <class Visit>
__device__ void for_each_row(int64_t count, Visit visit) {
  const int64_t first = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / kWarp;
  const int64_t warps = int64_t{gridDim.x} * kBlockThreads / kWarp;
  for (int64_t row = first; row < count; row += warps) visit(row, int(threadIdx.x % kWarp));
}

template <class Dst, class Src>
__global__ void __launch_bounds__(kBlockThreads)
    move_rows_kernel(Dst* dst, const Src* src, const int64_t* rows, int64_t count, int64_t width,
                     Math<Dst, Src> factor, int move) {
  for_each_row(count, [&](int64_t index, int lane) {
    move_row(dst, src, rows, index, width, factor, move, lane, kWarp);
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    changed_rows_kernel(bool* changed, const void* table, const void* base, int64_t count,
                        int64_t bytes) {
  for_each_row(count, [&](int64_t row, int lane) {
    const bool any = __any_sync(~0u, row_differs(table, base, row, bytes, lane, kWarp));
    if (lane == 0) changed[row] = any;
  });
}

// Runs `call` on `device`. The caller puts its own device back: done here, that could create a
// context on a GPU that the process has never used.
template <class Call>
const char* on_device(int device, Call call) {
  cudaError_t status = cudaSetDevice(device);  // a new thread has no context bound yet
  if (status == cudaSuccess) status = call();
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or the next launch would report it again
  return cudaGetErrorString(status);
}

}  // namespace
}  // namespace arfuse

// Whether the driver is new enough for this build, and the build has code for the device.
ARFUSE_EXPORT const char* arfuse_check_device(int device) {
  return arfuse::on_device(device, [] {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, arfuse::changed_rows_kernel);
  });
}

ARFUSE_EXPORT const char* arfuse_move_rows(void* dst, int dst_type, const void* src, int src_type,
                                           int64_t count, double factor, const int64_t* rows,
                                           int64_t width, int move, int device, void* stream) {
  using namespace arfuse;
  if (count == 0) return nullptr;
  return on_device(device, [&] {
    with_types(dst_type, src_type, [&](auto dst_tag, auto src_tag) {
      using Dst = decltype(dst_tag);
      using Src = decltype(src_tag);
      move_rows_kernel<Dst, Src>
          <<<blocks_for(count * kWarp), kBlockThreads, 0, static_cast<cudaStream_t>(stream)>>>(
              static_cast<Dst*>(dst), static_cast<const Src*>(src), rows, count, width,
              Math<Dst, Src>(factor), move);
    });
    return cudaGetLastError();
  });
}

ARFUSE_EXPORT const char* arfuse_changed_rows(bool* changed, const void* table, const void* base,
                                              int64_t count, int64_t bytes, int device,
                                              void* stream) {
  using namespace arfuse;
  if (count == 0) return nullptr;
  return on_device(device, [&] {
    changed_rows_kernel<<<blocks_for(count * kWarp), kBlockThreads, 0,
                          static_cast<cudaStream_t>(stream)>>>(changed, table, base, count, bytes);
    return cudaGetLastError();
  });
}

ARFUSE_EXPORT int arfuse_packing_version() { return arfuse::packing::kVersion; }

ARFUSE_EXPORT const char* arfuse_run_packing(const arfuse::packing::Job* job, int device,
                                             void* stream) {
  using namespace arfuse::packing;
  const Cutting cutting(*job);
  const unsigned blocks = divide_up(job->jobs() * cutting.tiles, kWarpsInBlock);
  return arfuse::on_device(device, [&] {
    with_constants(*job, [&](auto type, auto reads, auto writes) {
      const auto kernel = packing_kernel<type.value, reads.value, writes.value>;
      kernel<<<blocks, kWarpsInBlock * Warp::kMembers, 0, cudaStream_t(stream)>>>(*job, cutting);
    });
    return cudaGetLastError();
  });
}
