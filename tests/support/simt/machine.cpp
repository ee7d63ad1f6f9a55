// Runs a kernel on the CPU, one fiber per thread, and reports faults that a GPU would hide.
//
// Each warp runs as far as it can before another one runs, in an order drawn from a seed, because
// fair scheduling would hide a missing barrier. Shared memory starts as NaN, an asynchronous copy
// lands only when it is waited for, and global accesses must be aligned and inside a known tensor.
#include "machine.h"

#include <math.h>
#include <string.h>

#include <algorithm>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"

namespace simt {

Place place;

struct Launch {
  const Kernel* kernel;
  const void* parameters;
  unsigned parameter_bytes, blocks, threads, shared_bytes, cluster_size, cooperative, seed,
      region_count;
  unsigned skipped_blocks;        // how many of the first blocks are not run
  const uintptr_t (*regions)[3];  // start, end, whether it may be written
};

namespace {

constexpr unsigned kWarp = 32, kStackBytes = 32 << 10, kGuardBytes = 64 << 10;
constexpr char kPoison = char(0xff);  // NaN in every float type

struct Copy {
  void* target;
  char value[16];
  int bytes;
  unsigned commit;
};

struct Thread {
  Fiber fiber;
  unsigned index, commits = 0, shuffles = 0, writes_at_spin = 0;
  bool done = false;
  const unsigned* watched = nullptr;  // the thread sleeps while this word still equals `seen`
  unsigned seen = 0;
  std::vector<Copy> copies;
  unsigned product_commits = 0;
  std::vector<std::pair<Product, unsigned>> products;  // each with its commit
};

struct Warp {
  unsigned arrived = 0, generation = 0, words[2][kWarp];
};

struct Barrier {
  unsigned arrivals, arrived = 0, phase = 0, events = 0;
  void* target = nullptr;  // of a bulk copy that is in flight
  const void* source = nullptr;
  unsigned bytes = 0;
};

struct Block {
  unsigned index, live, arrived = 0, generation = 0;
  int barrier_line = 0;
  std::map<size_t, unsigned> bytes_awaited;  // for each open mailbox, by its offset
  std::map<size_t, Barrier> barriers;        // likewise
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<char> shared;
};

Launch launch;
std::vector<Block> blocks;  // the blocks that are running together
Block* block;
Thread* thread;
Fiber scheduler;
std::string fault;
unsigned cluster_arrivals, driver_word, coherent_writes;

void fail(const std::string& what) {
  fault = what + " (block " + std::to_string(place.block) + ", thread " +
          std::to_string(place.thread) + ")";
  thread->fiber.switch_to(scheduler);
}

void sleep_while_unchanged(const unsigned& word) {
  thread->watched = &word;
  thread->seen = word;
  thread->fiber.switch_to(scheduler);
}

void check_global(const void* pointer, int bytes, bool writes) {
  const auto at = reinterpret_cast<uintptr_t>(pointer);
  if (at % std::min(bytes, 16)) fail("misaligned access");
  if (pointer == &driver_word) return;
  for (unsigned i = 0; i < launch.region_count; ++i) {
    const auto [start, end, writable] = launch.regions[i];
    if (start <= at && at + bytes <= end && (writable || !writes)) return;
  }
  fail(writes ? "store out of bounds" : "load out of bounds");
}

size_t shared_offset(const void* pointer, int bytes) {
  const size_t offset = static_cast<const char*>(pointer) - place.shared;
  if (offset > launch.shared_bytes || offset + bytes > launch.shared_bytes)
    fail("shared memory overrun");
  if (offset % bytes) fail("misaligned shared access");
  return offset;
}

void thread_main() {
  launch.kernel->body(launch.parameters);
  if (!thread->copies.empty()) fail("exit with a copy in flight");
  if (!thread->products.empty()) fail("exit with a product in flight");
  if (block->arrived) fail("divergent barrier: a thread left while others wait");
  thread->done = true;
  --block->live;
  thread->fiber.switch_to(scheduler);
}

bool run_warp(Block& owner, unsigned warp, bool reversed) {
  bool ran = false;
  for (unsigned lane = 0; lane < kWarp && fault.empty(); ++lane) {
    Thread& next = owner.threads[warp * kWarp + (reversed ? kWarp - 1 - lane : lane)];
    if (next.done || (next.watched && *next.watched == next.seen)) continue;
    next.watched = nullptr;
    block = &owner;
    thread = &next;
    place = {next.index, owner.index, launch.threads, launch.blocks, owner.shared.data()};
    scheduler.switch_to(next.fiber);
    ran = true;
  }
  return ran;
}

// Runs `count` blocks at once, until they finish, fault or deadlock.
void run_together(unsigned first, unsigned count, std::mt19937& random) {
  static std::unique_ptr<char[]> stacks;
  static size_t stack_count = 0;
  if (stack_count < size_t(count) * launch.threads) {
    stack_count = size_t(count) * launch.threads;
    stacks.reset(new char[stack_count * kStackBytes]);
  }
  blocks.assign(count, {});
  cluster_arrivals = 0;
  std::vector<std::pair<unsigned, unsigned>> order;  // block and warp
  for (unsigned b = 0; b < count; ++b) {
    for (unsigned w = 0; w < launch.threads / kWarp; ++w) order.push_back({b, w});
    blocks[b].index = first + b;
    blocks[b].live = launch.threads;
    blocks[b].threads.resize(launch.threads);
    blocks[b].warps.resize(launch.threads / kWarp);
    blocks[b].shared.assign(launch.shared_bytes + kGuardBytes, kPoison);
    for (unsigned t = 0; t < launch.threads; ++t) {
      blocks[b].threads[t].index = t;
      char* stack = &stacks[(size_t(b) * launch.threads + t) * kStackBytes];
      blocks[b].threads[t].fiber.prepare(stack, kStackBytes - t % 64 * 64, thread_main);
    }
  }

  // One block has stragglers: warps that run only when nothing else can.
  const unsigned slow_block = random() % count, slow_warps = random();
  for (bool progressed = true, stalled = false; (progressed || !stalled) && fault.empty();) {
    stalled = !progressed;
    progressed = false;
    std::shuffle(order.begin(), order.end(), random);
    for (const auto [b, w] : order) {
      if (!stalled && b == slow_block && slow_warps >> w & 1) continue;
      while (run_warp(blocks[b], w, random() % 2)) progressed = true;
    }
  }

  static const std::vector<char> untouched(kGuardBytes, kPoison);
  for (const Block& b : blocks) {
    if (fault.empty() && b.live) fault = "deadlock in block " + std::to_string(b.index);
    if (fault.empty() && memcmp(&b.shared[launch.shared_bytes], untouched.data(), kGuardBytes)) {
      fault = "shared memory overrun";
    }
  }
}

}  // namespace

void sync_block(int line) {
  if (block->live < launch.threads || (block->arrived && block->barrier_line != line))
    fail("divergent barrier");
  block->barrier_line = line;
  const unsigned last = launch.threads - 1;
  if (block->arrived++ < last) return sleep_while_unchanged(block->generation);
  block->arrived = 0;
  ++block->generation;
}

unsigned shuffle(unsigned word, unsigned from_lane) {
  Warp& warp = block->warps[place.thread / kWarp];
  const unsigned lane = place.thread % kWarp;
  unsigned* words = warp.words[thread->shuffles++ % 2];
  words[lane] = word;
  if (++warp.arrived < kWarp) {
    sleep_while_unchanged(warp.generation);
  } else {
    warp.arrived = 0;
    ++warp.generation;
  }
  return from_lane < kWarp ? words[from_lane] : word;
}

float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size =
      exponent == 31 ? (fraction ? NAN : INFINITY)
                     : ldexpf(exponent ? fraction + 1024 : fraction, std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

unsigned short round_to_half(float value) {
  if (isnan(value)) return 0x7fff;
  const int exponent = std::clamp(value == 0 ? -14 : ilogbf(value), -14, 16);
  const float units = nearbyintf(ldexpf(std::min(fabsf(value), 65536.0f), 10 - exponent));
  return signbit(value) << 15 | (((exponent + 14) << 10) + int(units));
}

unsigned short round_to_bfloat(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void load(void* value, const void* source, int bytes) {
  check_global(source, bytes, false);
  memcpy(value, source, bytes);
}

void store(void* target, const void* value, int bytes) {
  check_global(target, bytes, true);
  memcpy(target, value, bytes);
}

void copy_async(void* target, const void* source, int bytes) {
  shared_offset(target, bytes);
  Copy copy = {target, {}, bytes, thread->commits};
  if (source) load(copy.value, source, bytes);
  memset(target, kPoison, bytes);
  thread->copies.push_back(copy);
}

void commit_copies() { ++thread->commits; }

void wait_for_copies(int pending) {
  auto copy = thread->copies.begin();
  for (; copy != thread->copies.end() && copy->commit + pending < thread->commits; ++copy) {
    memcpy(copy->target, copy->value, copy->bytes);
  }
  thread->copies.erase(thread->copies.begin(), copy);
}

unsigned add_and_release(unsigned* counter, unsigned amount) {
  check_global(counter, 4, true);
  wake_spinners();
  *counter += amount;
  return *counter - amount;
}

// Puts the warp to sleep unless a coherent write has happened since its last poll, so an endless
// polling loop is reported as a deadlock. The shuffle makes polling by part of a warp deadlock too.
void spin() {
  const unsigned writes = shuffle(coherent_writes, 0);
  if (writes == thread->writes_at_spin && writes == coherent_writes)
    sleep_while_unchanged(coherent_writes);
  thread->writes_at_spin = writes;
}
void wake_spinners() { ++coherent_writes; }

unsigned* grid_barrier_word() {
  if (!launch.cooperative) fail("grid barrier outside a cooperative launch");
  return &driver_word;
}

void open_mailbox(unsigned long long* mailbox, unsigned bytes) {
  block->bytes_awaited[shared_offset(mailbox, 8)] = bytes;
}

void arrive_at_cluster() { ++cluster_arrivals; }

void wait_for_cluster() {
  while (cluster_arrivals < launch.cluster_size * launch.threads)
    sleep_while_unchanged(cluster_arrivals);
}

void send_to_block(unsigned rank, unsigned* target, unsigned word, unsigned long long* mailbox) {
  if (rank >= launch.cluster_size) fail("send outside the cluster");
  Block& peer = blocks[rank];
  unsigned& awaited = peer.bytes_awaited[shared_offset(mailbox, 8)];
  if (!peer.live || !awaited) fail("send to a block that does not expect it");
  memcpy(&peer.shared[shared_offset(target, 4)], &word, 4);
  awaited -= 4;
}

void wait_for_mailbox(unsigned long long* mailbox) {
  const unsigned& awaited = block->bytes_awaited[shared_offset(mailbox, 8)];
  while (awaited) sleep_while_unchanged(awaited);
}

#include "hopper.inc"

// Returns the first fault, or an empty string.
extern "C" const char* simt_run(const Launch* requested) {
  launch = *requested;
  fault.clear();
  if (launch.parameter_bytes != launch.kernel->parameter_bytes)
    return "parameters of the wrong size";
  if (launch.threads % kWarp || launch.threads > launch.kernel->max_threads)
    return "invalid block size";
  if (launch.blocks % launch.cluster_size) return "the grid is not whole clusters";

  std::mt19937 random(launch.seed);
  driver_word = random() & 1u << 31;
  // Independent blocks run three at a time, so that one can poll a slot that another has yet to
  // post.
  const unsigned together = launch.cooperative        ? launch.blocks
                            : launch.cluster_size > 1 ? launch.cluster_size
                                                      : 3;
  const unsigned wanted = launch.blocks - launch.skipped_blocks;
  const bool backwards = random() % 2;
  for (unsigned done = 0; done < wanted && fault.empty(); done += together) {
    const unsigned count = std::min(together, wanted - done);
    run_together(backwards ? launch.blocks - count - done : launch.skipped_blocks + done, count,
                 random);
  }
  if (fault.empty() && driver_word << 1) fault = "the driver's barrier was left dirty";
  return fault.c_str();
}

}  // namespace simt
