// The table in shared memory through which a block's threads hand over their partial results.
#pragma once

#include "base/parameters.cuh"

// In channels-last, warps write the table along one dimension and read it along the other, so their
// strides are often multiples of a line, which has one word in each bank. Each line's entries are
// therefore swizzled by its number. The memory must be a whole number of lines.
template <class V, class T>
class Table {
 public:
  FG_DEVICE explicit Table(const Geometry& g) : entries(shared_at<T>(g.table_offset)) {}

  FG_DEVICE T& operator[](u32 index) const {
    const u32 line = V::kChannelsLast ? index / kLineEntries : 0;
    return entries[index ^ ((line ^ (line >> 2)) % kLineEntries)];
  }

 private:
  static constexpr u32 kLineEntries = kBankLineBytes / sizeof(T);
  T* const entries;
};
