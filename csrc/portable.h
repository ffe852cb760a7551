// What lets one body of code run on both a CPU and a GPU.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PORTABLE __device__ __forceinline__
#else
#define PORTABLE inline __attribute__((always_inline))
#endif

namespace fastfusion {

template <class T>
PORTABLE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PORTABLE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
PORTABLE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Four floats: one SIMD register on a CPU, and four registers of one thread on a GPU.
#ifdef __CUDACC__
struct Four {
  float v[4];

  PORTABLE float& operator[](int i) { return v[i]; }
  PORTABLE float operator[](int i) const { return v[i]; }
  PORTABLE Four operator+(Four b) const { return {v[0] + b[0], v[1] + b[1], v[2] + b[2], v[3] + b[3]}; }
  PORTABLE Four operator-(Four b) const { return {v[0] - b[0], v[1] - b[1], v[2] - b[2], v[3] - b[3]}; }
  PORTABLE Four operator*(Four b) const { return {v[0] * b[0], v[1] * b[1], v[2] * b[2], v[3] * b[3]}; }
  PORTABLE Four operator*(float b) const { return *this * Four{b, b, b, b}; }
};
#else
using Four = float __attribute__((vector_size(16)));
#endif

// Output types. Both 16-bit ones round to nearest, ties to even, as PyTorch does.
struct BFloat16 {
  uint16_t bits;

  PORTABLE BFloat16(float value) {
    const uint32_t word = same_bits<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  uint16_t bits;

  PORTABLE Float16(float value) {
    constexpr uint32_t kTooLarge = (127 + 16) << 23, kSmallestNormal = (127 - 14) << 23, kRebias = (127 - 15) << 23;
    const uint32_t word = same_bits<uint32_t>(value), magnitude = word & 0x7fffffff;
    uint32_t half;
    if (magnitude >= kTooLarge) {
      half = value != value ? 0x7e00 : 0x7c00;
    } else if (magnitude < kSmallestNormal) {
      // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
      half = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<uint32_t>(0.5f);
    } else {
      half = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = (word >> 16 & 0x8000) | half;
  }
};

// A loop's share for one worker: first, first + step, ...
struct Share {
  int first, step;
};

}  // namespace fastfusion
