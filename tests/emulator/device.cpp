// An allocator, a device guard and kernels under the CUDA dispatch key of torch's CPU build.
//
// Device memory is host memory that says it is on cuda:N. A kernel gets CPU views of its arguments and runs the CPU's
// code on them, at once. What CUDA would refuse is refused here, and what would make the host wait is counted.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

using at::Tensor;
using namespace c10;

namespace {

// --- Devices and counters ---

thread_local DeviceIndex current_device = 0;
std::atomic<long> launch_count{0}, wait_count{0};
std::atomic<bool> warns_of_waits{false};

DeviceIndex device_count() {
  static const int count = std::atoi(std::getenv("PLAIT_EMULATED_GPUS"));
  return count;
}

Device resolved(Device device) {
  TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
  return device.has_index() ? device : Device(kCUDA, current_device);
}

void wait_for_device() {
  ++wait_count;
  if (warns_of_waits) TORCH_WARN("called a synchronizing CUDA operation");
}

at::Generator& device_generator() {
  static auto generator = at::detail::createCPUGenerator();
  return generator;
}

// --- Memory ---

class PinnedRanges {
 public:
  void add(const void* start, size_t size) {
    std::lock_guard guard(mutex_);
    sizes_[uintptr_t(start)] = size;
  }
  void remove(const void* start) {
    std::lock_guard guard(mutex_);
    sizes_.erase(uintptr_t(start));
  }
  bool contains(const void* address) {
    std::lock_guard guard(mutex_);
    auto range = sizes_.upper_bound(uintptr_t(address));
    if (range == sizes_.begin()) return false;
    --range;
    return uintptr_t(address) < range->first + range->second;
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};

auto& pinned = *new PinnedRanges;  // never destroyed: tensors outlive static objects

// All ones are NaN in every float type, so a read of unwritten memory shows.
void poison(void* data, size_t size) {
  if (size) std::memset(data, 0xff, size);
}

void* allocate_poisoned(size_t size) {
  void* data = size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
  poison(data, size);
  return data;
}

struct CopyingAllocator : Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct DeviceAllocator : CopyingAllocator {
  DataPtr allocate(size_t size) override {
    void* data = allocate_poisoned(size);
    return {data, data, std::free, Device(kCUDA, current_device)};
  }
} device_allocator;

struct PinnedAllocator : CopyingAllocator {
  DataPtr allocate(size_t size) override {
    void* data = allocate_poisoned(size);
    pinned.add(data, size);
    return {data, data, [](void* own) { pinned.remove(own), std::free(own); }, Device(kCPU)};
  }
} pinned_allocator;

// The bytes of `storage` as if they were on `device`. The pointer keeps the storage alive.
DataPtr borrow(const Storage& storage, Device device) {
  return {storage.mutable_data(), new Storage(storage), [](void* own) { delete static_cast<Storage*>(own); }, device};
}

Tensor with_storage(const Tensor& layout, Storage storage) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, layout.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(), layout.storage_offset());
  tensor._set_conj(layout.is_conj());
  tensor._set_neg(layout.is_neg());
  return tensor;
}

Tensor view_on(Device device, const Tensor& tensor) {
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &device_allocator;
  const Storage& own = tensor.storage();
  return with_storage(tensor, Storage(Storage::use_byte_size_t(), own.nbytes(), borrow(own, device), allocator, true));
}

// FSDP and offload free a storage by resizing it to nothing, while its tensors live on.
void check_storage(const Tensor& tensor) {
  if (!tensor.numel()) return;
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  TORCH_CHECK((last + 1) * tensor.itemsize() <= tensor.storage().nbytes(),
              "CUDA error: an illegal memory access was encountered (the storage was freed)");
}

Tensor host_view(const Tensor& tensor) {
  check_storage(tensor);
  return tensor.is_cuda() ? view_on(Device(kCPU), tensor) : tensor;
}

// --- Kernels ---

