// A prepared matmul whose experts are in host memory: it reads the ids, divides the experts between GPU and CPU, and
// runs both parts at once.
#pragma once

#include <quantjit/host_experts.h>

#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "runtime/cuda/elementwise.hpp"
#include "runtime/offload/gpu_part.hpp"

namespace qj::offload {

class Matmul final : public Kernel {
 public:
  /// Throws QJ_UNSUPPORTED, saying why, if a request's experts cannot be in host memory.
  static std::vector<std::unique_ptr<Kernel>> prepare(const std::shared_ptr<Station>& station,
                                                      std::span<const Request> requests);

  Matmul(std::shared_ptr<Station> station, Code code) : station_(std::move(station)), code_(std::move(code)) {}

  [[nodiscard]] const Code& code() const { return code_; }
  [[nodiscard]] const Station& station() const { return *station_; }
  /// The last of the steps is this matmul's.
  qj_host_experts_report run(Steps steps, CUstream stream) const;

  [[nodiscard]] std::size_t packed_bytes() const override { return code_.problem.weight_bytes(); }
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    return (code_.problem.combine ? cuda::sum_bytes(code_.problem, max_tokens) : 0) +
           code_.batch->workspace_bytes(max_tokens);
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override { return code_.batch->plan(tokens); }

  // The ordinary launches promise not to synchronize.
  [[nodiscard]] bool fits(const qj_matmul_args& /*args*/) const override { refuse(); }
  void matmul(const qj_matmul_args& /*args*/, qj_stream /*stream*/) const override { refuse(); }
  void matmul_slice(const qj_matmul_args& /*args*/, int /*stage*/, int /*slice*/, int /*slices*/) const override {
    refuse();
  }
  void convert(const void* /*from*/, void* /*to*/, void* /*scales*/, qj_stream /*stream*/) const override { refuse(); }
  void dequantize(const qj_dequantize_args& /*args*/, qj_stream /*stream*/) const override { refuse(); }
  void quantize(const qj_quantize_args& /*args*/, qj_stream /*stream*/) const override { refuse(); }

 private:
  class Call;

  [[noreturn]] static void refuse();

  std::shared_ptr<Station> station_;
  Code code_;
  /// For like calls: by whether the weights are pinned, whether x has a row for each slot, an expert's bytes in all
  /// steps, and the bits in the token count. The station's turn guards them.
  mutable std::map<std::tuple<bool, bool, std::size_t, int>, std::shared_ptr<Balance>> balances_;
};

}  // namespace qj::offload
