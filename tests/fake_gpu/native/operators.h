// PyTorch's operations on the fake GPU's tensors: its CPU kernels on the same memory, under CUDA's rules for
// mixing devices and for waiting.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device.h"

namespace fake {

using at::Tensor, c10::IntArrayRef, c10::IValue, std::optional;

constexpr c10::DispatchKeySet kCuda(c10::DispatchKey::CUDA), kCpu(c10::DispatchKey::CPU);

// A CPU tensor on the same memory, which it keeps alive.
inline Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  const auto options = at::TensorOptions(tensor.dtype());
  if (!tensor.numel()) return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), options);
  auto keep_alive = [storage = tensor.storage()](void*) {};
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, options);
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                    optional<c10::Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &device_memory, kCuda, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                            optional<c10::Layout>, optional<c10::Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, kCuda, c10::dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, sizes, format);
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  if (to.is_cpu() || from.is_cpu()) {
    const std::string subject = to.is_cpu() ? "a copy to the host" : "a copy from the host";
    if (!non_blocking) sync(subject);
    if (!fake_block_at((to.is_cpu() ? to : from).const_data_ptr(), kPinned, nullptr))
      forbid_in_capture(subject + "'s pageable memory");
  }
  auto work = [to = on_host(to), from = on_host(from)] { to.copy_(from); };
  work();
  capture((to.is_cuda() ? to : from).get_device(), work);
  return to;
}

inline c10::Scalar item(const Tensor& tensor) {
  sync("reading a tensor's value");
  return on_host(tensor).item();
}

// The tensors of an argument or a result, which may be a list.
inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (const Tensor& each : tensors_in(value.toListRef())) found.push_back(each);
  }
  return found;
}

inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

inline bool takes_indices(const std::string& name) {
  return name == "aten::index" || name.find("index_put") != std::string::npos;
}

// The GPU of a call. Of CPU tensors it may have only scalars and indices.
inline c10::Device device_of(const std::string& name, const torch::jit::Stack& arguments) {
  optional<c10::Device> device;
  for (const IValue& each : arguments)
    if (each.isDevice()) device = c10::Device(c10::kCUDA, Guard::index_of(each.toDevice()));
  for (const Tensor& tensor : tensors_in(arguments))
    if (tensor.is_cuda() && !device) device = tensor.device();
  for (const Tensor& tensor : tensors_in(arguments)) {
    const bool may_be_cpus = tensor.is_cpu() && (tensor.dim() == 0 || takes_indices(name));
    TORCH_CHECK(may_be_cpus || tensor.device() == device, "Expected all tensors to be on the same device, but ", name,
                " got ", *device, " and ", tensor.device());
  }
  return *device;
}

// Whether CUDA's kernel waits: to learn a value or its result's shape, or to copy indices from the host.
inline bool waits(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  const std::string& name = op.schema().name();
  if (takes_indices(name)) {
    const std::vector<Tensor> indices = tensors_in(arguments[1]);
    const bool fills = name != "aten::index" && indices.size() == 1 && arguments[2].toTensor().is_cpu();
    return std::any_of(indices.begin(), indices.end(), [&](const Tensor& index) {
      return index.is_cpu() || (index.scalar_type() == c10::kBool && !fills);
    });
  }
  if (name == "aten::repeat_interleave") return arguments[1].isNone();  // its output_size
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = device_of(schema.name(), arguments);
  if (waits(op, arguments)) sync(schema.name());

  // Each argument's tensor, and the one that the CPU kernel gets. A graph keeps a CPU scalar's value of the moment.
  std::vector<std::pair<Tensor, Tensor>> twins;
  auto lend = [&](const Tensor& tensor) {
    const bool must_freeze = capturing && tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return twins.emplace_back(tensor, must_freeze ? tensor.clone() : on_host(tensor)).second;
  };
  torch::jit::Stack lent;
  for (const IValue& each : arguments) lent.push_back(each.isDevice() ? c10::Device(c10::kCPU) : map_tensors(each, lend));

  auto compute = [op, lent] {
    torch::jit::Stack results = lent;
    op.redispatchBoxed(kCpu, &results);
    return results;
  };
  const torch::jit::Stack results = compute();

  // A result is one of the arguments, which the kernel may have resized, or new memory on the device.
  auto bring_back = [&](const Tensor& result) {
    for (const auto& [tensor, twin] : twins)
      if (twin.is_same(result)) return tensor.sizes() == twin.sizes() ? tensor : resize(tensor, twin.sizes(), {});
    return empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
  };
  std::vector<Tensor> outputs;
  for (const IValue& each : results) {
    stack->push_back(map_tensors(each, bring_back));
    for (const Tensor& output : tensors_in(stack->back())) outputs.push_back(on_host(output));
  }
  auto deliver = [outputs](const torch::jit::Stack& results) {
    const std::vector<Tensor> values = tensors_in(results);
    for (size_t at = 0; at < outputs.size(); at++)
      if (outputs[at].const_data_ptr() != values[at].const_data_ptr()) outputs[at].copy_(values[at]);
  };
  deliver(results);
  capture(device.index(), [=] { deliver(compute()); });
}

}  // namespace fake

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fake::run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", fake::empty);
  library.impl("empty_strided", fake::empty_strided);
  library.impl("resize_", fake::resize);
  library.impl("copy_", fake::copy);
  library.impl("_local_scalar_dense", fake::item);
  library.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  // These touch no element.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}
