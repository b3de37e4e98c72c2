#include "runtime/api/boundary.hpp"

#include <cxxabi.h>

#include <array>
#include <new>
#include <stdexcept>
#include <string_view>
#include <system_error>

#include "runtime/error.hpp"

namespace qj::api {
namespace {

/// Room for a compiler's first errors. It needs no allocation and no destructor, so it works out of memory and at exit.
thread_local std::array<char, 4096> last_error{};

qj_status record(qj_status status, std::string_view message) {
  last_error.at(message.copy(last_error.data(), last_error.size() - 1)) = '\0';
  return status;
}

}  // namespace

qj_status record_failure() {
  try {
    throw;
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being cancelled, and glibc aborts if that is stopped
  } catch (const Error& error) {
    return record(error.status(), error.what());
  } catch (const std::invalid_argument& error) {
    return record(QJ_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return record(QJ_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::system_error& error) {
    return record(QJ_IO_ERROR, error.what());
  } catch (const std::exception& error) {
    return record(QJ_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(QJ_INTERNAL_ERROR, "an exception of unknown type was thrown");
  }
}

void reject(fmt::string_view message, fmt::format_args values) {
  throw std::invalid_argument(fmt::vformat(message, values));
}

}  // namespace qj::api

const char* qj_last_error() { return qj::api::last_error.data(); }

const char* qj_version() { return QUANTJIT_VERSION; }
