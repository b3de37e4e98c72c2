// The device under test, its memory and streams, and the kernels prepared on it. docs/testing.md lists the variables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <quantjit/quantjit.hpp>
#include <span>
#include <string>
#include <vector>

#include "operations/harness/numbers.hpp"

namespace qj::test {

using quantjit::Problem;
using Bytes = std::vector<std::byte>;

/// If the device is absent or has no kernels, the program ends as skipped.
const quantjit::Device& device();
/// In emulation, all the cards that share the run. Otherwise the device alone.
const std::vector<quantjit::Device>& cards();
/// The device's place among them.
std::size_t my_card();
bool on_gpu();
bool is_emulated();
bool is_full();
/// By QUANTJIT_TEST_ONLY.
bool is_narrowed();
std::uint64_t base_seed();

/// Emulation compiles and runs so slowly that it takes a thinner selection.
template <class T>
T by_effort(T emulated, T usual, T full) {
  return is_full() ? full : is_emulated() ? emulated : usual;
}

/// Device memory with nothing to spare. On the CPU, as in emulation, a page that may not be touched follows it.
class Memory {
 public:
  Memory() = default;
  explicit Memory(std::size_t bytes);
  Memory(std::size_t bytes, std::byte value) : Memory(bytes) { fill(value); }
  explicit Memory(std::span<const std::byte> bytes) : Memory(bytes.size()) { write(bytes); }

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  void write(std::span<const std::byte> bytes) const;
  /// Writes `pattern` over and over, to the end.
  void repeat(std::span<const std::byte> pattern) const;
  void fill(std::byte value) const;
  [[nodiscard]] Bytes read() const;

 private:
  std::shared_ptr<std::byte> data_;
  std::size_t size_ = 0;
};

/// Memory of this size starts on QJ_ALIGNMENT, though it ends at a page.
constexpr std::size_t aligned_size(std::size_t bytes) {
  return (bytes + QJ_ALIGNMENT - 1) / QJ_ALIGNMENT * QJ_ALIGNMENT;
}

/// A stream of the caller's own. On the CPU there is none, and work is done at once.
class Stream {
 public:
  Stream();

  [[nodiscard]] qj_stream get() const { return stream_.get(); }
  void wait() const;
  /// Captures `work` in a graph, whose kernels follow one another as closely as they can. The result replays and waits.
  [[nodiscard]] std::function<void()> capture(const std::function<void()>& work) const;

 private:
  std::shared_ptr<void> stream_;
};

struct Prepared {
  Problem problem;
  quantjit::Kernel kernel;
  quantjit::Kernel packer;       // if the problem reads packed weights
  quantjit::Kernel up_packer{};  // the same, unless the formats are mixed
};

/// Packs all of a matmul's weight, or of its second one.
Problem packing_of(const Problem& problem, bool up = false);

/// Prepares all in one call, so that they compile in parallel. Leaves out those that QUANTJIT_TEST_ONLY excludes.
std::vector<Prepared> prepare(const std::vector<Problem>& problems);

/// "matmul Q4_K 256x33 packed f32->f16", then words such as "swiglu fused experts=8x2 combine", and the plan if one is
/// forced.
std::string describe(const Problem& problem);

qj_format format_id(const std::string& name);

}  // namespace qj::test
