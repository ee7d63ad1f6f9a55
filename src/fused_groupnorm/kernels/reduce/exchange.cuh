// The ring kernel's strategies: how the blocks of a team turn their partials into a group's total.
//
// For each task, a block calls prepare() from all threads and passes a barrier. It then calls
// publish(group, partial, conclude) once per group, from any one thread, and gather(task,
// conclude) from all. conclude(group, total) has then been called once per group.
#pragma once

#include "reduce/block.cuh"
#include "reduce/messages.cuh"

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

  // The team's partials in scratch memory.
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

// One block is the whole team.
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

// The team is a cluster, and handles one task. Each block sends its partials into the shared
// memory of all. None can exit before it has received everything, so nothing is sent to a block
// that is gone.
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

// A cooperative launch, so all blocks run at once. Each team takes one task per round, and has a
// slots for each round or, where that would be too much memory, three that it uses in turn.
template <class V, class Partial>
struct WithinGrid : Exchange<V, Partial> {
  using Base = Exchange<V, Partial>;
  using Base::g;
  static constexpr bool kRepeats = true;

  FG_DEVICE WithinGrid(const Parameters& parameters, const ThreadCoord<V>& coord)
      : Base(parameters, coord), global_partials(parameters) {
    sync_block();  // only for speed: behind the block's loads, the release would be slow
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
      if (g.reuses_slots)  // all have posted this round, so they are done with the one before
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

// Two kernels, with a team for every task. No block waits for another, so a team may be any size.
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
