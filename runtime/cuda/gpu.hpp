// One opened GPU: what it is, its context, and the kernels loaded there.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "codegen/cuda/program.hpp"
#include "codegen/cuda/target.hpp"
#include "runtime/cuda/backend.hpp"
#include "runtime/cuda/compiler.hpp"
#include "runtime/cuda/driver.hpp"
#include "templates/types.cuh"

namespace qj::cuda {

/// A loaded kernel. It is valid for as long as its Gpu.
struct Function {
  CUfunction handle = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  bool awaits_previous = false;  // by itself, so that its launch may overlap the kernel before it
};

/// Neither creates a context. The info lacks a target and a class.
Hardware query_hardware(CUdevice device);
DeviceInfo query_info(CUdevice device);

class Gpu {
 public:
  /// Works in `context`, or in the device's primary context if that is null. Refuses a card that has no kernels.
  Gpu(std::shared_ptr<Library> library, CUdevice device, CUcontext context);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] Library& library() const { return *library_; }
  [[nodiscard]] const DeviceInfo& info() const { return info_; }
  [[nodiscard]] CUdevice device() const { return device_; }
  [[nodiscard]] const Architecture& architecture() const { return *choice_.code.architecture; }
  [[nodiscard]] Target target() const { return {architecture(), *choice_.card}; }
  [[nodiscard]] int processors() const { return info_.processors; }
  /// For a kernel whose blocks loop over their jobs. A few times as many as can be resident are enough.
  [[nodiscard]] int blocks_for(std::int64_t jobs) const {
    constexpr std::int64_t kBlocksPerProcessor = 32;
    return static_cast<int>(std::min(jobs, kBlocksPerProcessor * processors()));
  }

  [[nodiscard]] Recipe recipe(const Program& program) const { return compiler_.recipe(program); }

  /// Hold the result around `launch` and `encode_map`.
  [[nodiscard]] ContextScope enter() const { return ContextScope(context_); }

  /// One function for each program, from the cache or compiled in parallel. A program that this GPU has seen before
  /// costs a look-up. Safe from any thread, and while any stream is capturing.
  [[nodiscard]] std::vector<Function> load(std::span<const Program> programs) const;

 private:
  [[nodiscard]] std::vector<std::string> build(std::span<const Recipe> recipes) const;
  [[nodiscard]] CUmodule load_binary(const std::string& binary) const;
  [[nodiscard]] CUfunction load_function(const Program& program, const std::string& binary) const;

  std::shared_ptr<Library> library_;
  CUdevice device_;
  DeviceInfo info_;
  Hardware hardware_;
  Choice choice_;
  Compiler compiler_;
  CUcontext context_;
  bool holds_primary_context_;

  mutable std::mutex mutex_;
  mutable std::map<std::string, CUfunction> functions_;  // by the source's digest
  // By digest. Libraries, unlike modules, belong to no context, so they can be unloaded after it is gone.
  mutable std::map<std::string, Owned<CUlibrary>> binaries_;
};

/// `argument` is the kernel's one parameter. With `overlap`, it may start before the stream's previous kernel has
/// ended, if it is one that waits. With `paired`, blocks come in clusters of two.
void launch(const Function& function, int blocks, const void* argument, CUstream stream, bool overlap,
            bool paired = false);

/// A matrix that the copy engine reads in boxes. It and its rows start on multiples of 16 bytes.
struct Boxes {
  CUtensorMapDataType type;
  const void* first;
  std::int64_t columns;
  std::int64_t rows;
  std::int64_t row_bytes;
  int box_columns;
  int box_rows;
  CUtensorMapSwizzle swizzle;
};

gpu::TensorMap encode_map(const Boxes& matrix);
/// Describes rows of f16 to copy_box, in boxes of 64 columns x `box_rows` (at most 256) in the 128-byte swizzle.
/// `halves` is aligned to 16 bytes, and `row_stride`, which counts elements, is a multiple of 8.
gpu::TensorMap encode_map(const void* halves, std::int64_t columns, std::int64_t rows, std::int64_t row_stride,
                          int box_rows);

}  // namespace qj::cuda
