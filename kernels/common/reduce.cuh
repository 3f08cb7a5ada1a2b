// Sums in a fixed order, so that every run gives the same bits.
#pragma once
#include "common/vector.cuh"

constexpr int kWarp = 32;

// Both norms reduce two quantities at a time.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first, second;

  DEVICE void operator+=(const Pair& other) {
    first += other.first;
    second += other.second;
  }
};

// The sum over each group of `lanes` neighbours (a power of two), given to all of them.
// The whole warp must call it.
template <class T>
DEVICE T lane_sum(T value, int lanes) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    if (distance < lanes) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

template <class T>
DEVICE Pair<T> lane_sum(Pair<T> value, int lanes) {
  return {lane_sum(value.first, lanes), lane_sum(value.second, lanes)};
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

// True in the last of `blocks` blocks to get here, which then sees what the others wrote.
// The counter wraps to zero, ready for the next launch.
DEVICE bool arrives_last(unsigned* counter, unsigned blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned before;  // Quicker than atomicInc between two __threadfence calls.
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
    last = before == blocks - 1;
  }
  __syncthreads();
  return last;
}
