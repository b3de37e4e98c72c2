// Each card's target, class and compiler, with the stand-in driver and NVRTC playing cards from Maxwell on.

#include <algorithm>
#include <array>
#include <filesystem>
#include <future>
#include <nlohmann/json.hpp>
#include <quantjit/quantjit.hpp>
#include <set>
#include <string>

#include "cuda_process.hpp"
#include "cuda_work.hpp"
#include "runtime/cuda/code_target.hpp"
#include "support/catch.hpp"
#include "support/scratch.hpp"
#include "support/skip.hpp"
#include "watcher.hpp"

namespace qj::test {
namespace {

namespace fs = std::filesystem;
using quantjit::Device;
using quantjit::Library;

const std::string kOnly12 = kEmulation + "/nvrtc/libnvrtc.so.12";
const std::string kOnly13 = kEmulation + "/nvrtc/libnvrtc.so.13";

std::string card(int ordinal) { return "cuda:" + std::to_string(ordinal); }
std::string target_of(const Library& library, int ordinal) { return Device(library, card(ordinal)).info().target; }

/// Compiles only the best plan.
bool multiplies(const Device& device, int tokens) {
  quantjit::Problem problem = kMatmul;
  problem.plan = device.plans(kMatmul, tokens).front();
  const Multiplier multiplier(device, tokens, problem);
  multiplier.launch(tokens);
  return multiplier.is_right();
}

/// With no NVRTC to be found.
cuda::Choice choose(const cuda::Hardware& hardware, const std::string& target = {}) {
  const ScratchFolder empty;
  Settings settings;
  settings.nvrtc = empty.path();
  settings.target = target;
  return cuda::choose_target(settings, hardware, 0);
}

TEST_CASE("cards get their target and class from what the driver says of them", "[cuda][cards]") {
  struct Row {
    const char* model;
    int capability, shared_kib;
    const char* target;
    double f16, f16_sums;  // multiply-adds per multiprocessor and clock, from NVIDIA's architecture papers
  };
  for (const Row& row : std::initializer_list<Row>{{"Tesla P100-PCIE-16GB", 60, 48, "sm_60", 0, 0},
                                                   {"NVIDIA GeForce GTX 1080 Ti", 61, 48, "sm_61", 0, 0},
                                                   {"Tesla V100-SXM2-32GB", 70, 96, "sm_70", 0, 0},
                                                   {"Xavier", 72, 96, "compute_70", 0, 0},
                                                   {"NVIDIA GeForce GTX 1660 SUPER", 75, 64, "sm_75", 0, 0},
                                                   {"GeForce GTX 1650 Ti with Max-Q Design", 75, 64, "sm_75", 0, 0},
                                                   {"NVIDIA GeForce MX450", 75, 64, "sm_75", 0, 0},
                                                   {"NVIDIA T400 4GB", 75, 64, "sm_75", 0, 0},
                                                   {"NVIDIA T1200 Laptop GPU", 75, 64, "sm_75", 0, 0},
                                                   {"Quadro T2000", 75, 64, "sm_75", 0, 0},
                                                   {"NVIDIA CMP 30HX", 75, 64, "sm_75", 0, 0},
                                                   {"gtx 1660", 75, 64, "sm_75", 0, 0},
                                                   {"NVIDIA GeForce RTX 2080 Ti", 75, 64, "sm_75", 256, 512},
                                                   {"Tesla T4", 75, 64, "sm_75", 512, 512},
                                                   {"Quadro RTX 8000", 75, 64, "sm_75", 512, 512},
                                                   {"NVIDIA A100-SXM4-80GB", 80, 163, "sm_80", 1024, 1024},
                                                   {"NVIDIA GeForce RTX 3090", 86, 99, "sm_86", 256, 512},
                                                   {"NVIDIA RTX A6000", 86, 99, "sm_86", 512, 512},
                                                   {"NVIDIA GeForce RTX 4090", 89, 99, "sm_89", 256, 512},
                                                   {"RTX 4060 Ti", 89, 99, "sm_89", 256, 512},
                                                   {"NVIDIA RTX 4000 Ada Generation", 89, 99, "sm_89", 512, 512},
                                                   {"NVIDIA L40S", 89, 99, "sm_89", 512, 512},
                                                   {"NVIDIA H100 80GB HBM3", 90, 227, "sm_90a", 2048, 2048},
                                                   {"NVIDIA GeForce RTX 5090", 120, 99, "sm_120", 256, 512}}) {
    INFO(row.model);
    const cuda::Choice choice =
        choose({"cuda:0", row.model, row.capability / 10, row.capability % 10, row.shared_kib << 10});
    CHECK(choice.code.name() == row.target);
    CHECK(choice.card->products.f16 == row.f16);
    CHECK(choice.card->products.f16_sums == row.f16_sums);
  }
}

TEST_CASE("no target asks for more shared memory than the card allows", "[cuda][cards]") {
  const cuda::Hardware limited{"cuda:0", "Limited", 9, 0, 70 << 10};
  CHECK(choose(limited).code.name() == "compute_75");
  CHECK_THROWS_WITH(choose(limited, "sm_90a"), says("227 KiB") && says("allows 70"));
  emulated({{"QJ_EMULATED_GPUS", "8.9:4"}}, [] {
    check_fails(QJ_UNSUPPORTED, {"compute_80", "163 KiB", "allows 99"},
                [] { return target_of(Library{{"QUANTJIT_TARGET", "compute_80"}}, 0); });
  });
}

TEST_CASE("code for one architecture is never chosen on its neighbours", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "8.9:4,9.1:4,10.0:4,9.0:4"}}, [] {
    const Library hopper{{"QUANTJIT_TARGET", "sm_90a"}};
    const std::array targets{"sm_89", "compute_89", "sm_100a"};
    for (int ordinal = 0; ordinal < 3; ++ordinal) {
      CHECK(target_of(Library(), ordinal) == targets.at(ordinal));
      check_fails(QJ_UNSUPPORTED, {card(ordinal), "QUANTJIT_TARGET", "capability 9.0"},
                  [&] { return target_of(hopper, ordinal); });
    }
    CHECK(std::string(Device(hopper).info().name) == "cuda:3");
    CHECK(target_of(Library{{"QUANTJIT_TARGET", "sm_86"}}, 0) == "sm_86");
    check_fails(QJ_UNSUPPORTED, {"compute_86 is the form"},
                [] { return target_of(Library{{"QUANTJIT_TARGET", "sm_86"}}, 3); });
    check_fails(QJ_UNSUPPORTED, {"capability 10.0"},
                [] { return target_of(Library{{"QUANTJIT_TARGET", "compute_100"}}, 3); });
    check_fails(QJ_NO_DEVICE, {"cuda:4", "4 GPUs"}, [] { return target_of(Library(), 4); });
  });
}

