// The twins follow the pseudocode of Intel's Software Developer's Manual.
#include "x86_twins.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <sstream>

#include "runtime/host/kernel.hpp"
#include "runtime/host/loader.hpp"

namespace qj::host {
namespace {

/// One operand, of any type. A twin leaves its result in the first.
using Slot = std::array<std::uint8_t, 64>;
using Slots = std::array<Slot, 3>;

template <class Lane>
std::array<Lane, 64 / sizeof(Lane)> lanes(const Slot& slot) {
  return std::bit_cast<std::array<Lane, 64 / sizeof(Lane)>>(slot);
}

void vpdpbusd(Slots& in) {
  auto sums = lanes<std::int32_t>(in[0]);
  for (int i = 0; i < 64; ++i) sums[i / 4] += in[1][i] * static_cast<std::int8_t>(in[2][i]);
  in[0] = std::bit_cast<Slot>(sums);
}

void pshufb(Slots& in) {
  const Slot table = in[0];
  for (int i = 0; i < 64; ++i) in[0][i] = in[1][i] < 128 ? table[i / 16 * 16 + in[1][i] % 16] : 0;
}

void vpermi2w(Slots& in) {
  auto words = lanes<std::uint16_t>(in[1]);
  for (std::uint16_t& word : words) word = lanes<std::uint16_t>(in[word & 32 ? 2 : 0])[word % 32];
  in[0] = std::bit_cast<Slot>(words);
}

Slot configuration{};
std::array<std::array<Slot, 16>, 8> tiles;

/// As the CPU would fault, this ends the tests if the tile is not set up. Only whole tiles are known.
std::array<Slot, 16>& tile(const Slot& number) {
  if (configuration[0] != 1 || configuration[16 + 2 * number[0]] != 64 || configuration[48 + number[0]] != 16)
    std::abort();
  return tiles.at(number[0]);
}

Slot& memory(const Slot& address, std::int64_t offset = 0) {
  return *reinterpret_cast<Slot*>(lanes<std::byte*>(address)[0] + offset);
}

void tileload(Slots& in) {
  for (int line = 0; line < 16; ++line) tile(in[0])[line] = memory(in[1], line * lanes<std::int64_t>(in[2])[0]);
}

void tilestore(Slots& in) {
  for (int line = 0; line < 16; ++line) memory(in[1], line * lanes<std::int64_t>(in[2])[0]) = tile(in[0])[line];
}

void tdpbf16ps(Slots& in) {
  const auto flushed = [](float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value; };
  const auto widened = [&](const Slot& line) {
    std::array<float, 32> values{};
    for (int i = 0; const std::uint32_t bits : lanes<std::uint16_t>(line))
      values[i++] = flushed(std::bit_cast<float>(bits << 16));
    return values;
  };
  std::array<std::array<float, 32>, 16> right{};
  std::ranges::transform(tile(in[2]), right.begin(), widened);
  for (int m = 0; m < 16; ++m) {
    const std::array left = widened(tile(in[1])[m]);
    auto sums = lanes<float>(tile(in[0])[m]);
    for (int k = 0; k < 32; ++k)
      for (int n = 0; n < 16; ++n) sums[n] = flushed(sums[n] + left[k] * right[k / 2][2 * n + k % 2]);
    tile(in[0])[m] = std::bit_cast<Slot>(sums);
  }
}

const std::map<std::string, void (*)(Slots&)>& twins() {
  static const std::map<std::string, void (*)(Slots&)> all{
      {"avx512.vpdpbusd.256", vpdpbusd},
      {"avx512.vpdpbusd.512", vpdpbusd},
      {"avx512.pshuf.b.512", pshufb},
      {"avx512.vpermi2var.hi.512", vpermi2w},
      {"ldtilecfg", [](Slots& in) { configuration = memory(in[0]); }},
      {"sttilecfg", [](Slots& in) { memory(in[0]) = configuration; }},
      {"tilerelease", [](Slots&) { configuration = {}; }},
      {"tileloadd64", tileload},
      {"tileloaddt164", tileload},
      {"tilestored64", tilestore},
      {"tdpbf16ps", tdpbf16ps}};
  return all;
}

/// From "declare RESULT @twin.NAME(TYPE, TYPE immarg) #1" to a function that passes its operands in Slots.
std::string definition(const std::string& declaration, void (*twin)(Slots&)) {
  const auto between = [&](const std::string& before, const std::string& after) {
    const std::size_t start = declaration.find(before) + before.size();
    return declaration.substr(start, declaration.find(after, start) - start);
  };
  std::vector<std::string> parameters;
  std::string body = fmt::format("%slots = alloca [{} x i8], align 64\n", sizeof(Slots));
  std::istringstream types(between("(", ")"));
  for (std::string type; std::getline(types, type, ',');) {
    const std::size_t i = parameters.size();
    parameters.push_back(fmt::format("{} %in{}", type.substr(0, type.find(" immarg")), i));
    body += fmt::format("%slot{0} = getelementptr [64 x i8], ptr %slots, i64 {0}\nstore {1}, ptr %slot{0}\n", i,
                        parameters[i]);
  }
  const std::string result = between("declare ", " @");
  body += fmt::format("call void inttoptr (i64 {} to ptr)(ptr %slots)\n", reinterpret_cast<std::uintptr_t>(twin));
  body += result == "void" ? "ret void" : fmt::format("%out = load {0}, ptr %slots\nret {0} %out", result);
  return fmt::format("define internal {} @{}({}) {{\n{}\n}}", result, between("@", "("), fmt::join(parameters, ","),
                     body);
}

std::string with_twins(const std::string& source) {
  std::string rewritten;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line); rewritten += line + '\n') {
    constexpr std::string_view kPrefix = "@llvm.x86.";
    const std::size_t at = line.find(kPrefix);
    if (at == std::string::npos) continue;
    const auto twin = twins().find(line.substr(at + kPrefix.size(), line.find('(', at) - at - kPrefix.size()));
    if (twin == twins().end()) continue;
    line.replace(at, kPrefix.size(), "@twin.");
    if (line.starts_with("declare")) line = definition(line, twin->second);
  }
  return rewritten;
}

