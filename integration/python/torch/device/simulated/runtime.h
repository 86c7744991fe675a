// Two devices and their streams, as PyTorch's generic interface sees them.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "streams.h"

namespace simulated {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 2;
// As in CUDA, stream 0 is the default, and each priority's others are handed out in turn.
constexpr int POOL = 32;
constexpr int STREAMS = 1 + 2 * POOL;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[DEVICES] = {};

inline c10::Stream handle(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {TYPE, device.has_index() ? device.index() : current_device}, id);
}

inline c10::Stream current_stream(c10::Device device = TYPE) {
  return handle(device, current_streams[handle(device, 0).device_index()]);
}

inline Stream& stream_of(c10::Stream stream) {
  // Never freed, since their threads never end.
  static auto streams = new Stream[DEVICES][STREAMS];
  return streams[stream.device_index()][stream.id()];
}

inline void record_stream(const c10::DataPtr& data, c10::Stream stream);

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  c10::Device getDevice() const override { return {TYPE, current_device}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return handle(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
    static std::atomic<unsigned> next[2];
    return handle(device, 1 + is_urgent * POOL + next[is_urgent]++ % POOL);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return handle(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return Event(stream_of(stream)).query(); }
  void synchronizeStream(const c10::Stream& stream) const override { stream_of(stream).synchronize(); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    for (int id = 0; id < STREAMS; id++) synchronizeStream(handle({TYPE, index}, id));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event(stream_of(stream))));
  }
  void block(void* event, const c10::Stream& stream) const override {
    stream_of(stream).enqueue([event = *static_cast<Event*>(event)] { event.wait(); });
  }
  bool queryEvent(void* event) const override { return static_cast<Event*>(event)->query(); }
  void synchronizeEvent(void* event) const override { static_cast<Event*>(event)->wait(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }
};

}  // namespace simulated
