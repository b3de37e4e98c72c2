// Rates are NVIDIA's published dense ones, divided by a typical card's multiprocessors and boost clock. L2's are
// estimates, but for Hopper's.
#include "codegen/cuda/target.hpp"

#include <algorithm>
#include <array>
#include <regex>
#include <string>

namespace qj::cuda {
namespace {

constexpr int kKiB = 1024;

constexpr Products tensor_cores(double f16, double f32, double cublas_f16 = 0) {
  return {.f16 = f16, .f16_sums = f16, .int8 = 2 * f16, .f32 = f32, .cublas_f16 = cublas_f16};
}

/// Cards that reach their published rates only through tcgen05. mma.sync is taken to run as on an A100.
constexpr Products with_tcgen05(double int8) {
  return {.f16 = 1024, .f16_sums = 1024, .int8 = int8, .f32 = 128, .cublas_f16 = 4096, .block_scaled = 8192};
}

/// GeForce cards halve the rate of MMA with f32 sums.
constexpr Products geforce(double f32) { return {.f16 = 256, .f16_sums = 512, .int8 = 1024, .f32 = f32}; }

/// People leave out the brand. Workstation cards have other numbers: RTX 4000, RTX 4500, RTX 5880.
constexpr std::string_view kGeForce = R"(GeForce|RTX [2-5]0[5-9]0)";

// clang-format off
constexpr std::array kP100{Card{"P100", "", 56, 9, 20, {.f32 = 64}}};
constexpr std::array kPascal{Card{"Pascal", "", 30, 7, 20, {.dp4a = 512, .f32 = 128}}};
constexpr std::array kVolta{Card{"Volta", "", 80, 7, 20, {.dp4a = 256, .f32 = 64, .cublas_f16 = 512}}};
// TU116 and TU117 take MMA instructions, but have no tensor cores to run them on.
constexpr std::array kTuring{
    Card{"Turing without tensor cores", R"(GTX 16|CMP 30HX|\bMX ?[45]\d\d|\bT(\d\d\d|[12]\d00)\b)", 24, 7, 20, {.dp4a = 256, .f32 = 64}},
    Card{"GeForce", kGeForce, 68, 5.5, 18, geforce(64)},
    Card{"Turing", "", 40, 5, 18, tensor_cores(512, 64)}};
constexpr std::array kA100{Card{"A100", "", 108, 11, 28, tensor_cores(1024, 64)}};
constexpr std::array kAmpere{Card{"GeForce", kGeForce, 82, 6.3, 16, geforce(128)},
                             Card{"Ampere", "", 84, 4.8, 16, tensor_cores(512, 128)}};
constexpr std::array kOrin{Card{"Orin", "", 16, 9, 24, tensor_cores(1024, 128)}};
constexpr std::array kAda{Card{"GeForce", kGeForce, 128, 3, 15, geforce(128)},
                          Card{"Ada", "", 142, 2.3, 15, tensor_cores(512, 128)}};
// Its power limit holds cuBLAS to 70% of the published rate, as it does the kernels that our costs are fitted to.
constexpr std::array kHopper{Card{"Hopper", "", 132, 13, 28, tensor_cores(2048, 128, 1600)}};
constexpr std::array kB200{Card{"B200", "", 148, 25, 36, with_tcgen05(2048)}};
constexpr std::array kB300{Card{"B300", "", 160, 23, 36, with_tcgen05(0)}};  // it gave up nearly all of its int8 rate
constexpr std::array kThor{Card{"Thor", "", 20, 8, 24, with_tcgen05(2048)}};
constexpr std::array kBlackwell{Card{"GeForce", kGeForce, 170, 4.2, 16, geforce(128)},
                                Card{"Blackwell", "", 188, 3.5, 16, tensor_cores(512, 128)}};
constexpr std::array kSpark{Card{"GB10", "", 48, 2.1, 16, tensor_cores(512, 128)}};

constexpr std::array kArchitectures{
    Architecture{"sm_60", 6, 0, 48 * kKiB, kP100},
    Architecture{"sm_61", 6, 1, 48 * kKiB, kPascal},
    Architecture{"sm_70", 7, 0, 96 * kKiB, kVolta},
    Architecture{"sm_75", 7, 5, 64 * kKiB, kTuring},
    Architecture{"sm_80", 8, 0, 163 * kKiB, kA100},
    Architecture{"sm_86", 8, 6, 99 * kKiB, kAmpere},
    Architecture{"sm_87", 8, 7, 163 * kKiB, kOrin},
    Architecture{"sm_89", 8, 9, 99 * kKiB, kAda},
    Architecture{"sm_90a", 9, 0, 227 * kKiB, kHopper, true},
    Architecture{"sm_100a", 10, 0, 227 * kKiB, kB200, false, true},
    Architecture{"sm_103a", 10, 3, 227 * kKiB, kB300, false, true},
    Architecture{"sm_110a", 11, 0, 227 * kKiB, kThor, false, true},
    Architecture{"sm_120", 12, 0, 99 * kKiB, kBlackwell},
    Architecture{"sm_121", 12, 1, 99 * kKiB, kSpark}};
constexpr std::array kWithoutTcgen05{
    Architecture{"sm_100", 10, 0, 227 * kKiB, kB200},
    Architecture{"sm_103", 10, 3, 227 * kKiB, kB300},
    Architecture{"sm_110", 11, 0, 227 * kKiB, kThor}};
// clang-format on

}  // namespace

const Card& Architecture::card_for(std::string_view model) const {
  return *std::ranges::find_if(cards, [&](const Card& card) {
    return std::regex_search(model.begin(), model.end(), std::regex(std::string(card.models), std::regex::icase));
  });
}

std::span<const Architecture> architectures() { return kArchitectures; }

const Architecture* generic_form(const Architecture& architecture) {
  if (!architecture.name.ends_with('a')) return &architecture;
  for (const Architecture& generic : kWithoutTcgen05)
    if (architecture.name.starts_with(generic.name)) return &generic;
  return nullptr;
}

const Architecture* find_architecture(std::string_view name) {
  for (const Architecture& architecture : architectures())
    if (architecture.name == name) return &architecture;
  return nullptr;
}

const Architecture* find_architecture(int major, int minor) {
  for (const Architecture& architecture : architectures())
    if (architecture.major == major && architecture.minor == minor) return &architecture;
  return nullptr;
}

}  // namespace qj::cuda
