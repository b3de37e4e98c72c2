// `quantjit sample`: writes a small model of made-up weights, for trying the other commands without a download.
#include <fcntl.h>
#include <fmt/format.h>

#include <deque>
#include <stdexcept>

#include "platform/file.hpp"
#include "tools/commands/commands.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

constexpr const char* kModelName = "quantjit sample model";
constexpr std::size_t kNameWithin = 256;  // bytes from the start of the file
constexpr int kLayers = 2;
constexpr std::int64_t kWidth = 1024;
constexpr std::int64_t kKeyWidth = 256;
constexpr std::int64_t kFfnWidth = 2816;
constexpr std::int64_t kVocabulary = 8003;  // real ones are often odd too

bool holds_something_else(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) return false;
  const std::string start = platform::File(path, O_RDONLY).read(kNameWithin);
  return !start.empty() && start.find(kModelName) == std::string::npos;
}

}  // namespace

void sample(const std::string& path) {
  if (holds_something_else(path))
    throw std::runtime_error(fmt::format("{} exists and is not a sample model; it was left as it is", quote(path)));

  std::deque<std::vector<std::byte>> data;
  std::vector<Tensor> tensors;
  const auto add = [&](const std::string& name, const char* format_name, std::int64_t k, std::int64_t n) {
    const qj_format format = quantjit::format_by_name(format_name).id;
    data.push_back(quantjit::sample_weights(format, tensors.size(), k * n));
    tensors.push_back({name + ".weight", format, {k, n}, data.back()});
  };
  add("token_embd", "Q5_K", kWidth, kVocabulary);
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = fmt::format("blk.{}.", layer);
    add(block + "attn_q", "Q4_K", kWidth, kWidth);
    add(block + "attn_k", "Q8_0", kWidth, kKeyWidth);
    add(block + "attn_v", "Q8_0", kWidth, kKeyWidth);
    add(block + "attn_output", "Q4_K", kWidth, kWidth);
    add(block + "ffn_gate", "IQ4_XS", kWidth, kFfnWidth);
    add(block + "ffn_up", "IQ4_XS", kWidth, kFfnWidth);
    add(block + "ffn_down", "Q6_K", kFfnWidth, kWidth);
  }
  const std::string bytes = serialize_gguf(kModelName, tensors);
  platform::write_file(path, bytes);
  fmt::print(stderr, "Wrote {}: {} of made-up weights, {}\n", printable(path), count_text(tensors.size(), "tensor"),
             size_text(bytes.size()));
}

}  // namespace qj::tools
