// A caching allocator with CUDA's rules, and pinned host memory. Neither ever frees memory, so a
// copy that comes too late gives a wrong value and no crash.
#pragma once

#include <c10/core/Allocator.h>

#include <cstring>
#include <map>
#include <unordered_set>
#include <vector>

#include "runtime.h"

namespace simulated {

inline void* new_memory(size_t bytes) { return std::aligned_alloc(64, (bytes + 63) / 64 * 64); }

// A freed block is reused at once on the stream that allocated it. Other streams are waited for
// only if they were recorded.
class DeviceAllocator : public c10::Allocator {
 public:
  struct Block {
    void* data;
    size_t bytes;
    c10::Stream stream;
    std::unordered_set<c10::Stream> recorded;
  };

  static inline std::mutex mutex;
  static inline size_t in_use = 0, peak = 0;

  c10::DataPtr allocate(size_t bytes) override {
    auto stream = current_stream();
    if (bytes == 0) return {nullptr, stream.device()};
    std::lock_guard lock(mutex);
    auto& blocks = cache(stream, bytes);
    if (blocks.empty()) blocks.push_back(new Block{new_memory(bytes), bytes, stream, {}});
    auto block = blocks.back();
    blocks.pop_back();
    peak = std::max(peak, in_use += bytes);
    return {block->data, block, release, stream.device()};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  static std::vector<Block*>& cache(c10::Stream stream, size_t bytes) {
    static auto& blocks = *new std::map<std::pair<Stream*, size_t>, std::vector<Block*>>;
    return blocks[{&stream_of(stream), bytes}];
  }

  static void release(void* context) {
    auto block = static_cast<Block*>(context);
    std::lock_guard lock(mutex);
    in_use -= block->bytes;
    if (block->recorded.empty()) return cache(block->stream, block->bytes).push_back(block);
    auto other = block->recorded.extract(block->recorded.begin()).value();
    in_use += block->bytes;
    stream_of(other).enqueue([block] { release(block); });
  }
};

inline void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  std::lock_guard lock(DeviceAllocator::mutex);
  auto block = static_cast<DeviceAllocator::Block*>(data.get_context());
  if (block && block->stream != stream) block->recorded.insert(stream);
}

class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto data = static_cast<char*>(new_memory(bytes));
    std::lock_guard lock(mutex_);
    starts_by_end_[data + bytes] = data;
    total += bytes;
    return {data, data, [](void*) {}, c10::kCPU};
  }

  bool contains(const void* data) {
    std::lock_guard lock(mutex_);
    auto block = starts_by_end_.upper_bound(data);
    return block != starts_by_end_.end() && block->second <= data;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  std::atomic<size_t> total = 0;

 private:
  std::mutex mutex_;
  std::map<const void*, const void*> starts_by_end_;
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace simulated
