// A step's kernels. All walks are compiled together, so that a new shape never needs the compiler.
#pragma once
#include "batch_norm/mask.cuh"

// The kind of mask is chosen outside the loops, where a branch would hold up their loads.
#define KERNEL(step, walk, Walk, blocks_per_sm)                         \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks_per_sm) \
      syncnorm_##step##_##walk(const Arguments a) {                     \
    if constexpr (!kMasked) step<Walk, NoMask>(a);                      \
    else if (Mask<Walk, true>::takes_one_load(a.geometry, a.mask))      \
      step<Walk, Mask<Walk, true>>(a);                                  \
    else step<Walk, Mask<Walk, false>>(a);                              \
  }

#if POOL_SIZE
#define KERNEL_FOR_EACH_WALK(step) KERNEL(step, columns, Columns, COLUMNS_BLOCKS)
#else
#define KERNEL_FOR_EACH_WALK(step)                   \
  KERNEL(step, columns, Columns, COLUMNS_BLOCKS)     \
  KERNEL(step, planes, Planes<false>, PLANES_BLOCKS) \
  KERNEL(step, ragged_planes, Planes<true>, PLANES_BLOCKS)
#endif
