// What the API asks of a kind of processor. The API checks all arguments first, so backends trust theirs.
#pragma once

#include <quantjit/quantjit.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "codegen/problem.hpp"
#include "runtime/recipe.hpp"
#include "runtime/settings.hpp"

namespace qj {

/// A problem, and what the user asks of its planner.
struct Request {
  Problem problem;
  std::string plan{};  // empty, or words that every plan must have
  Preferences preferences{};
  PrefillRules prefill{};

  bool operator==(const Request&) const = default;
};

/// A prepared problem. Only the calls for its operation are made, with strides filled in and some work to do.
class Kernel {
 public:
  virtual ~Kernel() = default;

  /// Of the first weight, with all its experts.
  [[nodiscard]] virtual std::size_t packed_bytes() const = 0;
  /// Never falls as `max_tokens` grows. The API checks each launch against it, so it takes a few nanoseconds.
  [[nodiscard]] virtual std::size_t workspace_bytes(std::int64_t max_tokens) const = 0;
  [[nodiscard]] virtual const std::string& plan(std::int64_t tokens) const = 0;

  /// The least workspace in which matmul() takes this many tokens at once. It never falls either.
  [[nodiscard]] virtual std::size_t least_workspace_bytes(std::int64_t tokens) const { return workspace_bytes(tokens); }
  /// Whether matmul() takes these arguments. If not, the API gives it fewer tokens at a time.
  [[nodiscard]] virtual bool fits(const qj_matmul_args& args) const {
    return args.workspace_bytes >= least_workspace_bytes(args.tokens);
  }
  /// The end of the trace's line for these arguments: a colon and their plan, after anything else worth saying.
  [[nodiscard]] virtual std::string explain(const qj_matmul_args& args) const { return ": " + plan(args.tokens); }

  virtual void matmul(const qj_matmul_args& args, qj_stream stream) const = 0;
  /// CPU only.
  virtual void matmul_slice(const qj_matmul_args& args, int stage, int slice, int slices) const = 0;
  /// Packs or unpacks, as the problem says. `scales` are the unpacked side's, if it keeps them apart.
  virtual void convert(const void* from, void* to, void* scales, qj_stream stream) const = 0;
  virtual void dequantize(const qj_dequantize_args& args, qj_stream stream) const = 0;
  virtual void quantize(const qj_quantize_args& args, qj_stream stream) const = 0;
};

struct DeviceInfo {
  std::string name;
  std::string model;
  std::string target;
  bool is_gpu = false;
  int processors = 0;
  std::uint64_t cache_bytes = 0;
  std::uint64_t memory_bytes = 0;
  std::string card_class{};
};

/// Outlives its kernels: the API's kernel handles share it.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual std::vector<std::unique_ptr<Kernel>> prepare(std::span<const Request> requests) = 0;
  /// A kernel with no code, which only tells its sizes.
  [[nodiscard]] virtual std::unique_ptr<const Kernel> outline(const Request& request) const = 0;
  /// Best first, whatever plan the request names.
  [[nodiscard]] virtual std::vector<std::string> plans(const Request& request, std::int64_t tokens) const = 0;
  [[nodiscard]] virtual qj_verdict verdict(const std::string& /*family*/) const { return QJ_NO_CHECK; }
  /// Only of a family that has a check.
  virtual void record_verdict(const std::string& /*family*/, bool /*passed*/) {}

  [[nodiscard]] virtual std::uint64_t free_bytes() const = 0;
  [[nodiscard]] virtual void* alloc(std::size_t bytes) = 0;
  virtual void free(void* memory) noexcept = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void sweep(const void* memory, std::size_t bytes, qj_stream stream) = 0;
  [[nodiscard]] virtual double time(const std::function<void(qj_stream)>& work) = 0;
};

/// Code for a named architecture, with no device at hand.
class Toolchain {
 public:
  virtual ~Toolchain() = default;

  /// Every kernel that preparing the request loads on any device of the architecture.
  [[nodiscard]] virtual std::vector<Recipe> recipes(const Request& request) = 0;
  /// Best first on a typical device, then those that only other devices of the architecture have.
  [[nodiscard]] virtual std::vector<std::string> plans(const Request& request, std::int64_t tokens) const = 0;
  [[nodiscard]] virtual std::string emit(const Request& request, std::int64_t tokens, qj_code_form form) = 0;
  /// Empty if a gated matmul is one kernel.
  [[nodiscard]] virtual std::string why_not_fused(const Problem& /*problem*/) const { return {}; }
};

}  // namespace qj
