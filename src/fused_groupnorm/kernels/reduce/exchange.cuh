// The ring kernel's strategies: how the blocks of a team turn their partials into a group's total.
//
// For each domain, a block calls prepare() from all threads and passes a barrier. It then calls
// publish(group, partial, conclude) once per group, from any one thread, and gather(domain,
// conclude) from all. conclude(group, total) has then been called once per group.
#pragma once

#include "reduce/messages.cuh"
#include "reduce/reduce.cuh"

template <class V, class Partial>
struct Exchange {
  static constexpr bool kReduces = true, kApplies = true;
  static constexpr bool kAlone = false;    // whether a team is known to be one block
  static constexpr bool kRepeats = false;  // whether a team may take more than one domain
  const Parameters& parameters;
  const Geometry& g;
  const Seat<V>& seat;

  FG_DEVICE Exchange(const Parameters& parameters, const Seat<V>& seat)
      : parameters(parameters), g(parameters.geometry), seat(seat) {}

  FG_DEVICE void prepare() {}

 protected:
  FG_DEVICE u32 entry(u32 group, u32 member) const { return group * g.team_size.value + member; }

  // The team's partials in scratch memory.
  FG_DEVICE Partial* board() const {
    const i64 entries = g.slab_groups * g.team_size.value;
    return reinterpret_cast<Partial*>(parameters.tensors.scratch) + seat.team * entries;
  }

  template <class Conclude, class IsReady = AlwaysReady>
  FG_DEVICE void merge_board(const Partial* board, Conclude conclude, IsReady is_ready = {}) const {
    const auto read = [&](u32 group, u32 member) {
      return load_partial(board + entry(group, member));
    };
    reduce_segments<Partial>(g.slab_groups, g.team_size.value, read, conclude, is_ready);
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
  FG_DEVICE void gather(Domain, Conclude) {}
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
    Partial* target = inbox() + this->entry(group, this->seat.member);
#pragma unroll 1
    for (u32 rank = 0; rank < g.team_size.value; ++rank) send(rank, target, partial, mailbox());
  }

  template <class Conclude>
  FG_DEVICE void gather(Domain, Conclude conclude) {
    wait_for_mailbox(mailbox());
    const auto read = [&](u32 group, u32 member) { return inbox()[this->entry(group, member)]; };
    reduce_segments<Partial>(g.slab_groups, g.team_size.value, read, conclude);
  }

 private:
  FG_DEVICE u64* mailbox() const { return shared_at<u64>(g.inbox_offset); }
  FG_DEVICE Partial* inbox() const { return shared_at<Partial>(g.inbox_offset + 32); }
};

// A cooperative launch, so all blocks run at once. Each team takes one domain per round, and has a
// board for each round or, where that would be too much memory, three that it uses in turn.
template <class V, class Partial>
struct WithinGrid : Exchange<V, Partial> {
  using Base = Exchange<V, Partial>;
  using Base::g;
  static constexpr bool kRepeats = true;

  FG_DEVICE WithinGrid(const Parameters& parameters, const Seat<V>& seat)
      : Base(parameters, seat), boards(parameters) {
    sync_block();  // only for speed: behind the block's loads, the release would be slow
    if (g.stagger_cycles > 0) idle_for(seat.team * g.stagger_cycles);
  }

  FG_DEVICE void prepare() {
    if (round == 0) boards.await_blank();
  }

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    Boards::post(board_of(round) + this->entry(group, this->seat.member), partial);
  }

  template <class Conclude>
  FG_DEVICE void gather(Domain, Conclude conclude) {
    const auto finish = [&](u32 group, const Partial& total) {
      conclude(group, total);
      if (g.reuses_boards)  // all have posted this round, so they are done with the one before
        Boards::blank_again(board_of((round + 2) % 3) + this->entry(group, this->seat.member));
    };
    this->merge_board(board_of(round), finish,
                      [](const auto& batch) { return Boards::is_posted(batch); });
    round = g.reuses_boards && round == 2 ? 0 : round + 1;
  }

 private:
  Boards boards;
  u32 round = 0;

  FG_DEVICE Partial* board_of(u32 round) const {
    return this->board() + i64(round) * (grid_blocks() * g.slab_groups);
  }
};

// Two kernels, with a team for every domain. No block waits for another, so a team may be any size.
template <class V, class Partial>
struct SplitReduce : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kApplies = false;

  template <class Conclude>
  FG_DEVICE void publish(u32 group, const Partial& partial, Conclude) {
    store_partial(this->board() + this->entry(group, this->seat.member), partial);
  }
};

template <class V, class Partial>
struct SplitApply : Exchange<V, Partial> {
  using Exchange<V, Partial>::Exchange;
  static constexpr bool kReduces = false;

  template <class Conclude>
  FG_DEVICE void gather(Domain, Conclude conclude) {
    this->merge_board(this->board(), conclude);
  }
};
