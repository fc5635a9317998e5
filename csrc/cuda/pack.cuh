// Each thread processes packs of eight elements: one Philox call, and one 16-byte access for
// bfloat16.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "core/offset_calculator.h"
#include "cuda/launch.cuh"

#define RK_DEVICE __device__ __forceinline__

namespace rk {

constexpr int kPackSize = kGroupSize;

// The number of elements in one 16-byte access, up to a pack. A warp's access is fully coalesced
// only if adjacent threads have adjacent packs of this size.
template <class T>
constexpr int kVectorSize = minimum<int>(kPackSize, 16 / sizeof(T));

template <class T>
constexpr int kPackAlignment = kVectorSize<T> * sizeof(T);

// kSize is a multiple of kVectorSize<T>.
template <class T, int kSize = kPackSize>
struct alignas(kPackAlignment<T>) Pack {
  T values[kSize];
};

template <class T, int kSize = kPackSize>
struct ComputePack {
  Compute<T> values[kSize];
};

RK_DEVICE float widen(Half value) { return __half2float(__ushort_as_half(value.bits)); }
RK_DEVICE float widen(BFloat16 value) { return __uint_as_float(uint32_t(value.bits) << 16); }
RK_DEVICE float widen(uint8_t value) { return value; }
RK_DEVICE float widen(float value) { return value; }
RK_DEVICE double widen(double value) { return value; }

// Rounds to nearest even and saturates, in one instruction. Do not store the low byte of the bits
// of value + 2^23 instead: ptxas 12.8 can compile that store to a conversion that always gives 255.
RK_DEVICE uint8_t round_to_byte(float value) {
#ifdef __CUDA_ARCH__
  uint32_t rounded;
  asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
#else
  return uint8_t(nearbyintf(fminf(fmaxf(value, 0), 255)));
#endif
}

template <class T>
RK_DEVICE T narrow(Compute<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return round_to_byte(value);
  } else {
    return value;
  }
}

template <class T, int kSize>
RK_DEVICE ComputePack<T, kSize> widen(const Pack<T, kSize>& pack) {
  ComputePack<T, kSize> computed;
  RK_UNROLL
  for (int i = 0; i < kSize; ++i) computed.values[i] = widen(pack.values[i]);
  return computed;
}

template <class T, int kSize>
RK_DEVICE Pack<T, kSize> narrow(const ComputePack<T, kSize>& computed) {
  Pack<T, kSize> pack;
  RK_UNROLL
  for (int i = 0; i < kSize; i += 2) {
    if constexpr (std::is_same_v<T, Half>) {
      const __half2 pair = __floats2half2_rn(computed.values[i], computed.values[i + 1]);
      memcpy(&pack.values[i], &pair, sizeof pair);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(computed.values[i], computed.values[i + 1]);
      memcpy(&pack.values[i], &pair, sizeof pair);
    } else {
      pack.values[i] = narrow<T>(computed.values[i]);
      pack.values[i + 1] = narrow<T>(computed.values[i + 1]);
    }
  }
  return pack;
}

template <class T>
RK_INLINE bool is_pack_aligned(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % kPackAlignment<T> == 0;
}

// Only the built-in vector types reliably compile to single wide accesses.
template <class T>
using VectorAccess = std::conditional_t<kPackAlignment<T> == 16, uint4, uint2>;

template <int kSize = kPackSize, class T>
RK_DEVICE Pack<T, kSize> load_aligned(const T* src) {
  VectorAccess<T> vectors[kSize / kVectorSize<T>];
  RK_UNROLL
  for (unsigned i = 0; i < sizeof vectors / sizeof vectors[0]; ++i) {
    vectors[i] = reinterpret_cast<const VectorAccess<T>*>(src)[i];
  }
  Pack<T, kSize> pack;
  memcpy(&pack, vectors, sizeof pack);
  return pack;
}

template <class T, int kSize>
RK_DEVICE void store_aligned(T* dst, const Pack<T, kSize>& pack) {
  VectorAccess<T> vectors[kSize / kVectorSize<T>];
  memcpy(vectors, &pack, sizeof pack);
  RK_UNROLL
  for (unsigned i = 0; i < sizeof vectors / sizeof vectors[0]; ++i) {
    reinterpret_cast<VectorAccess<T>*>(dst)[i] = vectors[i];
  }
}

// Loads min(count, kSize) contiguous elements one at a time, and zeroes the others.
template <int kSize = kPackSize, class T>
RK_DEVICE Pack<T, kSize> load_unaligned(const T* src, int count) {
  Pack<T, kSize> pack;
  RK_UNROLL
  for (int i = 0; i < kSize; ++i) pack.values[i] = i < count ? src[i] : T{};
  return pack;
}

template <class T, int kSize>
RK_DEVICE void store_unaligned(T* dst, const Pack<T, kSize>& pack, int count) {
  RK_UNROLL
  for (int i = 0; i < kSize; ++i) {
    if (i < count) dst[i] = pack.values[i];
  }
}

// Packs per thread in the dense kernels, which keeps up to 64 bytes in flight.
template <class T>
constexpr int kDensePacks = minimum<int>(4, 8 / sizeof(T));

// The layout of the dense kernels: contiguous, aligned, and a whole number of packs.
struct Dense {
  template <class T>
  static bool is_applicable(const T* data, const OffsetCalculator& offset_calc, int64_t count) {
    return offset_calc.is_flat() && count % kPackSize == 0 && is_pack_aligned(data);
  }

  explicit Dense(const OffsetCalculator&) {}
};

template <class T>
RK_DEVICE Pack<T> load(const T* data, Dense, int64_t first, int) {
  return load_aligned(data + first);
}

template <class T>
RK_DEVICE void store(T* data, Dense, int64_t first, int, const Pack<T>& pack) {
  store_aligned(data + first, pack);
}

// Visits elements [first, first + count). Calls access_pack(address) if they are one aligned pack,
// and otherwise access_element(address, i) for each.
template <class T, class AccessPack, class AccessElement>
RK_DEVICE void for_each_access(T* data, const OffsetCalculator& offset_calc, int64_t first,
                               int count, AccessPack access_pack, AccessElement access_element) {
  offset_calc.for_each_run(first, count, [&](int processed, int64_t offset, int length) {
    T* address = data + offset;
    if (length == kPackSize && offset_calc.row_stride() == 1 && is_pack_aligned(address)) {
      return access_pack(address);
    }
    // Compile-time indices keep the pack in registers.
    RK_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      if (i < processed || i >= processed + length) continue;
      access_element(address, i);
      address += offset_calc.row_stride();
    }
  });
}

template <class T>
RK_DEVICE Pack<T> load(const T* data, const OffsetCalculator& offset_calc, int64_t first,
                       int count) {
  Pack<T> pack = {};
  for_each_access(data, offset_calc, first, count, [&](const T* src) { pack = load_aligned(src); },
                  [&](const T* src, int i) { pack.values[i] = *src; });
  return pack;
}

template <class T>
RK_DEVICE void store(T* data, const OffsetCalculator& offset_calc, int64_t first, int count,
                     const Pack<T>& pack) {
  for_each_access(data, offset_calc, first, count, [&](T* dst) { store_aligned(dst, pack); },
                  [&](T* dst, int i) { *dst = pack.values[i]; });
}

// Returns the number of valid elements in the pack that starts at `first`.
RK_DEVICE int get_pack_length(int64_t first, int64_t total) {
  return int(minimum<int64_t>(kPackSize, total - first));
}

}  // namespace rk
