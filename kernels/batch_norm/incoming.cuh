// The gradient at the activation's output, from what autograd gives: a dense tensor, a slice of the
// channels of a wider one, one for each branch of a fork, or that of a pool's output.
#pragma once
#include "batch_norm/pool.cuh"

constexpr bool kSliced = SLICED, kForked = FORKED;

struct Gradients {
  const T* grad_output;
  const T* grad_twin;
  int64 gap;  // The channels of the wider tensor that are not ours. They are whole vectors.
  int64 twin_gap;
  Pool pool;
};

struct Branches {
  static constexpr int kTensors = 1 + kForked;

  Elements first, second;

  template <Cache kCache, class Walk>
  static DEVICE Branches load(const Walk& walk, const Position& at, const Gradients& from) {
    const int64 rows = kSliced ? walk.outer(at.step) * walk.g.inner : 0;
    Branches loaded = {at.load<kCache>(from.grad_output + rows * from.gap)};
    if (kForked) loaded.second = at.load<kCache>(from.grad_twin + rows * from.twin_gap);
    return loaded;
  }

  // Rounded, as autograd's own sum is.
  DEVICE Elements gradient() const {
    if (!kForked) return first;
    Acc sums[kLanes];
#pragma unroll
    for (int j = 0; j < kLanes; ++j) sums[j] = first[j] + second[j];
    return Elements::of(sums);
  }
};

struct Unpooled : Takers {
  static constexpr int kTensors = kCount > 1 ? 3 : 1;  // By the registers that it takes.

  template <Cache>
  static DEVICE Unpooled load(const Columns& walk, const Position& at, const Gradients& from) {
    return {Takers(walk, at, from.pool, from.grad_output)};
  }
};

#if POOL_SIZE
using Incoming = Unpooled;
#else
using Incoming = Branches;
#endif
