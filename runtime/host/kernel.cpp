#include "runtime/host/kernel.hpp"

#include <algorithm>
#include <cstring>

namespace qj::host {

// They are what a kernel asks for as it is made.
std::vector<Program> programs(const Request& request, const Isa& isa) {
  std::vector<Program> all;
  const ThreadPool idle(1);
  const HostKernel outline(request, isa, idle, [&](const Program& program) {
    if (std::ranges::find(all, program.name, &Program::name) == all.end()) all.push_back(program);
    return Entry{};
  });
  return all;
}

HostKernel::HostKernel(const Request& request, const Isa& isa, const ThreadPool& pool, const FindEntry& find)
    : problem_(request.problem), pool_(pool) {
  if (problem_.operation == Operation::dequantize) entry_ = find(dequantize_program(problem_, isa));
  if (problem_.operation == Operation::quantize) entry_ = find(quantize_program(problem_, isa));
  if (problem_.operation == Operation::matmul) matmul_ = std::make_unique<Matmul>(request, isa, find);
}

void HostKernel::convert(const void* from, void* to, void* scales, qj_stream /*stream*/) const {
  const Storage storage(problem_);
  const auto* source = static_cast<const std::byte*>(from);
  if (problem_.operation == Operation::pack)
    storage.pack(source, static_cast<const std::byte*>(scales), static_cast<std::byte*>(to));
  else
    storage.unpack(source, static_cast<std::byte*>(to), static_cast<std::byte*>(scales));
}

void HostKernel::dequantize(const qj_dequantize_args& args, qj_stream /*stream*/) const {
  const std::int64_t rows = args.rows ? args.row_count : problem_.n;
  const std::int64_t value_bytes = bytes_of(problem_.output);
  const Rows weights = Storage(problem_).rows(args.weights, args.weight_scales, 0, 0);
  const int slices = slices_for(pool_, std::min(rows, kMaxExtent) * problem_.k * value_bytes);
  pool_.run(slices, [&](int slice) {
    const Interval share = share_of(rows, slice, slices);
    for (std::int64_t i = share.first; i < share.end; ++i) {
      const std::int64_t row = args.rows ? args.rows[i] : i;
      void* y = static_cast<char*>(args.y) + i * args.y_stride * value_bytes;
      if (row < 0 || row >= problem_.n) {
        std::memset(y, 0, problem_.k * value_bytes);
        continue;
      }
      const DequantizeArgs call{weights, y, args.multiplier ? *args.multiplier : 1};
      entry_(&call, row, row + 1, 0, 0);
    }
  });
}

void HostKernel::quantize(const qj_quantize_args& args, qj_stream /*stream*/) const {
  const QuantizeArgs call{args.x,
                          args.x_stride * bytes_of(problem_.input),
                          {args.y, args.y_stride, 0, {args.y_scales, problem_.output_scales()}}};
  const int slices = slices_for(pool_, args.tokens * problem_.k * 4);
  pool_.run(slices, [&](int slice) { write_share(entry_, &call, args.tokens, problem_.k, slice, slices); });
}

}  // namespace qj::host
