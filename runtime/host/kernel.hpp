// A prepared problem on the CPU, and the programs that it needs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/host/matmul.hpp"

namespace qj::host {

/// All that its kernel runs.
std::vector<Program> programs(const Request& request, const Isa& isa);

class HostKernel final : public Kernel {
 public:
  HostKernel(const Request& request, const Isa& isa, const ThreadPool& pool, const FindEntry& find);

  [[nodiscard]] std::size_t packed_bytes() const override {
    return problem_.format != nullptr ? Storage(problem_).packed_bytes() : 0;
  }
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    return matmul_ ? matmul_->workspace_bytes(max_tokens) : 0;
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override { return matmul_->plan(tokens); }

  void matmul(const qj_matmul_args& args, qj_stream /*stream*/) const override { matmul_->run(args, pool_); }
  void matmul_slice(const qj_matmul_args& args, int stage, int slice, int slices) const override {
    matmul_->run_slice(args, stage, slice, slices);
  }
  void convert(const void* from, void* to, void* scales, qj_stream stream) const override;
  void dequantize(const qj_dequantize_args& args, qj_stream stream) const override;
  void quantize(const qj_quantize_args& args, qj_stream stream) const override;

 private:
  Problem problem_;
  const ThreadPool& pool_;
  std::unique_ptr<const Matmul> matmul_;
  Entry entry_ = nullptr;  // to quantize or dequantize
};

}  // namespace qj::host
