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
  static constexpr int kMostConversions = kMostSides + 1;  // all tiles share one

  /// What writes one form of the activations.
  struct Conversion {
    std::string name;
    Entry entry;
    Steps steps;

    /// Tiles read the records of 16 tokens at a time, so an expert's must lie together, and some must follow the last.
    /// Those also keep the steps of 512 tokens from falling into the same sets of a cache.
    [[nodiscard]] bool is_by_slot() const { return steps.bf16; }
    [[nodiscard]] std::int64_t records(std::int64_t inputs, std::int64_t slots) const {
      return is_by_slot() ? slots + 16 : inputs;
    }
  };

  /// What multiplies by one weight.
  struct Side {
    Storage storage;
    Variants<std::size_t> conversion;
    Variants<Entry> multiply;
  };

  /// Offsets into the workspace.
  struct Layout {
    std::array<std::size_t, kMostConversions> records;  // of each conversion
    std::size_t starts, places, sources, slots, end;
  };

  class Launch;

  /// Of the first weight of `own`, with the plans of the last output.
  void add_side(const Problem& own, const Isa& isa, const Preferences& preferences, const FindEntry& find);
  [[nodiscard]] Layout layout(std::int64_t tokens) const;

  Problem problem_;
  Variants<std::string> plan_lines_;
  std::vector<Shape> shapes_;  // of each output
  std::vector<Side> sides_;    // gate and up, or one for each output
  std::vector<Conversion> conversions_;
  Entry epilogue_;
  Entry combine_;
};

}  // namespace qj::host
