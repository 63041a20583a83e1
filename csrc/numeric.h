// The element types, and the arithmetic that every kernel applies to one element.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define ARFUSE_INLINE __host__ __device__ __forceinline__
#define ARFUSE_DEVICE __device__ __forceinline__  // under nvcc, for the GPU alone
#define ARFUSE_UNROLL _Pragma("unroll")
#define ARFUSE_ROLLED _Pragma("unroll 1")
#else
#define ARFUSE_INLINE inline __attribute__((always_inline))
#define ARFUSE_DEVICE inline  // `flatten` on the caller goes deeper than `always_inline` lets it
#define ARFUSE_UNROLL _Pragma("GCC unroll 8")
#define ARFUSE_ROLLED _Pragma("GCC unroll 1")
#endif

#define ARFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace arfuse {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
ARFUSE_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

ARFUSE_INLINE double widen(double x) { return x; }
ARFUSE_INLINE float widen(float x) { return x; }
ARFUSE_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

ARFUSE_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = uint32_t(x.bits & 0x8000u) << 16;
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  const uint32_t rebias = magnitude >= 0x7c00u ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  return bit_cast<float>(sign | (magnitude < 0x0400u ? subnormal : normal));
#endif
}

// Both 16-bit types round to nearest, ties to even.
ARFUSE_INLINE BFloat16 to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
  return {uint16_t(x != x ? 0x7fc0u : rounded)};
#endif
}

ARFUSE_INLINE Half to_half(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fffffffu;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  uint32_t half = (magnitude - ((127 - 15) << 23) + 0xfffu + ((magnitude >> 13) & 1)) >> 13;
  half = magnitude < 0x38800000u ? subnormal : half;  // below 2^-14
  half = magnitude >= 0x47800000u ? 0x7c00u : half;   // from 2^16: infinity
  half = magnitude > 0x7f800000u ? 0x7e00u : half;    // NaN
  return {uint16_t(((bits >> 16) & 0x8000u) | half)};
#endif
}

// The product is formed in fp32, or fp64 if either side is, before it is narrowed. A gradient
// that fits the wire type only after scaling therefore does not overflow.
template <class Dst, class Src>
using Math = std::conditional_t<sizeof(Dst) == 8 || sizeof(Src) == 8, double, float>;

template <class Dst, class Src>
ARFUSE_INLINE Dst scale_cast(Src x, Math<Dst, Src> factor) {
  const Math<Dst, Src> product = widen(x) * factor;
  if constexpr (std::is_same_v<Dst, Half>) {
    return to_half(float(product));
  } else if constexpr (std::is_same_v<Dst, BFloat16>) {
    return to_bfloat16(float(product));
  } else {
    return Dst(product);
  }
}

// As kernels/library.py numbers them.
enum Type : int { kFloat, kDouble, kHalf, kBFloat16 };

// Calls `visit` with a value of the type that `code` names.
template <class Visit>
void with_type(int code, Visit visit) {
  switch (code) {
    case kFloat: return visit(float{});
    case kDouble: return visit(double{});
    case kHalf: return visit(Half{});
    case kBFloat16: return visit(BFloat16{});
  }
}

template <class Visit>
void with_types(int dst_code, int src_code, Visit visit) {
  with_type(dst_code, [&](auto dst) { with_type(src_code, [&](auto src) { visit(dst, src); }); });
}

}  // namespace arfuse