class TwinDevice final : public Device {
 public:
  TwinDevice(const Isa& isa, Target host, std::shared_ptr<Device> native)
      : isa_(isa), host_(std::move(host)), native_(std::move(native)) {
    info_.target = isa.name;
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  std::vector<std::unique_ptr<Kernel>> prepare(std::span<const Request> requests) override {
    std::vector<std::unique_ptr<Kernel>> kernels;
    for (const Request& request : requests)
      kernels.push_back(
          std::make_unique<HostKernel>(request, isa_, pool_, [&](const Program& program) { return find(program); }));
    return kernels;
  }

  [[nodiscard]] std::unique_ptr<const Kernel> outline(const Request& request) const override {
    return native_->outline(request);
  }
  [[nodiscard]] std::vector<std::string> plans(const Request& request, std::int64_t tokens) const override {
    std::vector<std::string> lines;
    for (const Plan& plan :
         candidates(request.problem, isa_, tokens_per_matrix(request.problem, tokens), request.preferences))
      lines.push_back(plan.text());
    return lines;
  }
  [[nodiscard]] std::uint64_t free_bytes() const override { return native_->free_bytes(); }
  void* alloc(std::size_t bytes) override { return native_->alloc(bytes); }
  void free(void* memory) noexcept override { native_->free(memory); }
  void copy(void* to, const void* from, std::size_t bytes) override { native_->copy(to, from, bytes); }
  void sweep(const void* memory, std::size_t bytes, qj_stream stream) override {
    native_->sweep(memory, bytes, stream);
  }
  double time(const std::function<void(qj_stream)>& work) override { return native_->time(work); }

 private:
  Entry find(const Program& program) {
    Entry& entry = loaded_[program.name];
    if (entry != nullptr) return entry;
    const Recipe recipe = make_recipe(host_, program);
    return entry = loader_.load(program.name, recipe.compile(with_twins(recipe.source)));
  }

  const Isa& isa_;
  Target host_;
  std::shared_ptr<Device> native_;
  DeviceInfo info_ = native_->info();
  ThreadPool pool_{1};
  Loader loader_;
  std::map<std::string, Entry> loaded_;
};

}  // namespace

std::shared_ptr<Device> open_twin_device(const Isa& isa, Target host, std::shared_ptr<Device> native) {
  return std::make_shared<TwinDevice>(isa, std::move(host), std::move(native));
}

}  // namespace qj::host