// Those whose result, or its size, the host must read.
const std::set<std::string> kWaiting{
    "aten::_local_scalar_dense", "aten::nonzero",  "aten::masked_select", "aten::equal",      "aten::bincount",
    "aten::unique_consecutive",  "aten::_unique2", "aten::_unique",       "aten::unique_dim", "aten::repeat_interleave"};
const std::set<std::string> kIndexing{"aten::index", "aten::_index_put_impl_"};
// cuBLAS adds up in fp32. The CPU's own 16-bit products are also very slow.
const std::set<std::string> kProducts{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};

bool is_written(const Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

template <typename Change>
void map_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t place = 0; place < list.size(); ++place) {
      IValue item = list.get(place);
      map_tensors(item, change);
      list.set(place, item);
    }
    value = list;
  }
}

// While it lives, the CPU's kernels draw from the device's generator, as CUDA's would.
struct DeviceRandomness {
  DeviceRandomness() { swap(); }
  ~DeviceRandomness() { swap(); }
  static void swap() {
    auto host = at::detail::getDefaultCPUGenerator();
    auto state = host.get_state();
    host.set_state(device_generator().get_state());
    device_generator().set_state(state);
  }
};

// One call of an operator: its arguments go to the host, the CPU's kernel runs, and its results come back.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : op_(op), schema_(op.schema()), name_(schema_.name()), stack_(stack),
        first_(stack.size() - schema_.arguments().size()), waits_(kWaiting.count(name_)) {
    const auto& results = schema_.returns();
    bool returns_view = !results.empty() && results[0].alias_info() && !is_written(results[0]);
    allocates_ = name_.starts_with("aten::empty");
    launches_ = !allocates_ && !returns_view && name_ != "aten::resize_";
  }

  void run() {
    for (size_t place = 0; place < schema_.arguments().size(); ++place) to_host(place);
    if (waits_) wait_for_device();
    launch_count += launches_;
    if (kProducts.count(name_)) widen();
    {
      std::optional<DeviceRandomness> randomness;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
      op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);
    }
    for (auto& operand : operands_)
      if (operand.is_written) write_back(operand);
    for (size_t place = first_; place < stack_.size(); ++place)
      map_tensors(stack_[place], [&](const Tensor& result) { return to_device(result); });
  }

 private:
  struct Operand {
    Tensor device, host, widened;
    bool is_written;
  };

  void to_host(size_t place) {
    IValue& value = stack_[first_ + place];
    bool writes = is_written(schema_.arguments()[place]), is_index = place == 1 && kIndexing.count(name_);
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = resolved(value.toDevice());
      value = Device(kCPU);
    }
    map_tensors(value, [&](const Tensor& tensor) {
      // A mask must be counted first, and indices on the host are uploaded with a blocking copy. For reading, torch's
      // generic code has done so already.
      bool must_prepare = tensor.is_cuda() ? tensor.scalar_type() == kBool : tensor.dim() > 0;
      waits_ |= is_index && must_prepare && name_ != "aten::index";
      if (tensor.is_cuda()) return operand_for(tensor, writes).host;
      TORCH_CHECK(is_index || (!tensor.dim() && !writes),
                  "Expected all tensors to be on the same device, but found cuda and cpu, in ", name_);
      return tensor;
    });
  }

  Operand& operand_for(const Tensor& tensor, bool writes) {
    TORCH_CHECK(!device_ || *device_ == tensor.device(), "Expected all tensors to be on the same device, in ", name_);
    device_ = tensor.device();
    if (launches_) check_storage(tensor);
    for (auto& operand : operands_) {
      if (!operand.device.is_same(tensor)) continue;
      operand.is_written |= writes;
      return operand;
    }
    return operands_.emplace_back(Operand{tensor, view_on(Device(kCPU), tensor), {}, writes});
  }

  void widen() {
    auto dtype = operands_[0].host.scalar_type();
    auto is_alike = [&](const Operand& operand) { return operand.host.scalar_type() == dtype; };
    if (!isReducedFloatingType(dtype) || !std::all_of(operands_.begin(), operands_.end(), is_alike)) return;
    for (auto& operand : operands_) {
      operand.widened = operand.host.to(kFloat);
      for (size_t place = first_; place < stack_.size(); ++place)
        if (stack_[place].isTensor() && stack_[place].toTensor().is_same(operand.host)) stack_[place] = operand.widened;
    }
  }

  // The kernel may have resized its output.
  void write_back(Operand& operand) {
    const Tensor& host = operand.host;
    if (operand.widened.defined()) host.resize_(operand.widened.sizes()).copy_(operand.widened);
    if (auto* storage = operand.device.storage().unsafeGetStorageImpl(); storage->data() != host.storage().data()) {
      storage->set_data_ptr_noswap(borrow(host.storage(), operand.device.device()));
      storage->set_nbytes(host.storage().nbytes());
    }
    operand.device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }

  Tensor to_device(const Tensor& result) {
    for (auto& operand : operands_)
      if (result.is_same(operand.host) || result.is_same(operand.widened)) return operand.device;
    for (auto& operand : operands_)
      if (result.is_alias_of(operand.host)) return with_storage(result, operand.device.storage());
    if (allocates_) poison(result.storage().mutable_data(), result.storage().nbytes());
    bool is_widened = !operands_.empty() && operands_[0].widened.defined();
    return view_on(device_.value_or(Device(kCUDA, current_device)),
                   is_widened ? result.to(operands_[0].host.scalar_type()) : result);
  }

  const OperatorHandle& op_;
  const FunctionSchema& schema_;
  const std::string& name_;
  Stack& stack_;
  size_t first_;
  bool waits_, allocates_, launches_;
  std::optional<Device> device_;
  std::vector<Operand> operands_;
};

