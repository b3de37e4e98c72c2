#include "gpu/buffers.hpp"

#include <mutex>
#include <tuple>
#include <type_traits>

#include "gpu/card.hpp"

namespace qj::llama {
namespace {

// All of a kind have the same functions.
ggml_backend_buffer_i stock_buffer;
ggml_backend_i stock_backend;

constexpr std::int32_t kPlacedHere = 0x716a;  // in the parameters of a tensor that has no operation to use them

ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  if (tensor->op == GGML_OP_NONE && tensor->view_src == nullptr && has_kernels(tensor)) {
    tensor->op_params[0] = kPlacedHere;
    tensor->extra = nullptr;
  }
  return stock_buffer.init_tensor(buffer, tensor);
}

/// A weight that is read is packed again by the next graph. One that is written is no constant, and is given up.
template <class Tensor>
void reveal(Tensor* tensor) {
  ggml_tensor* weight = owner_of(tensor);
  Card* card = is_guarded(weight) ? Card::packer_of(weight) : nullptr;
  if (card == nullptr) return;
  const ggml_status status = guarded([&] {
    const Card::Lock lock(*card);
    if constexpr (std::is_const_v<Tensor>)
      card->unpack(weight);
    else
      card->leave_to_ggml(weight);
    return GGML_STATUS_SUCCESS;
  });
  // These calls have no way to fail, and going on would give wrong bytes.
  if (status != GGML_STATUS_SUCCESS) GGML_ABORT("quantjit could not unpack %s", weight->name);
}

/// Reveals every tensor among the arguments. A function that takes arrays of them ends with their length.
template <const auto& kStock, auto kFunction, class... Parameters>
auto revealing(Parameters... arguments) {
  const auto visit = [&]<class Argument>(Argument argument) {
    if constexpr (std::is_convertible_v<Argument, const ggml_tensor*>) reveal(argument);
    if constexpr (std::is_convertible_v<Argument, const ggml_tensor* const*>)
      for (auto* tensor : std::span(argument, std::get<sizeof...(Parameters) - 1>(std::tuple(arguments...))))
        reveal(tensor);
  };
  (visit(arguments), ...);
  return (kStock.*kFunction)(arguments...);
}

template <const auto& kStock, auto... kFunctions>
void wrap(auto& functions) {
  const auto wrap_one = [&]<auto kFunction, class Result, class... Parameters>(Result (*&function)(Parameters...)) {
    if (function != nullptr) function = revealing<kStock, kFunction, Parameters...>;
  };
  (wrap_one.template operator()<kFunctions>(functions.*kFunctions), ...);
}

template <class Functions>
void wrap_buffer(Functions& functions) {
  wrap<stock_buffer, &Functions::memset_tensor, &Functions::set_tensor, &Functions::get_tensor,
       &Functions::set_tensor_2d, &Functions::get_tensor_2d, &Functions::cpy_tensor>(functions);
  if constexpr (requires { functions.set_tensor_n; })
    wrap<stock_buffer, &Functions::set_tensor_n, &Functions::get_tensor_n, &Functions::cpy_tensor_n>(functions);
}

}  // namespace

void guard_buffer(ggml_backend_buffer& buffer) {
  static std::once_flag once;
  std::call_once(once, [&] { stock_buffer = buffer.iface; });
  wrap_buffer(buffer.iface);
  buffer.iface.init_tensor = init_tensor;
}

void guard_copies(ggml_backend_i& functions) {
  static std::once_flag once;
  std::call_once(once, [&] { stock_backend = functions; });
  using Functions = ggml_backend_i;
  wrap<stock_backend, &Functions::set_tensor_async, &Functions::get_tensor_async, &Functions::set_tensor_2d_async,
       &Functions::get_tensor_2d_async, &Functions::cpy_tensor_async>(functions);
}

bool is_guarded(const ggml_tensor* tensor) {
  return tensor->buffer != nullptr && tensor->buffer->iface.init_tensor == init_tensor && tensor->op == GGML_OP_NONE &&
         tensor->op_params[0] == kPlacedHere;
}

}  // namespace qj::llama
