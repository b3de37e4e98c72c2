// The subcommands. Each prints its results to stdout and all else to stderr, and throws when it fails.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/session.hpp"
#include "tools/workload/selection.hpp"

namespace qj::tools {

struct BenchOptions {
  Selection selection;
  DeviceOptions device;
  std::vector<std::string> prewarm;  // targets to compile for, in place of running
  bool block = false;
  std::optional<qj_type> hidden_type;  // between a block's matmuls
  bool between = false;
  bool host_cost = false;
  bool host_experts = false;
  bool two_calls = false;
  std::optional<double> cpu_share;  // with host_experts, in place of auto
  bool csv = false;
};
void bench(const BenchOptions& options);
void bench_host_experts(const BenchOptions& options);

struct CheckOptions {
  Selection selection;
  DeviceOptions device;
  std::vector<std::string> prewarm;
  int time_limit = 60;  // seconds, for each case of a family that has run on no card
  bool verbose = false;
  bool csv = false;
};
void check(const CheckOptions& options);

struct PrewarmOptions {
  Selection selection;
  std::vector<std::string> targets;
  int threads = 0;
  bool check_only = false;
  bool json = false;
};
void prewarm(const PrewarmOptions& options);

struct RunOptions {
  std::string model;
  std::vector<std::string> tensors;  // siblings, if there are several
  std::string up;                    // these three are empty if not given
  std::string experts;
  std::string slot_weights;
  std::string input;
  std::vector<std::string> outputs;  // one for each tensor
  std::string input_scales;          // these two are empty unless the files hold MXFP8
  std::vector<std::string> output_scales;
  std::optional<qj_type> input_type;
  std::optional<qj_type> output_type;
  ScaleLayouts scale_layouts;
  Form form;  // its gating; the rest follows from the files
  std::optional<qj_clamp> clamp;
  bool bias = false;
  DeviceOptions device;
  qj_layout layout = QJ_PACKED;
};
void run(const RunOptions& options);

struct QuantizeOptions {
  std::string input;
  std::string output;
  std::string output_scales;
  qj_scale_layout scale_layout = QJ_SCALES_LINEAR;
  DeviceOptions device;
};
void quantize(const QuantizeOptions& options);

struct EmitOptions {
  std::optional<qj_format> format;  // which quantize does without
  Shape shape;
  Form form;
  std::vector<Sibling> siblings;
  qj_operation operation = QJ_MATMUL;
  qj_layout layout = QJ_PACKED;
  std::optional<qj_type> input;
  qj_type output = QJ_F32;
  qj_scale_layout scale_layout = QJ_SCALES_LINEAR;
  std::int64_t tokens = 1;
  std::string plan;
  std::string target;
  qj_code_form code = QJ_SOURCE;  // which on a CPU is LLVM IR
};
void emit(const EmitOptions& options);

struct InfoOptions {
  std::string model;          // empty to describe this machine
  std::int64_t tokens = 512;  // llama.cpp's default batch
  bool json = false;
};
void info(const InfoOptions& options);

struct CacheOptions {
  qj_cache_action action = QJ_CACHE_LIST;
  std::string archive;
  std::int64_t keep_bytes = -1;
  bool json = false;
};
void cache(const CacheOptions& options);

void sample(const std::string& path);

}  // namespace qj::tools
