#include "arm_emulator.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <future>
#include <memory_resource>
#include <stdexcept>
#include <utility>

#include "arm/kernel_server.h"
#include "platform/processors.hpp"
#include "runtime/host/compiler.hpp"
#include "runtime/parallel.hpp"
#include "support/child.hpp"
#include "support/files.hpp"
#include "support/scratch.hpp"

namespace qj::host {
namespace {

using Command = std::vector<std::string>;

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

/// Returns only if that fails.
bool become(Command command) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  alarm(0);
  return execvp(words.front(), words.data()) == 0;
}

void run(const Command& command) {
  require(test::Child([&] { return become(command); }).succeeds(), fmt::format("failed: {}", fmt::join(command, " ")));
}

/// Leaves the program "server" in the folder.
void build_server(const test::ScratchFolder& folder, const Isa& isa, const std::vector<Program>& kernels) {
  for_each_in_parallel(kernels.size(), platform::usable_processors(), [&](std::size_t i) {
    const std::string source = folder / (kernels[i].name + ".ll");
    test::write_text(source, kernels[i].write());
    run({QJ_LLC, "-mtriple=aarch64-linux-gnu", fmt::format("-mcpu={}", isa.cpu), kArmOption, "-relocation-model=pic",
         "-filetype=obj", source});
  });
  const std::string server = QJ_SOURCE_DIR "/tests/arm/kernel_server.c";
  Command link{"aarch64-linux-gnu-gcc", "-static", "-o", folder / "server", folder / "table.c", server};
  std::vector<std::string> names;
  for (const Program& kernel : kernels) {
    names.push_back(kernel.name);
    link.push_back(folder / (kernel.name + ".o"));
  }
  test::write_text(folder / "table.c", fmt::format("void {}();\nvoid (*const kernels[])() = {{{}}};\n",
                                                   fmt::join(names, "(), "), fmt::join(names, ", ")));
  run(link);
}

/// Aligned as the usual heap is, and as a workspace must be.
class SharedHeap final : public std::pmr::monotonic_buffer_resource {
 public:
  SharedHeap(void* start, std::size_t bytes)
      : monotonic_buffer_resource(start, bytes, std::pmr::null_memory_resource()) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return monotonic_buffer_resource::do_allocate(bytes, std::max<std::size_t>(alignment, QJ_ALIGNMENT));
  }
};

/// The server's process, and the memory that it shares. There is one at a time.
class Server {
 public:
  explicit Server(const std::string& program) {
    require(ftruncate(file_, kSharedBytes) == 0 &&
                mmap(memory_, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0) == memory_,
            "cannot map the shared memory");
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0, "cannot make a socket");
    process_.emplace([&] {
      return dup2(ends[1], STDIN_FILENO) >= 0 && dup2(file_, STDOUT_FILENO) >= 0 &&
             become({"qemu-aarch64", "-cpu", "neoverse-n1", program});
    });
    close(ends[1]);
    channel = ends[0];
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    close(channel);
    munmap(memory_, kSharedBytes);
    close(file_);
  }

  /// An Entry is a plain pointer, so each kernel has a function of its own.
  static Entry entry(std::size_t kernel) {
    constexpr auto kEntries = []<int... kKernel>(std::integer_sequence<int, kKernel...>) {
      return std::array{&call<kKernel>...};
    }(std::make_integer_sequence<int, 256>{});
    return kEntries.at(kernel);
  }

  void run_in_shared_memory(const std::function<void()>& work) const {
    constexpr std::size_t kStackBytes = 8 << 20;
    SharedHeap heap(memory_ + kStackBytes, kSharedBytes - kStackBytes);
    std::packaged_task<void()> task(work);
    const auto start = [](void* erased) -> void* {
      (*static_cast<std::packaged_task<void()>*>(erased))();
      return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, memory_, kStackBytes);
    std::pmr::memory_resource* const usual = std::pmr::set_default_resource(&heap);
    pthread_t thread{};
    const bool ran = pthread_create(&thread, &attributes, start, &task) == 0 && pthread_join(thread, nullptr) == 0;
    std::pmr::set_default_resource(usual);
    pthread_attr_destroy(&attributes);
    require(ran, "cannot start a thread");
    task.get_future().get();
  }

 private:
  template <int kKernel>
  static void call(const void* args, std::int64_t first_row, std::int64_t end_row, std::int64_t first_token,
                   std::int64_t end_token) {
    forward({kKernel, args, first_row, end_row, first_token, end_token});
  }

  static void forward(const KernelCall& wanted) {
    char answer = 0;
    require(send(channel, &wanted, sizeof wanted, MSG_NOSIGNAL) == sizeof wanted && recv(channel, &answer, 1, 0) == 1,
            "qemu-aarch64 is missing, or a kernel crashed in it");
  }

  static inline int channel = -1;
  std::byte* memory_ = reinterpret_cast<std::byte*>(kSharedAddress);
  int file_ = memfd_create("shared", MFD_CLOEXEC);
  std::optional<test::Child> process_;
};

}  // namespace

void with_emulated_kernels(const Isa& isa, std::span<const Request> requests,
                           const std::function<void(const Request&, const Kernel&)>& use) {
  std::vector<Program> all;
  const FindEntry find = [&](const Program& program) {
    const std::size_t index = std::ranges::find(all, program.name, &Program::name) - all.begin();
    if (index == all.size()) all.push_back(program);
    return Server::entry(index);
  };
  const ThreadPool alone(1);
  std::vector<std::unique_ptr<Kernel>> kernels;
  for (const Request& request : requests) kernels.push_back(std::make_unique<HostKernel>(request, isa, alone, find));

  const test::ScratchFolder folder;
  build_server(folder, isa, all);
  Server(folder / "server").run_in_shared_memory([&] {
    for (std::size_t i = 0; i < requests.size(); ++i) use(requests[i], *kernels[i]);
  });
}

}  // namespace qj::host
