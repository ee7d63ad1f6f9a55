// The ring kernel's strategies: how the blocks of a team turn their partials into a group's total.
//
// For each task, all threads of a block call prepare() and pass a barrier. Any one thread then
// calls publish(group, partial, conclude) for each group, and all threads call
// gather(task, conclude). By the end, conclude(group, total) has been called once for each group in
// every block.
#pragma once

#include "reduce/block.cuh"
#include "reduce/messages.cuh"

// The base of the strategies. kReduces and kApplies say which sweeps the kernel runs.
template <class V, class Partial>
struct Exchange {
  static constexpr bool kReduces = true, kApplies = true;
  static constexpr bool kAlone = false;    // whether a team is known to be one block
  static constexpr bool kRepeats = false;  // whether a team may take more than one task
  const Parameters& parameters;
  const Geometry& g;
  const ThreadCoord<V>& coord;

  FG_DEVICE Exchange(const Parameters& parameters, const ThreadCoord<V>& coord)
      : parameters(parameters), g(parameters.geometry), coord(coord) {}

  FG_DEVICE void prepare() {}

 protected:
  FG_DEVICE u32 entry(u32 group, u32 member) const { return group * g.team_blocks.value + member; }

  // Returns the team's slots in scratch memory, one for each group and member.
  FG_DEVICE Partial* slots() const {
    const i64 entries = g.set_groups * g.team_blocks.value;
    return reinterpret_cast<Partial*>(parameters.tensors.scratch) + coord.team * entries;
  }

  template <class Conclude, class IsReady = AlwaysReady>
  FG_DEVICE void merge_slots(const Partial* slots, Conclude conclude, IsReady is_ready = {}) const {
    const auto read = [&](u32 group, u32 member) {
      return load_partial(slots + entry(group, member));
    };
    reduce_segments<Partial>(g.set_groups, g.team_blocks.value, read, conclude, is_ready);
  }
};

// The team is a single block, so its partials are already the totals.
template <class V, class Partial>
struct WithinBlock : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kAlone = true;

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude conclude) {
    conclude(group, partial);
  }

  template <class Conclude>
  FG_DEVICE void gather(Task, Conclude) {}
};

// The team is a cluster, and handles one task. Each block sends its partials into the shared memory
// of every block. No block exits before it has received everything, so nothing is ever sent to a
// block that has exited.
template <class V, class Partial>
struct WithinCluster : Exchange<V, Partial> {
  using Base = Exchange<V, Partial>;
  using Base::g;

  FG_DEVICE WithinCluster(const Parameters& parameters, const ThreadCoord<V>& coord)
      : Base(parameters, coord) {
    if (thread_index() == 0)
      open_mailbox(mailbox(), g.set_groups * g.team_blocks.value * sizeof(Partial));
    arrive_at_cluster();
  }

  FG_DEVICE void prepare() { wait_for_cluster(); }  // every mailbox is open

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    Partial* target = inbox() + this->entry(group, this->coord.member);
#pragma unroll 1
    for (u32 rank = 0; rank < g.team_blocks.value; ++rank) send(rank, target, partial, mailbox());
  }

  template <class Conclude>
  FG_DEVICE void gather(Task, Conclude conclude) {
    wait_for_mailbox(mailbox());
    const auto read = [&](u32 group, u32 member) { return inbox()[this->entry(group, member)]; };
    reduce_segments<Partial>(g.set_groups, g.team_blocks.value, read, conclude);
  }

 private:
  FG_DEVICE u64* mailbox() const { return shared_at<u64>(g.inbox_offset); }
  FG_DEVICE Partial* inbox() const { return shared_at<Partial>(g.inbox_offset + kMailboxBytes); }
};

// The launch is cooperative, so all blocks run at once and may poll each other's slots. Each team
// takes one task per round. It has a set of slots for each round or, if that would take too much
// memory, three sets that it cycles through.
template <class V, class Partial>
struct WithinGrid : Exchange<V, Partial> {
  using Base = Exchange<V, Partial>;
  using Base::g;
  static constexpr bool kRepeats = true;

  FG_DEVICE WithinGrid(const Parameters& parameters, const ThreadCoord<V>& coord)
      : Base(parameters, coord), global_partials(parameters) {
    sync_block();  // only for speed: the release would be slow if the block's loads came first
    if (g.stagger_cycles > 0) idle_for(coord.team * g.stagger_cycles);
  }

  FG_DEVICE void prepare() {
    if (round == 0) global_partials.await_cleared();
  }

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    GlobalPartials::post(slots_of(round) + this->entry(group, this->coord.member), partial);
  }

  template <class Conclude>
  FG_DEVICE void gather(Task, Conclude conclude) {
    const auto finish = [&](u32 group, const Partial& total) {
      conclude(group, total);
      // All blocks have posted this round, so they have finished reading the previous round's
      // slots.
      if (g.reuses_slots)
        GlobalPartials::clear_for_reuse(slots_of((round + kReusedSlotSets - 1) % kReusedSlotSets) +
                                        this->entry(group, this->coord.member));
    };
    this->merge_slots(slots_of(round), finish,
                      [](const auto& batch) { return GlobalPartials::is_posted(batch); });
    round = g.reuses_slots && round == kReusedSlotSets - 1 ? 0 : round + 1;
  }

 private:
  GlobalPartials global_partials;
  u32 round = 0;

  FG_DEVICE Partial* slots_of(u32 round) const {
    return this->slots() + i64(round) * (grid_blocks() * g.set_groups);
  }
};

// The split strategy runs two kernels, with a team for every task. The first stores each block's
// partials, and the second merges them. No block waits for another, so a team may be any size.
template <class V, class Partial>
struct SplitReduce : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kApplies = false;

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    store_partial(this->slots() + this->entry(group, this->coord.member), partial);
  }
};

template <class V, class Partial>
struct SplitApply : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kReduces = false;

  template <class Conclude>
  FG_DEVICE void gather(Task, Conclude conclude) {
    this->merge_slots(this->slots(), conclude);
  }
};
