// A Fiber is a stack that can be suspended and resumed. On x86-64 the switch is written in
// assembly, because the portable swapcontext makes a system call each time.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__ELF__) && !defined(SIMT_PORTABLE_FIBERS)

extern "C" void simt_switch_stacks(void** save, void* resume);
asm(R"(
  .text
  .type simt_switch_stacks, @function
simt_switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  pop %rax
  jmp *%rax
)");

struct Fiber {
  void* top;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;  // six registers, entry, alignment
    frame[6] = reinterpret_cast<void*>(entry);
    top = frame;
  }
  void switch_to(Fiber& other) { simt_switch_stacks(&top, other.top); }
};

#else

#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, entry, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
