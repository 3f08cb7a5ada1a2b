// Adds up a buffer of doubles over the ranks of one machine, through each other's memory.
// tests/distributed/peer.pml is a model of this protocol.
//
// A rank writes its values into every rank's inbox, polls its own, and adds in rank order. A value
// travels as two 64-bit words, each half of it beside the exchange's epoch, because only 8-byte
// stores are atomic. So no fence is needed. Epochs take turns between two buffers: a rank can be
// at most one exchange ahead of another, as each exchange needs every rank's header.
#include "common/vector.cuh"

constexpr int kMostRanks = MOST_RANKS;
constexpr int kBlockValues = BLOCK_VALUES;  // A thread for each, and then a warp for the headers.
constexpr int kCapacity = BLOCKS * kBlockValues;
constexpr int kThreads = kBlockValues + 32;
constexpr unsigned kLastEpoch = 0xfffffffe;  // Even, so that the buffers alternate across the wrap.

struct alignas(16) Line {
  uint64 low, high;
};

// Zeroed at first. Only `lines` is touched by other ranks.
struct Inbox {
  // Low half: the epoch before the current one. High half: the blocks that are running, as their
  // number (8 bits) and the sum of their launches' marks, which shows two exchanges at once.
  uint64 state;
  unsigned finished;
  unsigned failed;  // For good: the ranks no longer agree on the epoch.
  uint64 padding[14];
  Line lines[2][kMostRanks][kCapacity + 8];  // The header is the line after the values.
};

enum Fault : unsigned { kNone, kMismatch, kTimeout, kOverlap };

// In host memory. It is the Status of syncnorm/_cuda/peer.py.
struct Status {
  uint64 limit;  // Nanoseconds to wait, by the host.
  uint64 identity, mine, theirs;
  unsigned missing;  // Bits for the ranks that this one has long been waiting for.
  unsigned rank;     // The one whose header is `theirs`.
  unsigned fault;
  unsigned is_heard;  // By the host, once no user code can go on to read the result.
};

struct Arguments {
  Inbox* inboxes[8];  // The host reads this number: it is kMostRanks.
  volatile Status* status;
  double* values;
  uint64 call;  // The width and direction, which all ranks must agree on.
  uint64 identity;
  int length;
  int rank;
  int ranks;
  int padding;
};
static_assert(kMostRanks == 8);

constexpr uint64 kReportAfter = 100'000'000, kLongestHold = 5'000'000'000;

DEVICE uint64 now() {
  uint64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

DEVICE void send(Line* line, uint64 bits, unsigned epoch) {
  const uint64 tag = uint64(epoch) << 32;
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(line), "l"(tag | unsigned(bits)), "l"(tag | bits >> 32) : "memory");
}

DEVICE Line peek(const Line* line) {
  Line seen;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(seen.low), "=l"(seen.high) : "l"(line) : "memory");
  return seen;
}

// Tells the host of the first fault, and holds the stream until it has heard.
__device__ __noinline__ void report(Inbox* inbox, volatile Status* status, Fault fault, uint64 identity,
                                    uint64 mine, uint64 theirs, unsigned rank) {
  if (atomicExch(&inbox->failed, 1)) return;
  status->identity = identity, status->mine = mine, status->theirs = theirs, status->rank = rank;
  __threadfence_system();
  status->fault = fault;
  for (const uint64 start = now(); !status->is_heard && now() - start < kLongestHold;) __nanosleep(10000);
}

