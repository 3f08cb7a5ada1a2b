// Sums in a fixed order, so that every run gives the same bits.
#pragma once
#include "common/vector.cuh"

constexpr int kWarp = 32;

// Both norms reduce two quantities at a time.
template <class T, class Second = T>
struct alignas(2 * sizeof(T)) Pair {
  T first;
  Second second;

  DEVICE void operator+=(const Pair& other) {
    first += other.first;
    second += other.second;
  }
};

template <class T>
DEVICE T from_lane(T value, int distance) { return __shfl_xor_sync(~0u, value, distance); }

template <class T, class Second>
DEVICE Pair<T, Second> from_lane(Pair<T, Second> value, int distance) {
  return {from_lane(value.first, distance), from_lane(value.second, distance)};
}

// The sum over each group of `lanes` neighbours (a power of two, at most a warp), given to all of
// them. The whole warp must call it.
template <class T>
DEVICE T lane_sum(T value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += from_lane(value, distance);
  return value;
}

// term(first) + term(first + stride) + ... below `end`, with kDepth loads in flight.
template <int kDepth, class Term>
DEVICE auto strided_sum(int first, int end, int stride, Term term) {
  using Value = decltype(term(0));
  Value sum = {};
  for (; first < end; first += kDepth * stride) {
    Value held[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k)
      held[k] = first + k * stride < end ? term(first + k * stride) : Value{};
#pragma unroll
    for (int k = 0; k < kDepth; ++k) sum += held[k];
  }
  return sum;
}

// Adds the block's `share` to a counter. True in the block that brings it to `total`, which then
// sees what the others wrote, and sets it to zero for the next launch.
DEVICE bool completes(unsigned* counter, unsigned share, unsigned total) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned before;  // Quicker than atomicAdd between two __threadfence calls.
    asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
    is_last = before + share == total;
    if (before + share == total) *counter = 0;
  }
  __syncthreads();
  return is_last;
}
