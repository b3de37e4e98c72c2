#include "machine/fibre.hpp"

#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdlib>
#include <vector>

namespace qj::emulation {
namespace {

namespace context = boost::context;

/// Stacks are kept for the next block, since mapping one costs more than most threads do.
std::vector<context::stack_context>& spare_stacks() {
  static auto& stacks = *new std::vector<context::stack_context>;  // exit handlers may still launch
  return stacks;
}

context::stack_context take_stack() {
  constexpr std::size_t kBytes = 256 << 10;
  if (spare_stacks().empty()) {
    context::stack_context stack = context::protected_fixedsize_stack(kBytes).allocate();
    static std::size_t made = 0;  // staggered, or the tops of all stacks would contend for one set of the CPU's cache
    const std::size_t stagger = made++ % 32 * 128;
    stack.sp = static_cast<char*>(stack.sp) - stagger;
    stack.size -= stagger;
    return stack;
  }
  const context::stack_context stack = spare_stacks().back();
  spare_stacks().pop_back();
  return stack;
}

context::stack_context* stack_left = nullptr;  // by the latest switch that the sanitizer was told of

/// The sanitizer says which stack that was. A fibre that was never started has no other way to know its own.
void arrive_in_sanitizer(void* fake_stack) {
  const void* bottom = nullptr;
  __sanitizer_finish_switch_fiber(fake_stack, &bottom, &stack_left->size);
  stack_left->sp = const_cast<char*>(static_cast<const char*>(bottom)) + stack_left->size;
}

}  // namespace

Fibre::~Fibre() {
  if (body_ != nullptr) spare_stacks().push_back(stack_);
}

void Fibre::start(Fibre& (*body)()) {
  body_ = body;
  stack_ = take_stack();
#ifdef __x86_64__
  void** const return_address = static_cast<void**>(stack_.sp) - 1;
  *return_address = nullptr;
  saved_ = {.stack_pointer = static_cast<void*>(return_address), .frame_pointer = nullptr, .next_instruction = enter};
#else
  saved_ = context::detail::make_fcontext(stack_.sp, stack_.size, enter);
#endif
}

#ifdef __x86_64__
void Fibre::enter() { current->run(); }
#else
void Fibre::enter(context::detail::transfer_t previous) {
  save(previous);
  current->run();
}
#endif

void Fibre::run() {
  if (sanitizing()) arrive_in_sanitizer(nullptr);
  Fibre& next = body_();
  if (sanitizing()) switch_in_sanitizer(next, true);
  jump_to(next);
  std::abort();
}

void Fibre::switch_in_sanitizer(Fibre& next, bool for_good) {
  void* fake_stack = nullptr;
  stack_left = &stack_;
  __sanitizer_start_switch_fiber(for_good ? nullptr : &fake_stack,
                                 static_cast<char*>(next.stack_.sp) - next.stack_.size, next.stack_.size);
  jump_to(next);
  arrive_in_sanitizer(fake_stack);
}

}  // namespace qj::emulation
