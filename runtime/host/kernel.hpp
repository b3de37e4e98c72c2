// A prepared problem on the CPU: which programs it needs, and how a launch is cut into slices for them.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "codegen/host/program.hpp"
#include "codegen/host/steps.hpp"
#include "runtime/backend.hpp"
#include "runtime/host/thread_pool.hpp"

namespace qj::host {

/// All that its kernel runs.
std::vector<Program> programs(const Request& request, const Isa& isa);

class HostKernel final : public Kernel {
 public:
  /// `find` gives the loaded code of one of the request's programs.
  HostKernel(const Request& request, const Isa& isa, const ThreadPool& pool,
             const std::function<Entry(const Program&)>& find);

  [[nodiscard]] std::size_t packed_bytes() const override { return problem_.n * problem_.row_bytes(); }
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override;
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override { return variant(tokens).text; }

  void matmul(const qj_matmul_args& args, qj_stream stream) const override;
  void matmul_slice(const qj_matmul_args& args, int stage, int slice, int slices) const override;
  void convert(const void* from, void* to, qj_stream stream) const override;
  void dequantize(const qj_dequantize_args& args, qj_stream stream) const override;

 private:
  struct Variant {
    Plan plan{};
    std::string text;
    Entry entry = nullptr;
  };

  [[nodiscard]] const Variant& variant(std::int64_t tokens) const { return variants_[tokens > few_tokens_ ? 1 : 0]; }
  void multiply(const Launch& launch, int slice, int slices) const;

  Problem problem_;
  const ThreadPool& pool_;
  int few_tokens_;
  std::size_t token_bytes_ = 0;  // of the workspace
  Entry activations_ = nullptr;
  Entry dequantize_ = nullptr;
  std::array<Variant, 2> variants_;  // for few tokens, and for many
};

/// How many slices to cut a job into, if it reads or writes `bytes`.
int slices_for(const ThreadPool& pool, std::int64_t bytes);

/// The part of [0, count) that falls to a slice.
struct Share {
  Share(std::int64_t count, int slice, int slices);

  std::int64_t first;
  std::int64_t end;
};

}  // namespace qj::host
