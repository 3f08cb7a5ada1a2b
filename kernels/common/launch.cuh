// On Hopper and later, a kernel may start while the one before it in the stream is still running.
#pragma once
#include "common/vector.cuh"

// Waits until the kernel before has ended and its writes can be seen. A kernel that is launched
// early must call this before it reads or writes global memory, and must not use __ldg, which the
// compiler may move ahead of the wait.
//
// Only a kernel that is known to be followed by our own all-reduce or kernel lets the next one start:
// NCCL 2.28 to 2.30.4 launches its symmetric kernels early, and they do not wait. They never reduce
// float64. Nor may a kernel that waits for other ranks let the next one start, whose blocks would
// take the multiprocessors that those ranks' collectives need. Neither ours nor NCCL's does.
DEVICE void follow_previous_kernel(bool is_followed = false) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (is_followed) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
