// The emulated machine: one cluster at a time, each thread a register file and a program counter.
#pragma once
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int kWarp = 32, kWarpgroup = 4;  // in lanes, and in warps

// These enums and the structs marked "mirrored" have twins in opcodes.py, ptx.py and machine.py.
enum Kind { kUnsigned, kSigned, kFloat, kBFloat };
enum Space { kGeneric, kGlobal, kShared, kLocal, kParam };
enum Rounding { kNearest, kTowardZero, kDown, kUp };
enum Flag { kFlush = 1, kSaturate = 2, kIntegral = 4, kTransposed = 8, kKeepNaN = 16, kRelease = 32 };
enum Special { kTid = 0, kNtid = 3, kCtaid = 6, kNctaid = 9, kLaneId = 12, kWarpId = 13, kRank = 14, kRanks = 15 };

struct Type {  // mirrored
  int kind, bits, packed;
};

struct Thread;
using Handler = void (*)(Thread&);

struct Instruction {  // mirrored
  Handler run;
  const int* operands;  // register slots; an address is two (base, offset), a vector one each
  int operand_count, guard, guard_negated, line;
  Type type, source;
  int space, count, rounding, flags;
  // The operands that a wgmma may hold, as indices of Thread::fragments. Those that it writes come first.
  const int* fragments;
  int fragment_count, fragments_written;
  mutable int executed;  // by any thread of any launch
};

struct Launch {  // mirrored
  const Instruction* code;
  const u64* registers;  // every thread's starting values; constants have slots too
  i64 register_count;
  u8* params;
  i64 param_bytes;
  const u64* regions;  // first and past-the-end address of each tensor
  u64* traffic;  // the bytes moved so far, for each tensor
  const u8* settled;  // for each tensor, whether it may be read before griddepcontrol.wait
  i64 region_count;
  i64 block[3], grid[3], cluster, shared_end, local_bytes;
  i64 fragment_count;
  i64 launch_registers;  // what each thread has before any setmaxnreg; 0 if ptxas cannot tell
  i64* bank_conflicts;   // by source line, from -1 for no access; null unless they are counted
  i64 programmatic;      // it may start before the previous kernel of the stream has finished
};

struct Fault {
  std::string message;
  int rank, thread, line;
};

// Work that the hardware does in the background. It is carried out as late as the program allows.
using Backlog = std::vector<std::function<void()>>;

struct AsyncCopy {
  const u8* source;
  u32 destination, size, read;
  bool tracked;  // by an mbarrier
};

// A bulk store or reduction. It reads shared memory, and only later writes global memory.
struct BulkStore {
  struct Row {
    u8* global;
    u32 offset, size;  // within `data`
  };
  u32 address, size, swizzle_bytes;
  bool adds;
  std::vector<Row> rows;
  std::vector<u8> data;
};

// Operations in order of issue, which commit_group gathers and wait_group completes.
template <class Operation>
struct Groups {
  std::vector<Operation> operations;
  std::vector<size_t> ends;  // of the committed groups
  size_t done = 0;

  void commit() { ends.push_back(operations.size()); }
  // How many operations come before the last `leave` groups.
  size_t before(size_t leave) const { return ends.size() > leave ? ends[ends.size() - leave - 1] : 0; }
};

// The access history of a register that a wgmma may hold. Fences and products are numbered within the warp.
struct Fragment {
  u32 read_after_fence, written_after_fence;
  u32 written_by_product, read_by_product;
  u32 columns;  // of the product that wrote it, or 0 for any other instruction
};

struct Thread {
  u64* registers;
  const Instruction* now = nullptr;
  int rank, id, pc = 0;
  u64 jumps = 0;
  const char* waiting_for = "";
  u32 members = 0;  // the lanes of the collective it has arrived at
  std::vector<u8> local;
  Groups<AsyncCopy> copies;
  Groups<BulkStore> bulk_stores;
  size_t bulk_stores_read = 0;
  bool awaited_bulk_writes = false;  // since its warp's last release
  std::vector<Fragment> fragments;
  u32 cluster_arrivals = 0, cluster_waits = 0;
  Backlog peer_accesses;
  bool awaited_previous_kernel = false;

  int warp() const { return id / kWarp; }
  int lane() const { return id % kWarp; }
  u64& operator[](int operand) { return registers[now->operands[operand]]; }
  u64 address(int operand) { return (*this)[operand] + (*this)[operand + 1]; }
};

// Shared memory's users are the warps, the copy engine (one agent per mbarrier), and the cluster's other
// blocks. A Clock is a vector clock: for each of these agents, the time up to which its accesses are visible.
// From kProxyFenced on, it holds for each warp the time up to which a fence.proxy.async covers its writes.
// Its last entry is 1 once a griddepcontrol.wait is ordered before it.
constexpr int kAgents = 96, kPeers = kAgents - 1, kProxyFenced = kAgents, kPreviousKernel = kProxyFenced + kWarp;
using Clock = std::array<u32, kPreviousKernel + 1>;

