// The calls that g++'s sanitizers plant in a kernel. Their own libraries are not linked.
#pragma once

#include "memory.h"

#define GQ_CALLER __builtin_return_address(0)
#define GQ_ACCESS_HOOKS(BYTES)                                                         \
  void __tsan_read##BYTES(void* at) { emulator::access<false, BYTES>(at, GQ_CALLER); } \
  void __tsan_write##BYTES(void* at) { emulator::access<true, BYTES>(at, GQ_CALLER); }

extern "C" {

GQ_ACCESS_HOOKS(1)
GQ_ACCESS_HOOKS(2)
GQ_ACCESS_HOOKS(4)
GQ_ACCESS_HOOKS(8)
GQ_ACCESS_HOOKS(16)

void __tsan_read_range(void* at, size_t bytes) {
  emulator::access_range<false>(at, bytes, GQ_CALLER);
}
void __tsan_write_range(void* at, size_t bytes) {
  emulator::access_range<true>(at, bytes, GQ_CALLER);
}
void __tsan_init() {}

// What C++ leaves undefined, a GPU and a CPU may well do differently.
void __ubsan_handle_out_of_bounds_abort(void*, intptr_t index) {
  emulator::fail("out of bounds: index %td of an array", index);
}

void __ubsan_handle_divrem_overflow_abort() { emulator::fail("integer division by zero"); }

void __ubsan_handle_shift_out_of_bounds_abort() {
  emulator::fail("shift by a negative count, or by the width of the type or more");
}

void __ubsan_handle_float_cast_overflow_abort() {
  emulator::fail("cast of a float that does not fit the integer type");
}

}  // extern "C"

#undef GQ_ACCESS_HOOKS
#undef GQ_CALLER
