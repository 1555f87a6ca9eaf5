// Cooperative fibers: one for each simulated thread.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(GQ_PORTABLE_FIBERS)

// swapcontext makes a system call, which costs thirty times as much as this.
extern "C" void gq_switch_stack(void** saved, void* next);
asm(R"(
  .pushsection .text
  .local gq_switch_stack
  .type gq_switch_stack, @function
gq_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

class Fiber {
 public:
  // `body` must never return.
  void prepare(char* stack, size_t bytes, void (*body)()) {
    constexpr int SAVED_REGISTERS = 6;
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;  // ends a backtrace, and aligns the stack as a call would
    top[-2] = reinterpret_cast<void*>(body);
    stack_pointer = top - 2 - SAVED_REGISTERS;
  }

  void switch_to(Fiber& next) { gq_switch_stack(&stack_pointer, next.stack_pointer); }

 private:
  void* stack_pointer = nullptr;
};

}  // namespace emulator

#else

#include <ucontext.h>

namespace emulator {

class Fiber {
 public:
  void prepare(char* stack, size_t bytes, void (*body)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    context.uc_link = nullptr;
    makecontext(&context, body, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }

 private:
  ucontext_t context;
};

}  // namespace emulator

#endif
