// The simulator's interface. This folder's ptx.cuh calls it, and machine.cpp implements it.
#pragma once

namespace simt {

struct Kernel {
  void (*body)(const void* parameters);
  unsigned max_threads, parameter_bytes;
};

// Describes the thread that is running now. The scheduler updates it at each switch.
struct Place {
  unsigned thread, block, block_threads, grid_blocks;
  char* shared;
};
extern Place place;

void sync_block(int line);
unsigned shuffle(unsigned word, unsigned from_lane);

float half_to_float(unsigned short bits);
unsigned short round_to_half(float value);
unsigned short round_to_bfloat(float value);

void load(void* value, const void* source, int bytes);
void store(void* target, const void* value, int bytes);
void copy_async(void* target, const void* source, int bytes);  // zeros if source is null
void commit_copies();
void wait_for_copies(int pending);

unsigned add_and_release(unsigned* counter, unsigned amount);
void spin();
void wake_spinners();
unsigned* grid_barrier_word();

void open_mailbox(unsigned long long* mailbox, unsigned bytes);
void arrive_at_cluster();
void wait_for_cluster();
void send_to_block(unsigned rank, unsigned* target, unsigned word, unsigned long long* mailbox);
void wait_for_mailbox(unsigned long long* mailbox);

struct Product {
  float* sums;
  int count;
  unsigned long long left, right;
  bool adds, is_half;
};

void open_barrier(unsigned long long* barrier, unsigned arrivals);
void arrive(unsigned long long* barrier);
void wait_for_phase(unsigned long long* barrier, unsigned parity);
void copy_bulk(void* target, const void* source, unsigned bytes, unsigned long long* barrier);
void multiply_async(const Product& product);
void commit_products();
void wait_for_products(int pending);

}  // namespace simt
