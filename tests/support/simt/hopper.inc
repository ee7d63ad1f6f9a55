// The part of machine.cpp for sm_90a: barriers in shared memory, bulk copies and products.
//
// A bulk copy lands, and a product reads its operands, only when it is waited for. So a slot that
// is freed too early, or read too early, gives a wrong result.

namespace {

Barrier& barrier_at(const unsigned long long* barrier) {
  const auto found = block->barriers.find(shared_offset(barrier, 8));
  if (found == block->barriers.end()) fail("a barrier that is not open");
  return found->second;
}

void count_arrival(Barrier& barrier) {
  if (++barrier.arrived == barrier.arrivals) barrier.arrived = 0, ++barrier.phase;
  ++barrier.events;
}

void read_row(float (&row)[16], unsigned long long matrix, unsigned index, bool is_half) {
  const unsigned start = matrix & 0xffff, half_pitch = matrix >> 16 & 0xffff;
  for (unsigned half = 0; half < 2; ++half) {
    const bool is_swizzled = matrix >> 62;
    unsigned vector = start + half * half_pitch + index / 8 * (matrix >> 32 & 0xffff);
    vector += index % 8 * (is_swizzled ? 4 : 1);
    if (is_swizzled) vector ^= vector / 8 % 4;
    const auto* bits = reinterpret_cast<unsigned short*>(place.shared + 16 * vector);
    shared_offset(bits, 16);
    for (unsigned i = 0; i < 8; ++i) {
      const unsigned wide = bits[i] << 16;
      memcpy(&row[8 * half + i], &wide, 4);
      if (is_half) row[8 * half + i] = half_to_float(bits[i]);
    }
  }
}

void compute(const Product& product) {
  const unsigned lane = place.thread % kWarp, first_row = place.thread / kWarp % 4 * 16 + lane / 4;
  float left[2][16], right[16];
  for (unsigned j = 0; j < 2; ++j)
    read_row(left[j], product.left, first_row + 8 * j, product.is_half);
  for (int column = 0; column < product.count / 2; ++column) {
    read_row(right, product.right, column / 2 * 8 + lane % 4 * 2 + column % 2, product.is_half);
    for (unsigned j = 0; j < 2; ++j) {
      float& sum = product.sums[column / 2 * 4 + 2 * j + column % 2];
      float dot = 0;
      for (unsigned i = 0; i < 16; ++i) dot += left[j][i] * right[i];
      sum = product.adds ? sum + dot : dot;
    }
  }
}

}  // namespace

void open_barrier(unsigned long long* barrier, unsigned arrivals) {
  block->barriers[shared_offset(barrier, 8)] = {arrivals};
}

void arrive(unsigned long long* barrier) { count_arrival(barrier_at(barrier)); }

void wait_for_phase(unsigned long long* address, unsigned parity) {
  Barrier& barrier = barrier_at(address);
  while (barrier.phase % 2 == parity) {
    if (barrier.target) {
      memcpy(barrier.target, barrier.source, barrier.bytes);
      barrier.target = nullptr;
      count_arrival(barrier);
    } else {
      sleep_while_unchanged(barrier.events);
    }
  }
}

void copy_bulk(void* target, const void* source, unsigned bytes, unsigned long long* address) {
  Barrier& barrier = barrier_at(address);
  if (barrier.target) fail("a second bulk copy before the first has landed");
  check_global(source, bytes, false);
  shared_offset(static_cast<char*>(target) + bytes - 16, 16);
  memset(target, kPoison, bytes);
  barrier.target = target, barrier.source = source, barrier.bytes = bytes;
  ++barrier.events;
}

void multiply_async(const Product& product) {
  thread->products.push_back({product, thread->product_commits});
}

void commit_products() { ++thread->product_commits; }

void wait_for_products(int pending) {
  auto& products = thread->products;
  auto next = products.begin();
  for (; next != products.end() && next->second + pending < thread->product_commits; ++next) {
    compute(next->first);
  }
  products.erase(products.begin(), next);
}
