// The CUDA kernels, behind a plain C interface. Each function returns null, or an error's text.
#include <cuda_runtime.h>

#include <algorithm>

#include "grid.h"

namespace arfuse {
namespace {

constexpr int kBlockThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;  // past this, a thread takes several packs

template <class Dst, class Src>
__global__ void __launch_bounds__(kBlockThreads)
    scale_cast_kernel(Dst* dst, const Src* src, Split parts, Math<Dst, Src> factor) {
  scale_cast_share(dst, src, parts, factor, int64_t{blockIdx.x} * kBlockThreads + threadIdx.x,
                   int64_t{gridDim.x} * kBlockThreads);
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
    return cudaFuncGetAttributes(&attributes, arfuse::scale_cast_kernel<float, float>);
  });
}

ARFUSE_EXPORT const char* arfuse_scale_cast(void* dst, int dst_type, const void* src, int src_type,
                                            int64_t count, double factor, int device,
                                            void* stream) {
  using namespace arfuse;
  if (count == 0) return nullptr;
  return on_device(device, [&] {
    with_types(dst_type, src_type, [&](auto dst_tag, auto src_tag) {
      using Dst = decltype(dst_tag);
      using Src = decltype(src_tag);
      Dst* to = static_cast<Dst*>(dst);
      const Src* from = static_cast<const Src*>(src);
      const Split parts = split(to, from, count);
      const int64_t threads = std::max(parts.packs, parts.singles);
      const unsigned blocks = std::min((threads + kBlockThreads - 1) / kBlockThreads, kMaxBlocks);
      scale_cast_kernel<Dst, Src><<<blocks, kBlockThreads, 0, static_cast<cudaStream_t>(stream)>>>(
          to, from, parts, Math<Dst, Src>(factor));
    });
    return cudaGetLastError();
  });
}
