// On Hopper and later, the blocks of a cluster can hold a wide row between them, a segment each.
#pragma once
#include "layer_norm/row.cuh"

constexpr int kCluster = CLUSTER;

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

// Each warp sends its sums to every block, whose barrier counts the bytes that arrive. The
// cluster's own barrier would also wait for the stores of the row before, and empty L1.
//
// Rows take turns at two inboxes. No warp gets two rows ahead, as it needs every other's sums.
struct Cluster {
  static constexpr int kWarps = kThreads / kWarp, kTerms = kCluster * kWarps;
  static constexpr int kMostTries = 1 << 27;  // Seconds at least. A cluster's blocks all run at once.

  struct Inbox {
    Pair<Acc> terms[kTerms];
    uint64 barrier;
  };

  static DEVICE Inbox& inbox(int turn) {
    __shared__ Inbox inboxes[2];
    return inboxes[turn];
  }

  static DEVICE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

  DEVICE Cluster() {
    if constexpr (kCluster > 1) {
      if (threadIdx.x < 2)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(&inbox(threadIdx.x).barrier)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }
  }

  // The sum over all the cluster's threads, given to each.
  DEVICE Pair<Acc> sum(Pair<Acc> mine, unsigned rows_done) const {
    Inbox& box = inbox(rows_done % 2);
    const int lane = threadIdx.x % kWarp;
    const unsigned barrier = address(&box.barrier), phase = rows_done / 2 % 2;
    mine = lane_sum(mine, kWarp);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(sizeof(box.terms)) : "memory");
    if (lane < kCluster) send(mine, lane, address(box.terms + blockIdx.x * kWarps + threadIdx.x / kWarp), barrier);
    wait(barrier, phase);
    constexpr int kDepth = (kTerms + kWarp - 1) / kWarp;
    return lane_sum(strided_sum<kDepth>(lane, kTerms, kWarp, [&](int i) { return box.terms[i]; }), kWarp);
  }

  static DEVICE void send(const Pair<Acc>& sums, int block, unsigned to, unsigned barrier) {
    uint64 words[sizeof(sums) / 8];
    memcpy(words, &sums, sizeof(sums));
    asm("mapa.shared::cluster.u32 %0, %0, %2; mapa.shared::cluster.u32 %1, %1, %2;" : "+r"(to), "+r"(barrier) : "r"(block));
#pragma unroll
    for (const uint64 word : words) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                   ::"r"(to), "l"(word), "r"(barrier) : "memory");
      to += 8;
    }
  }

  static DEVICE void wait(unsigned barrier, unsigned phase) {
    for (int tries = 0, is_over = 0; !is_over; ++tries) {
      if (tries == kMostTries) __trap();
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.s32 %0, 1, 0, p; }"
                   : "=r"(is_over) : "r"(barrier), "r"(phase) : "memory");
    }
  }
};
