// Exports a kernel to the runtime. It follows the kernel's source, with GQ_ENTRY set to its name.
#pragma once

#include "interface.h"

// The linker defines these at the two ends of the library, around the kernel's constant tables.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emulator {

template <int... Indices>
struct Sequence {};

template <class Function>
struct Entry;

template <class... Parameters>
struct Entry<void(Parameters...)> {
  static constexpr u32 COUNT = sizeof...(Parameters);
  static constexpr u32 SIZES[] = {sizeof(Parameters)..., 0};

  template <int... Indices>
  __attribute__((no_sanitize("thread", "undefined"))) static void unpack(void* const* arguments,
                                                                         Sequence<Indices...>) {
    GQ_ENTRY(*static_cast<const Parameters*>(arguments[Indices])...);
  }

  static void call(void* const* arguments) {
    unpack(arguments, Sequence<__integer_pack(int(COUNT))...>{});
  }
};

using Exported = Entry<decltype(GQ_ENTRY)>;

}  // namespace emulator

extern "C" const emulator::Kernel gq_kernel = {emulator::Exported::call, __ehdr_start, _end,
                                               emulator::Exported::COUNT,
                                               emulator::Exported::SIZES};
