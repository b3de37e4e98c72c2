// Runs kernels on poisoned memory, and judges their results against the reference.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <quantjit/quantjit.hpp>
#include <span>
#include <string>
#include <vector>

#include "tools/workload/cases.hpp"
#include "tools/workload/reference.hpp"

namespace qj::tools {

struct Verdict {
  double nmse = 0;      // the squared error over the squared expected values
  double limit = 0;     // 0 where the result must be exact
  std::string fault{};  // empty if the kernel passed
};

/// Runs the cases of one projection on a device.
class Verifier {
 public:
  /// `rows` are as for a Reference.
  Verifier(quantjit::Device device, const Group& group, const std::vector<std::span<const std::byte>>& rows);

  Verdict verify(const Case& one);

 private:
  Verdict verify_matmul(const Case& one);
  /// Runs it on the sample tokens from `first` on, and adds to the errors of each output.
  void launch_matmul(const Case& one, std::int64_t first, std::vector<Reference::Errors>& errors);
  Verdict verify_dequantize(const Case& one, const std::vector<std::int32_t>& chosen_rows);
  Verdict verify_quantize(const Case& one);
  Verdict verify_round_trip(const Case& one);
  [[nodiscard]] const std::vector<std::byte>& tokens(qj_type type);
  [[nodiscard]] const std::vector<quantjit::Buffer>& weights(const Case& one) const;

  quantjit::Device device_;
  const Group& group_;
  std::vector<Reference> references_;       // one for each output
  std::vector<quantjit::Buffer> unpacked_;  // each of the projection's matrices
  std::vector<quantjit::Buffer> packed_;
  std::map<qj_type, std::vector<std::byte>> tokens_;
};

}  // namespace qj::tools
