// Element types, and the vector of up to 16 bytes in which every kernel moves its data.
#pragma once

#define DEVICE __device__ __forceinline__

using int64 = long long;
using uint64 = unsigned long long;

// How elements sit in memory. 16-bit ones are converted two at a time, which is several times
// quicker, and stay packed, or each would take a register.
template <class T>
struct Packing {
  using Unit = T;
  static constexpr int kElements = 1;
  static DEVICE T get(Unit unit, int) { return unit; }
  template <class Source>
  static DEVICE Unit pack(const Source* values) { return T(values[0]); }
};

// Parsing these headers is a large part of the compile time, so they come only when needed.
#ifdef USES_FLOAT16
#include <cuda_fp16.h>
template <>
struct Packing<__half> {
  using Unit = unsigned;
  static constexpr int kElements = 2;
  static DEVICE float get(Unit unit, int i) {
    return __half2float(__ushort_as_half(i ? unit >> 16 : unit & 0xffff));
  }
  static DEVICE Unit pack(const float* values) {
    const __half2 both = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const Unit&>(both);
  }
};
#endif

#ifdef USES_BFLOAT16
#include <cuda_bf16.h>
template <>
struct Packing<__nv_bfloat16> {
  using Unit = unsigned;
  static constexpr int kElements = 2;
  static DEVICE float get(Unit unit, int i) {
    return __uint_as_float(i ? unit & 0xffff0000 : unit << 16);
  }
  static DEVICE Unit pack(const float* values) {
    const __nv_bfloat162 both = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const Unit&>(both);
  }
};
#endif

constexpr int kVectorBytes = 16;

template <int kBytes> struct WordOf { using Type = uint4; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<2> { using Type = unsigned short; };

// Whether data will be read again, and so should keep its place in the caches.
enum class Cache { kKeep, kStream };

template <class T, int N>
struct Vector {
  using Word = typename WordOf<sizeof(T) * N>::Type;  // What one instruction moves.
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);
  static constexpr int kPerUnit = Packing<T>::kElements;
  static constexpr unsigned kAllLanes = (1u << N) - 1;

  typename Packing<T>::Unit units[N / kPerUnit];

  // As float or double.
  DEVICE auto operator[](int lane) const {
    return Packing<T>::get(units[lane / kPerUnit], lane % kPerUnit);
  }

  template <class Source>
  static DEVICE Vector of(const Source (&values)[N]) {
    Vector v;
#pragma unroll
    for (int u = 0; u < N / kPerUnit; ++u) v.units[u] = Packing<T>::pack(values + u * kPerUnit);
    return v;
  }

  template <Cache kCache>
  static DEVICE Vector load(const T* from) {
    const Word* source = reinterpret_cast<const Word*>(from);
    Word words[kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = kCache == Cache::kStream ? __ldcs(source + w) : source[w];
    Vector v;
    memcpy(v.units, words, sizeof(words));
    return v;
  }

  // Through an intrinsic: the compiler splits a plain store to share code with store_lanes.
  DEVICE void store(T* to) const {
    Word words[kWords];
    memcpy(words, units, sizeof(words));
#pragma unroll
    for (int w = 0; w < kWords; ++w) __stwb(reinterpret_cast<Word*>(to) + w, words[w]);
  }

  // The vector at `from + shift`, for a shift below N. It reads up to 2 N elements, as three aligned
  // halves. Registers cannot be indexed, so they then move by each bit of the rest in turn.
  static DEVICE Vector load_shifted(const T* from, unsigned shift) {
    using Half = Vector<T, N / 2>;
    constexpr int kPerHalf = sizeof(Half) / 4;
    unsigned words[3 * kPerHalf];
#pragma unroll
    for (int h = 0; h < 3; ++h) {
      const Half half = Half::template load<Cache::kKeep>(from + (shift & N / 2) + h * N / 2);
      memcpy(words + h * kPerHalf, &half, sizeof(half));
    }
    const unsigned bytes = shift % (N / 2) * sizeof(T);
#pragma unroll
    for (int step = kPerHalf / 2; step > 0; step /= 2)
#pragma unroll
      for (int i = 0; i + step < 3 * kPerHalf; ++i) words[i] = bytes & 4 * step ? words[i + step] : words[i];
#pragma unroll
    for (int i = 0; i < 2 * kPerHalf; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], bytes % 4 * 8);
    Vector v;
    memcpy(v.units, words, sizeof(v));
    return v;
  }

  // Element by element, for ragged ends and misaligned tensors. Bit j of `lanes` picks lane j.
  static DEVICE Vector load_lanes(const T* from, unsigned lanes) {
    T values[N];
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = lanes >> j & 1 ? from[j] : T(0.f);
    Vector v;
    memcpy(v.units, values, sizeof(values));
    return v;
  }

  DEVICE void store_lanes(T* to, unsigned lanes) const {
    T values[N];
    memcpy(values, units, sizeof(values));
#pragma unroll
    for (int j = 0; j < N; ++j)
      if (lanes >> j & 1) to[j] = values[j];
  }

  // In pieces of kPiece elements, which start kStride apart: those for which has(first lane).
  template <int kPiece, int kStride, class Has>
  static DEVICE Vector load_pieces(const T* from, Has has) {
    using Part = typename WordOf<sizeof(T) * kPiece>::Type;
    constexpr int kParts = sizeof(T) * kPiece / sizeof(Part);
    Part parts[N / kPiece][kParts] = {};
#pragma unroll
    for (int p = 0; p < N / kPiece; ++p)
#pragma unroll
      for (int i = 0; i < kParts; ++i)
        if (has(p * kPiece)) parts[p][i] = reinterpret_cast<const Part*>(from + p * kStride)[i];
    Vector v;
    memcpy(v.units, parts, sizeof(parts));
    return v;
  }

  template <int kPiece, int kStride, class Has>
  DEVICE void store_pieces(T* to, Has has) const {
    typename WordOf<sizeof(T) * kPiece>::Type parts[N / kPiece];
    static_assert(sizeof(parts) == sizeof(units));
    memcpy(parts, units, sizeof(parts));
#pragma unroll
    for (int p = 0; p < N / kPiece; ++p)
      if (has(p * kPiece)) *reinterpret_cast<decltype(+parts)>(to + p * kStride) = parts[p];
  }
};

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The mask of the first `count` of N lanes, for any count.
template <int N, class Count>
DEVICE unsigned first_lanes(Count count) {
  return (1u << (count < 0 ? 0 : count > N ? N : int(count))) - 1;
}

template <class... Pointers>
DEVICE bool all_aligned(Pointers... pointers) {
  return (reinterpret_cast<uint64>(pointers) | ...) % kVectorBytes == 0;
}