struct SharedAccess {
  const Instruction* instruction;
  u32 lane, address, size;
};

struct Warp {
  u32 alive = 0, runnable = 0, yielded = 0, arrived = 0, at_barrier = 0;
  Clock seen{};
  Groups<std::vector<u32>> products;  // for each wgmma, the addresses of the 16-byte chunks that it reads
  u32 product_fences = 0;
  std::vector<int> register_counts;  // the count of each setmaxnreg so far
  u32 register_time = 0;             // the time of the last setmaxnreg
  std::vector<SharedAccess> accesses;  // since it last converged, if bank conflicts are counted
};

struct Barrier {
  u32 arrived = 0, expected = 0;  // in warps; expected is 0 for "every live warp"
  u32 passed = 0;                 // a bit for each warp that has arrived without waiting
  std::vector<int> waiters;
  Clock seen{};
};

struct MBarrier {
  int agent = 0, expected = 0, pending = 0, bytes_pending = 0;
  u32 phase = 0, phase_seen = 0;
  int initialiser = 0;  // a thread
  u32 released_at = 0;  // the number of the cluster barrier that shows it to every thread; 0 without a fence
  std::vector<int> waiters;
  std::deque<std::function<void()>> copies;  // in flight, in order of issue
  Clock arriving{}, completed{};
};

// The access history of some bytes of shared memory, for finding races.
struct History {
  bool written, in_flight, needs_proxy_fence;
  u8 writer, last_reader;
  u32 async_readers;
  u32 readers;  // a bit for each warp that has read since the last write
  u32 write_time, first_read_time, last_read_time;
};

// Most accesses are of whole 16-byte chunks, so a chunk's bytes share one history until they differ.
constexpr u32 kChunk = 16;

struct Chunk {
  History whole;
  bool split;
};

struct Block {
  const Launch* launch;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int alive;
  std::array<Barrier, 16> barriers;
  std::map<u32, MBarrier> mbarriers;
  std::vector<u8> shared;
  std::vector<Chunk> chunks;
  std::unique_ptr<History[]> bytes;  // of the chunks that are split
  u32 time, peer_accesses;
  std::multimap<const u8*, u32> unwritten;  // the rows that bulk stores have yet to write, with their sizes
  u32 longest_unwritten;
  int spare_registers;  // in the pool, for each lane of a warp
  std::vector<int> register_waiters;
  std::vector<int> cluster_waiters;
};

// The block being run. One launch runs at a time.
static Block block;

struct Cluster {
  std::vector<Block> blocks;  // the running one is swapped out, into `block`
  int running = 0;
  int missing;  // the live threads that have not arrived
  std::vector<Clock> arriving;                // by rank
  std::vector<std::vector<Clock>> completed;  // by phase, then rank
  Backlog released;
};

static Cluster cluster;

// Makes the block of that rank the running one. Returns the rank of the one that was.
inline int switch_to(int rank) {
  if (rank == cluster.running) return rank;
  std::swap(block, cluster.blocks[cluster.running]);
  std::swap(block, cluster.blocks[rank]);
  return std::exchange(cluster.running, rank);
}

// Shared addresses start here, so that a null one faults.
constexpr u32 kSharedStart = 1024;
// Above these bits, an address in a peer's shared memory holds its rank plus 1.
constexpr int kRankShift = 24;
// Generic addresses of shared, local and parameter memory; no tensor can lie there.
constexpr u64 window(int space) { return space > kGlobal ? u64(0x7000 + space) << 48 : 0; }

[[noreturn]] inline void fail(const Thread& t, const std::string& message) {
  throw Fault{message, t.rank, t.id, t.now->line};
}

inline std::map<std::string, Handler>& handlers() {
  static std::map<std::string, Handler> by_name;
  return by_name;
}

// Defines the handler that opcodes.py knows as `name`. The running thread is `t`.
#define HANDLER(name)                                                     \
  static void handle_##name(Thread& t);                                   \
  static Handler registered_##name = handlers()[#name] = handle_##name;   \
  static void handle_##name([[maybe_unused]] Thread& t)

template <class To, class From>
To bit_cast(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

inline u64 low_bits(u64 value, int bits) { return bits >= 64 ? value : value & ((u64(1) << bits) - 1); }

inline i64 extend(u64 value, Type type) {
  int unused = 64 - type.bits;
  return type.kind == kSigned ? i64(value << unused) >> unused : i64(low_bits(value, type.bits));
}