// Waits for one line from each rank. Returns false if the exchange has failed.
DEVICE bool receive(const Arguments& a, Inbox* inbox, int index, unsigned epoch, bool is_header,
                    uint64 (&bits)[kMostRanks]) {
  uint64 start = 0;
  bool has_reported = false;
  for (unsigned polls = 1;; ++polls) {
    Line seen[kMostRanks];
#pragma unroll
    for (int r = 0; r < kMostRanks; ++r)
      if (r < a.ranks) seen[r] = peek(&inbox->lines[epoch & 1][r][index]);
    unsigned missing = 0;
#pragma unroll
    for (int r = 0; r < kMostRanks; ++r) {
      if (r >= a.ranks) continue;
      bits[r] = seen[r].high << 32 | unsigned(seen[r].low);
      if (seen[r].low >> 32 != epoch || seen[r].high >> 32 != epoch) {
        missing |= 1 << r;
      } else if (is_header && bits[r] != a.call) {
        report(inbox, a.status, kMismatch, a.identity, a.call, bits[r], r);
        return false;
      }
    }
    if (!missing) break;
    if (polls % 1024) continue;

    if (*static_cast<volatile unsigned*>(&inbox->failed)) return false;
    start = start ? start : now();
    const uint64 waited = now() - start;
    if (waited < kReportAfter) continue;
    if (is_header || threadIdx.x == 0) a.status->missing = missing, has_reported = true;
    if (waited > a.status->limit) {
      report(inbox, a.status, kTimeout, a.identity, a.call, 0, __ffs(missing) - 1);
      return false;
    }
  }
  if (has_reported) a.status->missing = 0;
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads) syncnorm_peer(const __grid_constant__ Arguments a) {
  __shared__ unsigned shared_epoch;
  Inbox* const inbox = a.inboxes[a.rank];
  const bool is_header = threadIdx.x == kBlockValues;
  const int index = is_header ? kCapacity : blockIdx.x * kBlockValues + threadIdx.x;
  const bool has_value = threadIdx.x < kBlockValues && index < a.length;
  const uint64 mine = has_value ? __double_as_longlong(a.values[index]) : a.call;

  const unsigned mark = unsigned(reinterpret_cast<uint64>(a.values) >> 9) << 8 | 1;
  unsigned previous = 0;
  if (is_header) {
    const bool has_failed = *static_cast<volatile unsigned*>(&inbox->failed);
    const uint64 state = atomicAdd(&inbox->state, uint64(mark) << 32);
    const unsigned running = state >> 32, blocks = running & 0xff;
    const bool is_alone = running == blocks * mark && blocks < gridDim.x;
    if (!is_alone) report(inbox, a.status, kOverlap, a.identity, a.call, 0, a.rank);
    previous = state;
    shared_epoch = has_failed || !is_alone ? 0 : previous == kLastEpoch ? 1 : previous + 1;
  }
  __syncthreads();
  const unsigned epoch = shared_epoch;

  uint64 bits[kMostRanks];
  bool has_failed = epoch == 0;
  if (!has_failed && (has_value || is_header)) {
#pragma unroll
    for (int r = 0; r < kMostRanks; ++r)
      if (r < a.ranks && (has_value || blockIdx.x == 0)) send(&a.inboxes[r]->lines[epoch & 1][a.rank][index], mine, epoch);
    has_failed = !receive(a, inbox, index, epoch, is_header, bits);
  }
  has_failed = __syncthreads_or(has_failed);
  if (has_value) {
    double sum = __longlong_as_double(has_failed ? -1ll : bits[0]);  // A NaN count moves no running statistic.
#pragma unroll
    for (int r = 1; r < kMostRanks; ++r)
      if (r < a.ranks && !has_failed) sum += __longlong_as_double(bits[r]);
    a.values[index] = sum;
  }
  if (has_failed) return;

  const bool is_last = is_header && (gridDim.x == 1 || atomicInc(&inbox->finished, gridDim.x - 1) == gridDim.x - 1);
  if (epoch >= kLastEpoch - 1) {
    // Before epochs come round again, wipe the lines that narrower exchanges have left standing.
    const bool wipes = __syncthreads_or(is_last);
    Line* lines = inbox->lines[epoch & 1][0];
    for (int i = threadIdx.x; wipes && i < kMostRanks * (kCapacity + 8); i += kThreads) lines[i] = {};
    __threadfence_system();
    __syncthreads();
  }
  if (is_last) atomicAdd(&inbox->state, uint64(epoch) - previous - (uint64(gridDim.x * mark) << 32));
}
