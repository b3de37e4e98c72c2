// Where C calls C++: arguments are checked on the way in, and exceptions become a status on the way out.
#pragma once

#include <fmt/format.h>
#include <quantjit/quantjit.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace qj::api {

/// Keeps the text of the exception being handled for qj_last_error, and returns its status.
qj_status record_failure();

template <class Body>
qj_status guard(const Body& body) {
  try {
    body();
    return QJ_OK;
  } catch (...) {
    return record_failure();
  }
}

[[noreturn, gnu::cold]] void reject(fmt::string_view message, fmt::format_args values);

/// A check that passes costs its comparison: the message is only put together if it fails.
template <class... Values>
[[gnu::always_inline]] inline void require(bool condition, fmt::format_string<const Values&...> message,
                                           const Values&... values) {
  if (!condition) [[unlikely]]
    reject(message, fmt::make_format_args(values...));
}

template <class Object>
Object& given(Object* pointer, const char* name) {
  require(pointer != nullptr, "{} is NULL", name);
  return *pointer;
}

/// Clears a result first, so that a failed call leaves no stale handle in it.
template <class Value>
Value& result(Value* pointer, const char* name) {
  return given(pointer, name) = Value{};
}

inline void require_range(std::int64_t value, std::int64_t low, std::int64_t high, const char* name) {
  require(value >= low && value <= high, "{} is {}, and must be from {} to {}", name, value, low, high);
}

/// `alignment` is a power of two.
inline void require_buffer(const void* pointer, std::size_t alignment, const char* name) {
  require(pointer != nullptr, "{} is NULL", name);
  require((reinterpret_cast<std::uintptr_t>(pointer) & (alignment - 1)) == 0, "{} ({}) is not aligned to {} bytes",
          name, pointer, alignment);
}

/// Checked on construction, so that no work is done for a result that has nowhere to go.
class Sink {
 public:
  Sink(qj_sink sink, void* user) : sink_(&given(sink, "sink")), user_(user) {}
  void operator()(const std::string& bytes) const { sink_(user_, bytes.c_str(), bytes.size()); }

 private:
  qj_sink sink_;
  void* user_;
};

}  // namespace qj::api
