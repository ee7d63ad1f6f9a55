// The strategies: how the blocks of a team turn their partial results into a group's total.
//
// A block calls prepare() from all threads; publish(group, partial, conclude) once per group, from
// any one thread; then arrive() and gather(conclude) from all. conclude(group, total) has then been
// called once per group.
#pragma once

#include "reduce.cuh"
#include "vector.cuh"

template <class V, class Partial>
struct Exchange {
  static constexpr bool kReduces = true, kApplies = true;
  static constexpr bool kRepeats = false;  // whether a team may take more than one domain
  const Parameters& parameters;
  const Geometry& g;
  const Seat<V>& seat;

  FG_DEVICE Exchange(const Parameters& parameters, const Seat<V>& seat)
      : parameters(parameters), g(parameters.geometry), seat(seat) {}

  FG_DEVICE void prepare() {}
  FG_DEVICE void arrive() {}

 protected:
  FG_DEVICE u32 entry(u32 group, u32 member) const { return group * g.team_size.value + member; }

  // A team's partials in scratch memory.
  FG_DEVICE Partial* board(i64 index) const {
    char* boards = parameters.tensors.scratch + g.partials_offset;
    return reinterpret_cast<Partial*>(boards) + index * (g.slab_groups * g.team_size.value);
  }

  template <class Conclude>
  FG_DEVICE void merge_board(const Partial* board, Conclude conclude) const {
    const auto read = [&](u32 group, u32 member) {
      return load_partial(board + entry(group, member));
    };
    reduce_segments<Partial>(g.slab_groups, g.team_size.value, read, conclude);
  }
};

// One block is the whole team.
template <class V, class Partial>
struct WithinBlock : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude conclude) {
    conclude(group, partial);
  }

  template <class Conclude>
  FG_DEVICE void gather(Conclude) {}
};

// The team is a cluster, and handles one domain. Each block sends its partials into the shared
// memory of all. None can exit before it has received everything, so nothing is sent to a block
// that is gone.
template <class V, class Partial>
struct WithinCluster : Exchange<V, Partial> {
  using Base = Exchange<V, Partial>;
  using Base::g;

  FG_DEVICE WithinCluster(const Parameters& parameters, const Seat<V>& seat)
      : Base(parameters, seat) {
    if (thread_index() == 0)
      open_mailbox(mailbox(), g.slab_groups * g.team_size.value * sizeof(Partial));
    arrive_at_cluster();
  }

  FG_DEVICE void prepare() { wait_for_cluster(); }  // every mailbox is open

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    struct Message {
      u64 part[sizeof(Partial) / 8];
    };
    const auto message = bit_cast<Message>(partial);
    u64* target = reinterpret_cast<u64*>(inbox() + this->entry(group, this->seat.member));
#pragma unroll 1
    for (u32 rank = 0; rank < g.team_size.value; ++rank) {
#pragma unroll
      for (u32 i = 0; i < sizeof(Partial) / 8; ++i)
        send_to_block(rank, target + i, message.part[i], mailbox());
    }
  }

  template <class Conclude>
  FG_DEVICE void gather(Conclude conclude) {
    wait_for_mailbox(mailbox());
    const auto read = [&](u32 group, u32 member) { return inbox()[this->entry(group, member)]; };
    reduce_segments<Partial>(g.slab_groups, g.team_size.value, read, conclude);
  }

 private:
  FG_DEVICE u64* mailbox() const { return shared_at<u64>(g.inbox_offset); }
  FG_DEVICE Partial* inbox() const { return shared_at<Partial>(g.inbox_offset + 16); }
};

// A cooperative launch, so all blocks run at once. Each team takes one domain per round and swaps
// partials through scratch memory. Scratch arrives dirty: the first round therefore meets at the
// driver's barrier for the whole grid, and zeroes the team counters that later rounds meet at.
template <class V, class Partial>
struct WithinGrid : Exchange<V, Partial> {
  using Base = Exchange<V, Partial>;
  using Base::Base;
  using Base::g;
  using Base::seat;
  static constexpr bool kRepeats = true;

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    store_partial(round_board() + this->entry(group, seat.member), partial);
  }

  FG_DEVICE void arrive() {
    sync_block();  // the release below then covers every thread's partials
    if (thread_index() != 0) return;
    if (round == 0 && seat.member == 0) store(team_counter(), Bits<4>{});
    // The arrivals of a round add up to 2^31: the last flips the top bit and clears the others.
    const u32 blocks = round == 0 ? grid_blocks() : g.team_size.value;
    const bool leads = (round == 0 ? block_index() : seat.member) == 0;
    on_arrival = add_and_release(barrier(), leads ? kTopBit - (blocks - 1) : 1);
  }

  template <class Conclude>
  FG_DEVICE void gather(Conclude conclude) {
    if (thread_index() == 0) {
      while (((poll_and_acquire(barrier()) ^ on_arrival) & kTopBit) == 0) {
      }
    }
    sync_block();  // the whole team has published
    this->merge_board(round_board(), conclude);
    ++round;
  }

 private:
  static constexpr u32 kTopBit = 1u << 31;
  static constexpr u32 kCounterBytes = 128;  // a cache line each
  u32 round = 0, on_arrival = 0;

  FG_DEVICE u32* team_counter() const {
    return reinterpret_cast<u32*>(this->parameters.tensors.scratch + seat.team * kCounterBytes);
  }
  FG_DEVICE u32* barrier() const { return round == 0 ? grid_barrier_word() : team_counter(); }

  // Two boards per team: a fast block may publish the next round while a slow one reads this one.
  FG_DEVICE Partial* round_board() const { return this->board(2 * seat.team + round % 2); }
};

// Two kernels, with a team for every domain. No block waits for another, so a team may be any size.
template <class V, class Partial>
struct SplitReduce : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kApplies = false;

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    store_partial(this->board(this->seat.team) + this->entry(group, this->seat.member), partial);
  }
};

template <class V, class Partial>
struct SplitApply : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kReduces = false;

  template <class Conclude>
  FG_DEVICE void gather(Conclude conclude) {
    this->merge_board(this->board(this->seat.team), conclude);
  }
};
