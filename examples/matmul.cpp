// A batch of tokens times packed Q4_K weights, on the first GPU or else the CPU.
// c++ -std=c++20 matmul.cpp $(pkg-config --cflags --libs quantjit)
#include <iostream>
#include <quantjit/quantjit.hpp>
#include <vector>

int main() try {
  constexpr int64_t k = 512;
  constexpr int64_t n = 256;
  constexpr int64_t tokens = 16;
  const quantjit::Device device(quantjit::Library{});
  const qj_format format = quantjit::format_by_name("Q4_K").id;
  const auto gguf_bytes = quantjit::sample_weights(format, 1, k * n);  // a real program reads a model's tensor

  // Once, when the model loads: prepare the kernels, pack the weights, and set aside workspace.
  const auto pack = device.prepare({.operation = QJ_PACK, .format = format, .k = k, .n = n});
  const auto matmul = device.prepare({.format = format, .k = k, .n = n, .layout = QJ_PACKED});
  const auto unpacked = device.upload(gguf_bytes);
  const auto weights = device.alloc(pack.packed_bytes());
  pack.pack(unpacked.data(), weights.data());
  const auto workspace = device.alloc(matmul.workspace_bytes(tokens));

  // For every batch. The first token here picks out the first weight of each row.
  std::vector<float> activations(tokens * k);
  activations[0] = 1;
  const auto x = device.upload(activations);
  const auto y = device.alloc(tokens * n * sizeof(float));
  matmul.matmul({.weights = weights.data(),
                 .x = x.data(),
                 .y = y.data(),
                 .tokens = tokens,
                 .workspace = workspace.data(),
                 .workspace_bytes = workspace.size()});

  std::cout << device.info().name << ": y[0] = " << y.download<float>()[0] << ", and the first weight is "
            << quantjit::reference_decode(format, gguf_bytes.data(), k)[0] << '\n';
} catch (const quantjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
