// The tcgen05 instructions, for a pair of blocks. Descriptors and layouts are from the PTX manual's sections "Matrix
// Descriptors", "Canonical Layouts" and "Block Scaling", and owe nothing to the templates.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "machine/cluster.hpp"
#include "machine/copies.hpp"
#include "machine/faults.hpp"
#include "machine/tcgen05_instructions.hpp"

namespace qj::emulation {
namespace {

using namespace gpu;

constexpr int kPiece = SharedMemory::kPiece;
constexpr int kLanes = TensorMemory::kLanes;
constexpr int kQuarter = kLanes / 4;
constexpr int kMmaK = 32;
constexpr int kMostN = 256;

constexpr int field(u64 bits, int first, int last) {
  return static_cast<int>(bits >> first & ((u64{2} << (last - first)) - 1));
}

int own_rank() { return position.block % 2; }

/// A K-major matrix in shared memory.
class Matrix {
 public:
  Matrix(const char* what, u64 descriptor)
      : what_(what),
        start_(field(descriptor, 0, 13) << 4),
        leading_(field(descriptor, 16, 29) << 4),
        stride_(field(descriptor, 32, 45) << 4) {
    const int mode = field(descriptor, 61, 63);
    // Base offsets, absolute leading addresses and the swizzle of 32-byte atoms are not played.
    if (field(descriptor, 46, 48) != 1 || field(descriptor, 49, 60) != 0 || field(descriptor, 14, 15) != 0 ||
        field(descriptor, 30, 31) != 0 || mode % 2 != 0)
      fail(fmt::format("{}: {:#x} is not a shared memory descriptor", what, descriptor));
    row_pieces_ = mode == 0 ? 1 : 16 >> mode / 2;
    if (start_ / 128 % row_pieces_ != 0) fail(fmt::format("{}: the swizzle starts off its boundary", what));
  }

  [[nodiscard]] const u8* piece(const SharedMemory& memory, int row, int index) const {
    int address =
        start_ + row / 8 * stride_ + row % 8 * row_pieces_ * kPiece + index * (row_pieces_ == 1 ? leading_ : kPiece);
    address ^= (address >> 7 & (row_pieces_ - 1)) << 4;
    const u8* const first = memory.data() + (address - static_cast<int>(SharedMemory::kFirstAddress));
    if (const std::size_t offset = memory.range(what_, first, kPiece, kPiece).offset; memory.in_flight(offset))
      fail(fmt::format("{}: offset {} is read while a copy to it is in flight", what_, offset));
    return first;
  }

  /// It may be read from now on, in both blocks.
  void require_ready(const Cluster& cluster, int rows) const {
    for (const int rank : {0, 1})
      for (const int row : {0, rows - 1}) static_cast<void>(piece(cluster.memory_of(rank, what_), row, 0));
  }

 private:
  const char* what_;
  int start_;
  int leading_;
  int stride_;
  int row_pieces_;  // in a span of the swizzle
};

const auto kE4M3 = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) {
    const int exponent = field(code, 3, 6);
    const float fraction = static_cast<float>(field(code, 0, 2)) / 8;
    const float size = exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
    values[code] = code % 128 == 127 ? std::numeric_limits<float>::quiet_NaN() : code < 128 ? size : -size;
  }
  return values;
}();

double e8m0(u32 word, int byte) {
  const u64 scale = word >> 8 * byte & 0xff;
  return scale == 0xff ? std::numeric_limits<double>::quiet_NaN() : std::bit_cast<double>((scale + 1023 - 127) << 52);
}

/// tcgen05.mma.cta_group::2.kind::mxf8f6f4.block_scale, for M = 256.
struct ScaledMma {
  Matrix a;
  Matrix b;
  TensorMemory::Columns sums;
  TensorMemory::Columns a_scales;
  TensorMemory::Columns b_scales;
  int a_scale_byte;
  int b_scale_byte;
  bool add;

  void run(Cluster& cluster) const {
    const int n = sums.count;
    static float columns[kMmaK][kMostN];
    for (int j = 0; j < n; ++j)
      for (int k = 0; k < kMmaK; k += kPiece) {
        const u8* const codes = b.piece(cluster.memory_of(j / (n / 2), "tcgen05.mma"), j % (n / 2), k / kPiece);
        for (int i = 0; i < kPiece; ++i) columns[k + i][j] = kE4M3[codes[i]];
      }
    for (const int rank : {0, 1})
      for (int first = 0; first < kLanes; first += kQuarter) run_quarter(cluster, rank, first, columns);
  }

  /// Row or column i has its scale in lane i % 32 of each quarter, and column i / 32. A quarter sees only its own
  /// lanes.
  void run_quarter(Cluster& cluster, int rank, int first, const float (&columns)[kMmaK][kMostN]) const {
    TensorMemory& tensor = cluster.tensor_memory();
    const SharedMemory& shared = cluster.memory_of(rank, "tcgen05.mma");
    const int n = sums.count;
    double column_scales[kMostN];
    for (int j = 0; j < n; ++j)
      column_scales[j] = e8m0(tensor.lane(rank, first + j % kQuarter)[b_scales.first + j / kQuarter], b_scale_byte);

    for (int row = first; row < first + kQuarter; ++row) {
      const u8* const codes[] = {a.piece(shared, row, 0), a.piece(shared, row, 1)};
      float products[kMostN];
      for (int part = 0; part < kMostN; part += 64) {  // which fits the CPU's registers
        using Floats = float __attribute__((vector_size(32), aligned(4)));
        Floats held[8]{};
        for (int k = 0; k < kMmaK; ++k)
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i)
            held[i] += kE4M3[codes[k / kPiece][k % kPiece]] * reinterpret_cast<const Floats*>(&columns[k][part])[i];
        std::memcpy(&products[part], held, sizeof held);
      }
      TensorMemory::Lane& lane = tensor.lane(rank, row);
      const double scale = e8m0(lane[a_scales.first + row / kQuarter], a_scale_byte);
      auto* const to = reinterpret_cast<float*>(&lane[sums.first]);
      if (!add) std::fill_n(to, n, 0);
      for (int j = 0; j < n; ++j) to[j] += static_cast<float>(products[j] * column_scales[j] * scale);
    }
  }
};

}  // namespace

