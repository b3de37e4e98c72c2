// A matmul on the CPU, of any kind: its programs, its workspace and its three stages.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "codegen/host/program.hpp"
#include "runtime/backend.hpp"
#include "runtime/host/schedule.hpp"
#include "runtime/host/storage.hpp"

namespace qj::host {

/// Gives a program's loaded code.
using FindEntry = std::function<Entry(const Program&)>;

class Matmul {
 public:
  Matmul(const Request& request, const Isa& isa, const FindEntry& find);

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const;
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const;

  void run(const qj_matmul_args& args, const ThreadPool& pool) const;
  void run_slice(const qj_matmul_args& args, int stage, int slice, int slices) const;

 private:
  static constexpr int kMostSides = 1 + QJ_MAX_SIBLINGS;

  /// What writes one form of the activations.
  struct Conversion {
    std::string name;
    Entry entry;
    std::int64_t input_bytes;  // of records, for a row of x
  };

  /// What multiplies by one weight.
  struct Side {
    Storage storage;
    std::size_t conversion;
    std::array<Entry, 2> multiply;  // for each variant
  };

  /// Offsets into the workspace.
  struct Layout {
    std::array<std::size_t, kMostSides> records;  // of each conversion
    std::size_t starts, places, sources, slots, end;
  };

  class Launch;

  /// Of the first weight of `own`, with the plans of the last output.
  void add_side(const Problem& own, const Isa& isa, const Preferences& preferences, const FindEntry& find);
  [[nodiscard]] Layout layout(std::int64_t tokens) const;

  Problem problem_;
  std::array<std::string, 2> plan_lines_;
  std::vector<Shape> shapes_;  // of each output
  std::vector<Side> sides_;    // gate and up, or one for each output
  std::vector<Conversion> conversions_;
  Entry epilogue_;
  Entry combine_;
};

}  // namespace qj::host
