// Registers the simulated device with PyTorch. Every operator runs on the CPU, and its results reach
// the device through a late copy.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "memory.h"

namespace simulated {

using at::Tensor;
using c10::DispatchKey;
using std::optional;

// Set while an operator runs on the CPU, so that storing its results does not wait.
thread_local bool is_in_kernel = false;
std::atomic<size_t> pageable_bytes = 0;

// A CPU tensor on the same memory. Like a real device's queue, it does not keep that alive.
Tensor alias(const Tensor& tensor) {
  c10::InferenceMode writable_on_any_thread(false);
  auto alias = Tensor(at::detail::empty_cpu({0}, tensor.scalar_type()));
  c10::DataPtr data(tensor.data_ptr(), c10::kCPU);
  auto bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  alias.set_({c10::Storage::use_byte_size_t(), bytes, std::move(data)}, 0, tensor.sizes(), tensor.strides());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// As in CUDA, only a copy within the devices or with pinned memory can return before it is done.
Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  auto& stream = stream_of(current_stream((from.is_cpu() ? to : from).device()));
  auto host = from.is_cpu() ? &from : to.is_cpu() ? &to : nullptr;
  bool is_pageable = host && !pinned_allocator.contains(host->data_ptr());
  bool is_result = is_in_kernel && from.is_cpu();
  if (is_pageable && !is_in_kernel) pageable_bytes += host->nbytes();
  auto source = is_result ? alias(from).clone() : alias(from);
  stream.enqueue([source = source.expand(to.sizes()), target = alias(to)] { target.copy_(source); });
  if (host && !is_result && (is_pageable || !non_blocking)) stream.synchronize();
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  bool was_in_kernel = std::exchange(is_in_kernel, true);
  auto restore = c10::make_scope_exit([&] { is_in_kernel = was_in_kernel; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// For operators that touch no values, whose CPU kernels therefore suit any device.
template <DispatchKey key>
void run_as(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto data = device_allocator.allocate(bytes);
  auto move = [to = data.get(), from = storage.data(), kept = std::min(bytes, storage.nbytes())] {
    if (kept) std::memcpy(to, from, kept);
  };
  stream_of(current_stream()).enqueue(move);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

void resize(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto arguments = torch::jit::last(*stack, 3);
  auto& tensor = arguments[0].toTensor();
  size_t bytes = (tensor.storage_offset() + c10::multiply_integers(arguments[1].toIntVector())) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  run_as<DispatchKey::CPU>(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("resize_", torch::CppFunction::makeFromBoxedFunction<resize>());
  library.impl("record_stream", [](Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                    "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor",
                    "is_set_to"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as<DispatchKey::CPU>>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}

// Enough to make sparse tensors, and to copy them.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (auto name : {"empty.memory_format", "empty_like", "copy_", "copy_sparse_to_sparse_", "_indices", "_values",
                    "_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_",
                    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as<DispatchKey::SparseCPU>>());
  }
}

// `copy` handles lazily conjugated and negated tensors itself.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned_allocator.contains(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

extern "C" {
void install() {
  c10::SetAllocator(TYPE, &device_allocator);
  static c10::impl::DeviceGuardImplRegistrar guard(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}
void set_lateness(int milliseconds) { lateness = std::chrono::milliseconds(milliseconds); }
void set_stalled(int device, bool is_stalled) { stream_of(current_stream(c10::Device(TYPE, device))).set_stalled(is_stalled); }
size_t pinned_bytes() { return pinned_allocator.total; }
size_t pageable_bytes_copied() { return pageable_bytes; }
size_t memory_allocated() { return DeviceAllocator::in_use; }
size_t max_memory_allocated() { return DeviceAllocator::peak; }
void reset_peak_memory_stats() { DeviceAllocator::peak = DeviceAllocator::in_use; }
}

}  // namespace simulated
