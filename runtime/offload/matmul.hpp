// A prepared matmul whose experts are in host memory: it reads the ids, divides the experts between GPU and CPU, and
// runs both parts at once.
#pragma once

#include <quantjit/host_experts.h>

#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "runtime/offload/gpu_part.hpp"

namespace qj::offload {

class Matmul final : public Kernel {
 public:
  /// Throws QJ_UNSUPPORTED, saying why, if a request's experts cannot be in host memory.
  static std::vector<std::unique_ptr<Kernel>> prepare(const std::shared_ptr<Station>& station,
                                                      std::span<const Request> requests);

  /// `cpu` is null if the share is off.
  Matmul(std::shared_ptr<Station> station, const Problem& problem, GpuCode gpu, std::unique_ptr<const Kernel> cpu);

  qj_host_experts_report run(const qj_matmul_args& args, CUstream stream) const;

  [[nodiscard]] std::size_t packed_bytes() const override { return problem_.weight_bytes(); }
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    return sum_bytes(problem_, max_tokens) + gpu_.batch->workspace_bytes(max_tokens);
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override { return gpu_.batch->plan(tokens); }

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
  Problem problem_;
  GpuCode gpu_;
  std::unique_ptr<const Kernel> cpu_;
  int batch_experts_;
  /// By whether the weights are pinned, whether x has a row for each slot, and the bits in the token count. The
  /// station's turn guards them.
  mutable std::map<std::tuple<bool, bool, int>, std::shared_ptr<Balance>> balances_;
};

}  // namespace qj::offload
