// On Hopper and later, a kernel may start while the one before it in the stream is still running.
#pragma once
#include "common/vector.cuh"

// Waits until the kernel before has ended and its writes can be seen, and then lets the next one
// start. A kernel that is launched early must call this before it reads or writes global
// memory, and must not use __ldg, which the compiler may move ahead of the wait.
//
// A kernel that waits for other ranks must not let the next one start, whose blocks would take the
// multiprocessors that those ranks' collectives need. Neither ours nor NCCL's does.
DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
