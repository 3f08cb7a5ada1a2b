// How the watchdog sees an exchange, also in the replay of a graph: the kernel before it opens a
// ticket in host memory, and the kernel after it closes the ticket.
#pragma once
#include "common/vector.cuh"

enum Direction : unsigned { kClosed, kForward, kBackward };

struct Ticket {
  uint4* slot;   // Null if nobody watches. It is the Slot of syncnorm/_exchange/watchdog.py.
  uint64 layer;  // The address of one of the layer's tensors.

  // One store, which also wipes the watchdog's mark. Called early, it is hidden behind the kernel.
  DEVICE void write(unsigned direction, unsigned channels = 0) const {
    if (slot && (blockIdx.x | blockIdx.y | threadIdx.x) == 0)
      __stwt(slot, uint4{unsigned(layer), unsigned(layer >> 32), channels, direction});
  }
};
