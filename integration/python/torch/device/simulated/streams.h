// Streams whose work is as late as it may be: it runs on the stream's own thread when somebody
// waits for it, or else after the lateness. So whoever forgets to wait sees old values.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace simulated {

using Clock = std::chrono::steady_clock;
inline std::chrono::milliseconds lateness{1000};

class Stream {
 public:
  void enqueue(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    // Started on first use, so that a process which only loads the device can still fork.
    if (queued_++ == 0) std::thread([this] { run(); }).detach();
    work_.push_back({std::move(work), Clock::now() + lateness});
    changed_.notify_all();
  }

  // The number of pieces of work so far.
  uint64_t position() {
    std::lock_guard lock(mutex_);
    return queued_;
  }

  // Whether the work before `position` is done. Asking makes it due.
  bool query(uint64_t position) {
    std::lock_guard lock(mutex_);
    want(position);
    return done_ >= position;
  }

  void wait(uint64_t position) {
    std::unique_lock lock(mutex_);
    want(position);
    changed_.wait(lock, [&] { return done_ >= position; });
  }

  void synchronize() { wait(position()); }

  // Stalls the work that is queued from now on, or lets it go.
  void set_stalled(bool is_stalled) {
    std::lock_guard lock(mutex_);
    stalled_from_ = is_stalled ? queued_ : UINT64_MAX;
    changed_.notify_all();
  }

 private:
  struct Work {
    std::function<void()> run;
    Clock::time_point due;
  };

  void want(uint64_t position) {
    if (position > wanted_) {
      wanted_ = position;
      changed_.notify_all();
    }
  }

  void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !work_.empty(); });
      changed_.wait_until(lock, work_.front().due, [&] { return wanted_ > done_; });
      changed_.wait(lock, [&] { return done_ < stalled_from_; });
      auto work = std::move(work_.front().run);
      work_.pop_front();
      lock.unlock();
      work();
      lock.lock();
      done_++;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> work_;
  uint64_t queued_ = 0, wanted_ = 0, done_ = 0, stalled_from_ = UINT64_MAX;
};

// A point in a stream's work.
struct Event {
  Stream* stream;
  uint64_t position;

  explicit Event(Stream& stream) : stream(&stream), position(stream.position()) {}
  bool query() const { return stream->query(position); }
  void wait() const { stream->wait(position); }
};

}  // namespace simulated
