// What torch needs of a device in C++: its memory, and each thread's current device and streams.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

using namespace c10;

namespace {

constexpr auto kType = DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 4;
// No address with this bit is mapped, so a host that reads a device's pointer crashes, as it does with a GPU.
constexpr uintptr_t kOffHost = 1ull << 62;

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[kDevices] = {};
std::atomic<int> contexts = 0;  // A bit for each device that has been given memory, or a stream to work on.

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::UNSAFE, device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

std::atomic<size_t> allocated = 0;

void release(void* host) {
  allocated -= malloc_usable_size(host);
  free(host);
}

struct Memory : Allocator {
  DataPtr allocate(size_t size) override {
    contexts |= 1 << current_device;
    void* host = aligned_alloc(512, (size / 512 + 1) * 512);
    allocated += malloc_usable_size(host);
    std::memset(host, 1 + getpid() % 127, size);  // New memory holds something else in each run.
    return {reinterpret_cast<void*>(uintptr_t(host) | kOffHost), host, release, {kType, current_device}};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not on this device"); }
} memory;
REGISTER_ALLOCATOR(kType, &memory);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return contexts >> index & 1; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &memory, DispatchKeySet(DispatchKey::PrivateUse1), dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &memory, DispatchKeySet(DispatchKey::PrivateUse1), dtype_or_default(dtype));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

// kernels.py has the rest, under a spare key. Torch would hand a kernel in Python to any dispatch mode on the stack.
void run_in_python(const OperatorHandle& op, torch::jit::Stack* stack) {
  auto restore = make_scope_exit([modes = impl::TorchDispatchModeTLS::get_state()] { impl::TorchDispatchModeTLS::set_state(modes); });
  impl::TorchDispatchModeTLS::set_state({});
  op.callBoxedForDispatchKey(DispatchKey::PrivateUse2, *stack);
}

// CUDA has a kernel for it. With none, autograd would take it apart before any dispatch mode saw it.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("silu_backward", torch::CppFunction::makeFromBoxedFunction<&run_in_python>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_in_python>());
}

}  // namespace

extern "C" {
int num_devices() { return kDevices; }
int get_device() { return current_device; }
void set_device(int index) { current_device = index, contexts |= 1 << index; }
int get_stream(int device) { return current_streams[device]; }
void set_stream(int device, int stream) { current_streams[device] = stream; }
int allocated_kib() { return allocated >> 10; }
int get_contexts() { return contexts; }
}
