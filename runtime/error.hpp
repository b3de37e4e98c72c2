// The exception that carries a status to the C boundary, where std::invalid_argument is QJ_INVALID_ARGUMENT too.
#pragma once

#include <quantjit/quantjit.h>

#include <stdexcept>
#include <string>

namespace qj {

class Error : public std::runtime_error {
 public:
  Error(qj_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] qj_status status() const { return status_; }

 private:
  qj_status status_;
};

}  // namespace qj