void run_on_host(const OperatorHandle& op, Stack* stack) { Call(op, *stack).run(); }

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_cuda() != from.is_cuda() && to.numel()) {
    // A download into pageable memory blocks, whatever was asked for.
    bool waits = !non_blocking || (to.is_cpu() && !pinned.contains(to.const_data_ptr()));
    waits ? wait_for_device() : void(++launch_count);
  } else {
    ++launch_count;
  }
  host_view(to).copy_(host_view(from));
  return to;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* own = tensor.unsafeGetTensorImpl();
  own->set_storage_keep_dtype(std::move(storage));
  own->set_storage_offset(offset);
  strides.size() == sizes.size() ? own->set_sizes_and_strides(sizes, strides) : own->set_sizes_contiguous(sizes);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, Storage storage) {
  int64_t size = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, storage, 0, {size}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_storage(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// Kernels have ended when they return, so streams and events have nothing to do here. Their order is kept in Python.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
};

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &device_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

namespace at {

// torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return ::device_count(); }
  int getNumGPUs() const override { return ::device_count(); }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  DeviceIndex current_device() const override { return ::current_device; }
  bool isPinnedPtr(const void* address) const override { return pinned.contains(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return device_generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", copy);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Tensor", set_tensor);
  // These have a generic kernel, which wins over the fallback and would look for CUDA's own code.
  for (auto name : {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY(emulator, library) {
  library.def("host_view(Tensor tensor) -> Tensor", host_view);
  library.def("generator() -> Generator?", [] { return device_generator(); });
}

// For ctypes, where an operator would be too slow or would be traced.
extern "C" {
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
long launches() { return launch_count; }
long waits() { return wait_count; }
bool count_wait() { return ++wait_count, warns_of_waits; }
void warn_of_waits(bool warns) { warns_of_waits = warns; }
void pin(void* start, size_t size) { pinned.add(start, size); }
void unpin(void* start) { pinned.remove(start); }

void resize_storage(StorageImpl* storage, size_t size) {
  DataPtr fresh = device_allocator.allocate(size);
  fresh.unsafe_set_device(storage->device());
  if (size_t kept = std::min(size, storage->nbytes())) std::memcpy(fresh.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(size);
}
}