void allocate_tensor_memory(u32& address, int columns) {
  Block& block = Block::current();
  static_cast<void>(block.shared().range("tcgen05.alloc", &address, sizeof address, sizeof address));
  address = block.cluster().tensor_memory().allocate(columns);
}

void free_tensor_memory(u32 address, int columns) { Block::current().cluster().tensor_memory().free(address, columns); }

void copy_box_for_pair(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  constexpr const char* kName = "copy_box_for_pair";
  Cluster& cluster = Block::current().cluster();
  const SharedMemory::Range box = start_box(Block::current().shared(), to, map, column, row);
  SharedMemory::Barrier& counter = published_barrier(cluster.memory_of(0, kName), barrier, "a copy counts into");
  cluster.tensor_memory().start_copy([&cluster, &counter, box, rank = own_rank()] {
    cluster.memory_of(rank, kName).land(box);
    counter.missing_bytes -= static_cast<i64>(box.bytes);
    static_cast<void>(cluster.memory_of(0, kName).poll(counter, counter.parity));
  });
}

void start_scale_copy(u32 to, u64 from) {
  Cluster& cluster = Block::current().cluster();
  TensorMemory& tensor = cluster.tensor_memory();
  const Matrix source("tcgen05.cp", from);
  source.require_ready(cluster, kQuarter);
  const TensorMemory::Columns columns = tensor.columns("tcgen05.cp", to, 0, kPiece / sizeof(u32));
  tensor.start_writing(columns, [&cluster, &tensor, source, columns] {
    for (const int rank : {0, 1})
      for (int lane = 0; lane < kLanes; ++lane)
        std::memcpy(&tensor.lane(rank, lane)[columns.first],
                    source.piece(cluster.memory_of(rank, "tcgen05.cp"), lane % kQuarter, 0), kPiece);
  });
}

void start_scaled_mma(u32 sums, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool add) {
  const int n = field(instruction, 17, 22) << 3;
  const int m = field(instruction, 27, 28) << 7;
  if (field(instruction, 0, 1) != 0 || field(instruction, 3, 3) != 0 || field(instruction, 6, 6) != 0 ||
      field(instruction, 23, 26) != 1 || field(instruction, 31, 31) != 0 || n < 16 || n > kMostN || n % 16 != 0)
    fail(fmt::format("tcgen05.mma: {:#x} is not an instruction descriptor of kind mxf8f6f4", instruction));
  if (field(instruction, 2, 2) != 0 || field(instruction, 7, 16) != 0 || m != 2 * kLanes)
    fail("tcgen05.mma: only dense E4M3, neither negated nor transposed, with M = 256 is played");

  Cluster& cluster = Block::current().cluster();
  TensorMemory& tensor = cluster.tensor_memory();
  const ScaledMma mma{.a = {"tcgen05.mma's A", a},
                      .b = {"tcgen05.mma's B", b},
                      .sums = tensor.columns("tcgen05.mma's D", sums, 0, n),
                      .a_scales = tensor.columns("tcgen05.mma's scales of A", a_scales, 0, kLanes / kQuarter),
                      .b_scales = tensor.columns("tcgen05.mma's scales of B", b_scales, 0, divide_up(n, kQuarter)),
                      .a_scale_byte = field(instruction, 29, 30),
                      .b_scale_byte = field(instruction, 4, 5),
                      .add = add};
  mma.a.require_ready(cluster, kLanes);
  mma.b.require_ready(cluster, n / 2);
  tensor.start_writing(mma.sums, [&cluster, mma] { mma.run(cluster); });
}

void barrier_arrive_after_mmas(Barrier& barrier, u16 ranks) {
  constexpr const char* kName = "tcgen05.commit";
  Cluster& cluster = Block::current().cluster();
  std::vector<std::pair<int, SharedMemory::Barrier*>> barriers;
  for (int rank = 0; ranks >> rank != 0; ++rank)
    if (field(ranks, rank, rank) != 0)
      barriers.emplace_back(rank, &published_barrier(cluster.memory_of(rank, kName), barrier, "a commit reaches"));
  cluster.tensor_memory().commit([&cluster, barriers] {
    for (const auto& [rank, state] : barriers) {
      static_cast<void>(cluster.memory_of(rank, kName));
      SharedMemory::arrive(*state);
    }
  });
}

void load_columns(Float2 (&pairs)[16], u32 address) {
  Block& block = Block::current();
  TensorMemory& tensor = block.cluster().tensor_memory();
  block.meet_warp("load_columns", &address, [](const Lanes& lanes) {
    for (void* each : lanes)
      if (operands_of<u32>(each) != operands_of<u32>(lanes[0])) fail("tcgen05.ld: a warp's addresses differ");
  });
  const int lane = position.thread % kLanes;
  const auto from = tensor.columns("tcgen05.ld", address, lane - lane % kQuarter, 2 * std::size(pairs));
  tensor.await_load(from);
  std::memcpy(pairs, &tensor.lane(own_rank(), lane)[from.first], sizeof pairs);
}

}  // namespace qj::emulation
