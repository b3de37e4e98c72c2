// Stacks that take turns on one thread of the host.
#pragma once

#include <boost/context/stack_context.hpp>
#include <cstddef>

#include "machine/sanitizer.hpp"

#ifndef __x86_64__
#include <boost/context/detail/fcontext.hpp>
#endif

namespace qj::emulation {

class Fibre {
 public:
  /// Until `start`, it stands for the stack of whoever switches from it.
  Fibre() = default;
  Fibre(const Fibre&) = delete;
  Fibre& operator=(const Fibre&) = delete;
  ~Fibre();

  /// Gives it a stack. The first switch to it calls `body`, which returns the fibre to go on with when it is done.
  void start(Fibre& (*body)());

  /// From the fibre that is running. Returns when another switches back.
  [[gnu::always_inline]] void switch_to(Fibre& next) {
    if (sanitizing()) [[unlikely]]
      switch_in_sanitizer(next, false);
    else
      jump_to(next);
  }

 private:
#ifdef __x86_64__
  struct Registers {
    void* stack_pointer;
    void* frame_pointer;
    void (*next_instruction)();
  };
  [[noreturn]] static void enter();

  /// Boost's is a call that never returns, after which the CPU mispredicts every return. A shuffle is little else.
  [[gnu::always_inline]] void jump_to(Fibre& next) {
    Registers* from = &saved_;
    const Registers* to = &next.saved_;
    current = &next;
    asm volatile(
        "lea 1f(%%rip), %%rax\n"
        "mov %%rsp, (%0)\n mov %%rbp, 8(%0)\n mov %%rax, 16(%0)\n"
        "mov (%1), %%rsp\n mov 8(%1), %%rbp\n jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
          "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
          "cc", "memory");
  }
#else
  using Registers = boost::context::detail::fcontext_t;
  [[noreturn]] static void enter(boost::context::detail::transfer_t previous);

  static void save(boost::context::detail::transfer_t previous) {
    static_cast<Fibre*>(previous.data)->saved_ = previous.fctx;
  }
  void jump_to(Fibre& next) {
    current = &next;
    save(boost::context::detail::jump_fcontext(next.saved_, this));
  }
#endif

  [[noreturn]] void run();
  void switch_in_sanitizer(Fibre& next, bool for_good);

  static inline Fibre* current = nullptr;

  Registers saved_{};
  Fibre& (*body_)() = nullptr;
  boost::context::stack_context stack_;
};

}  // namespace qj::emulation