TEST_CASE("cards before Pascal are refused by name and passed over", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "5.2:4:Tesla M40,6.0:4"}}, [] {
    check_fails(QJ_UNSUPPORTED, {"Tesla M40", "5.2", "Pascal", "6.0"}, [] { return target_of(Library(), 0); });
    CHECK(std::string(Device(Library()).info().name) == "cuda:1");
  });
}

TEST_CASE("a card that is newer than NVRTC or than the table gets the newest generic PTX", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "12.0:4"}, {"QJ_EMULATED_NVRTC_NEWEST", "90"}}, [] {
    Watcher watcher;
    const Device device(Library({}, watcher.options()), "cuda:0");
    CHECK(std::string(device.info().target) == "compute_89");
    CHECK(multiplies(device, 40));
    REQUIRE(watcher.messages.size() == 1);
    CHECK_THAT(watcher.messages[0], says("compute_89 in place of sm_120") && says("cannot compile for sm_120"));
  });
  emulated({{"QJ_EMULATED_GPUS", "14.0:4,8.8:4"}}, [] {
    CHECK(target_of(Library(), 0) == "compute_121");
    CHECK(Copier(Device(Library(), "cuda:0")).works());
    CHECK(target_of(Library(), 1) == "compute_86");  // sm_87 has more shared memory
  });
}

TEST_CASE("PTX that is newer than the driver is neither made nor taken from the cache", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_DRIVER", "12.4"}}, [] {
    const ScratchFolder cache;
    const Library::Settings settings{{"QUANTJIT_NVRTC", kOnly12}, {"QUANTJIT_CACHE_DIR", cache.path()}};
    CHECK(Copier(Device(Library(settings), "cuda:0")).works());  // a cubin of the same major version does load

    const Library ptx{settings[0], settings[1], {"QUANTJIT_TARGET", "compute_80"}};
    check_fails(QJ_NOT_CACHED, {"NVRTC 12.", "CUDA 12.4", "version 12.4 at most"}, [&] { prepare_copy(ptx); });
    CHECK(ptx.prewarm("compute_80", std::array{kCopy}).compiled == 1);
    check_fails(QJ_NOT_CACHED, {"refuses code that the cache has"}, [&] { prepare_copy(ptx); });
  });
}

TEST_CASE("a newer card runs Pascal's PTX from the cache with no NVRTC for it", "[cuda][cards]") {
  emulated({}, [] {
    const Library library{{"QUANTJIT_TARGET", "compute_61"}, {"QUANTJIT_NVRTC", kOnly13}};
    const Device device(library, "cuda:0");
    constexpr int kTokens = 40;
    quantjit::Problem problem = kMatmul;
    problem.plan = device.plans(kMatmul, kTokens).front();
    Library().prewarm("compute_61", std::array{problem});
    CHECK(multiplies(device, kTokens));  // the stand-in refuses to overlap a kernel that does not wait
  });
}

