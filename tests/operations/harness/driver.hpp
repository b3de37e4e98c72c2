// Calls the CUDA driver, as a program that embeds the library would.
#pragma once

#include <dlfcn.h>
#include <fmt/format.h>

#include <stdexcept>

namespace qj::test {

template <class... Args>
int try_driver(const char* name, Args... args) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = dlsym(library, name);
  return function == nullptr ? -1 : reinterpret_cast<int (*)(Args...)>(function)(args...);
}

template <class... Args>
void driver(const char* name, Args... args) {
  if (const int status = try_driver(name, args...)) throw std::runtime_error(fmt::format("{} gave {}", name, status));
}

}  // namespace qj::test