TEST_CASE("Pascal and Volta are told how to get an NVRTC 12", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "6.1:4,7.0:4"}}, [] {
    const ScratchFolder cache;
    const Library library{{"QUANTJIT_NVRTC", kOnly13}, {"QUANTJIT_CACHE_DIR", cache.path()}};
    for (const int ordinal : {0, 1})
      check_fails(QJ_NOT_CACHED, {"cannot compile for " + target_of(library, ordinal), "nvidia-cuda-nvrtc-cu12"},
                  [&] { return Device(library, card(ordinal)).prepare(kCopy); });
  });
}

TEST_CASE("a Pascal and a Blackwell card work together with an NVRTC each", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "6.1:4:Tesla P40,12.0:4:NVIDIA GeForce RTX 5090"}}, [] {
    const ScratchFolder cache;
    const Library library{{"QUANTJIT_CACHE_DIR", cache.path()}};
    const Device pascal(library, "cuda:0");
    const Device blackwell(library, "cuda:1");
    for (const Device& device : {pascal, blackwell, pascal}) CHECK(multiplies(device, 40));

    std::set<std::string> made;
    for (const auto& entry :
         nlohmann::json::parse(library.manage_cache(QJ_CACHE_LIST)).value("entries", nlohmann::json()))
      made.insert(entry.value("target", "") + " " + entry.value("compiler", "").substr(0, sizeof "NVRTC 1"));
    CHECK(made == std::set<std::string>{"sm_120 NVRTC 13", "sm_61 NVRTC 12"});
  });
}

TEST_CASE("the real NVRTC 12 and 13 take turns in one process", "[cuda][cards]") {
  const Library library;
  const auto ptx = [&](const char* target) { return library.emit(target, kCopy, 1, QJ_PTX); };
  try {
    CHECK_THAT(ptx("sm_61"), says("release 12.") && says(".target sm_61"));
    CHECK_THAT(ptx("sm_110"), says("release 13.") && says(".target sm_110"));
  } catch (const quantjit::Error& error) {
    REQUIRE(error.status() == QJ_NOT_CACHED);
    QJ_SKIP("this machine lacks NVRTC 12 or 13");
  }
  auto pascal = std::async(std::launch::async, [&] { return library.emit("sm_61", kCopy, 1, QJ_CUBIN); });
  CHECK(library.emit("sm_110", kCopy, 1, QJ_CUBIN).starts_with("\177ELF"));
  CHECK(pascal.get().starts_with("\177ELF"));
}

/// The names of the sources that `ask` wants, none of which is compiled.
template <class Ask>
std::set<std::string> wanted_by(const Ask& ask) {
  const ScratchFolder folder;
  ask(Library{{"QUANTJIT_DUMP_DIR", folder / "sources"},
              {"QUANTJIT_CACHE_DIR", folder / "cache"},
              {"QUANTJIT_NO_COMPILE", "1"}});
  std::set<std::string> names;
  for (const fs::path& file : fs::directory_iterator(folder / "sources")) names.insert(file.filename());
  return names;
}

TEST_CASE("a target's cache serves each of its classes and a card loads only its own", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "7.5:22:GeForce GTX 1660,7.5:30:GeForce RTX 2060,7.5:40:Tesla T4"}}, [] {
    const quantjit::Problem problem{
        .format = quantjit::format_by_name("Q4_K").id, .k = 4096, .n = 4096, .layout = QJ_PACKED};
    const auto all = wanted_by([&](const Library& library) { library.prewarm("sm_75", std::array{problem}, true); });
    for (const int ordinal : {0, 1, 2}) {
      const auto own = wanted_by([&](const Library& library) {
        check_fails(QJ_NOT_CACHED, {}, [&] { return Device(library, card(ordinal)).prepare(problem); });
      });
      CHECK(std::ranges::includes(all, own));
      CHECK(own.size() + 1 < all.size());  // the one is the sweep
      const bool uses_mma = std::ranges::any_of(own, [](const std::string& name) { return name.starts_with("mma"); });
      CHECK(uses_mma == (ordinal != 0));
    }

    const std::vector<std::string> plain = Device(Library(), "cuda:0").plans(problem, 512);
    const Device as_plain(Library{{"QUANTJIT_CARD", "GTX 1650"}}, "cuda:2");
    CHECK(std::ranges::is_permutation(as_plain.plans(problem, 512), plain));
    for (const std::string& plan : plain) CHECK_THAT(plan, !says("mma") && !says("with=f16"));
  });
}

TEST_CASE("a plan setting that only another class has is passed over", "[cuda][cards]") {
  emulated({{"QJ_EMULATED_GPUS", "7.5:4:GeForce GTX 1660"}}, [] {
    Watcher watcher;
    const Library library({{"QUANTJIT_PLAN", "mma"}}, watcher.options());
    CHECK(Device(library, "cuda:0").footprint(kMatmul, 1).packed_bytes > 0);
    REQUIRE(watcher.messages.size() == 1);
    CHECK_THAT(watcher.messages[0], says("QUANTJIT_PLAN"));
  });
}

}  // namespace
}  // namespace qj::test
