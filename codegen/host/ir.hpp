// A small expression language over LLVM's IRBuilder, in which kernels read as vector code with loops.
// Integers are signed and wrap. A number beside a Value takes its type. Nothing assumes that memory is aligned.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

namespace llvm {
class Value;
}

namespace qj::host {

enum class Scalar : std::uint8_t { i1, i8, i16, i32, i64, f16, f32, pointer };

constexpr int bits_of(Scalar scalar) {
  return std::array{1, 8, 16, 32, 64, 16, 32, 64}.at(static_cast<std::size_t>(scalar));
}

/// One lane is a plain scalar.
struct Type {
  Scalar scalar;
  int lanes = 1;
};

class Function;
class Operand;

class Value {
 public:
  Value() = default;

  [[nodiscard]] Type type() const { return type_; }
  [[nodiscard]] int lanes() const { return type_.lanes; }
  [[nodiscard]] Function& function() const { return *function_; }

  /// A pointer moves by bytes.
  Value operator+(const Operand& other) const;
  Value operator-(const Operand& other) const;
  Value operator*(const Operand& other) const;
  Value operator/(const Operand& other) const;
  Value operator&(const Operand& other) const;
  Value operator|(const Operand& other) const;
  Value operator^(const Operand& other) const;
  Value operator<<(const Operand& bits) const;
  /// Shifts in zeros.
  Value operator>>(const Operand& bits) const;
  /// False for a NaN.
  Value operator<(const Operand& other) const;
  Value operator>(const Operand& other) const;
  /// Of integers.
  [[nodiscard]] Value equals(const Operand& other) const;
  [[nodiscard]] Value signed_shift(const Operand& bits) const;
  [[nodiscard]] Value count_ones() const;
  [[nodiscard]] Value min(const Operand& other) const;
  [[nodiscard]] Value max(const Operand& other) const;
  /// Of a condition: `yes` where it holds, else `no`.
  [[nodiscard]] Value select(Value yes, const Operand& no) const;

  /// The same numbers in another type.
  [[nodiscard]] Value to(Scalar scalar) const;
  /// The same bits, extended with zeros.
  [[nodiscard]] Value widen(Scalar scalar) const;
  /// The same bits, cut into other lanes.
  [[nodiscard]] Value as(Scalar scalar) const;

  /// The same vector, of whole 32-bit words. LLVM does not rewrite across it, so the code on each side stays as
  /// written.
  [[nodiscard]] Value fenced() const;

  /// Lane i of the result is lane `source(i)` of this vector followed by `second`.
  [[nodiscard]] Value shuffle(Value second, int lanes, const std::function<int(int)>& source) const;
  [[nodiscard]] Value shuffle(int lanes, const std::function<int(int)>& source) const;
  [[nodiscard]] Value splat(int lanes) const;
  [[nodiscard]] Value slice(int first, int lanes) const;
  /// The same vector with a scalar in one lane.
  [[nodiscard]] Value with(int lane, Value scalar) const;
  /// Adds lanes of zeros.
  [[nodiscard]] Value pad(int lanes) const;
  /// Combines the lanes, a power of two in number, by halving.
  [[nodiscard]] Value reduce(const std::function<Value(Value, Value)>& combine) const;

  // Of a pointer.
  /// Whether it is not null.
  [[nodiscard]] Value is_set() const;
  [[nodiscard]] Value load(Type type) const;
  void store(Value value) const;
  /// Never faults.
  void prefetch(int cache_level) const;

 private:
  friend class Function;
  friend struct Builder;
  Value(Function* function, llvm::Value* raw, Type type) : function_(function), raw_(raw), type_(type) {}

  Function* function_ = nullptr;
  llvm::Value* raw_ = nullptr;
  Type type_{};
};

/// A Value, or a number that is yet to be given a type.
class Operand {
 public:
  Operand(Value value) : operand_(value) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Operand(Number number) : operand_(static_cast<double>(number)) {}

  [[nodiscard]] Value in(Function& function, Type type) const;

 private:
  std::variant<Value, double> operand_;
};

/// a * b + c, fused if the CPU can.
Value multiply_add(Value a, Value b, Value c);
/// Joins vectors of one type, a power of two in number.
Value concatenate(std::vector<Value> parts);

/// A value that loops and branches change. It lives in registers.
class Variable {
 public:
  explicit Variable(Value initial);

  Value operator*() const { return slot_.load(type_); }
  void set(Value value) const { slot_.store(value); }

 private:
  Value slot_;
  Type type_;
};

/// A module of one function that returns nothing, being written from top to bottom.
class Function {
 public:
  Function(const std::string& name, const std::vector<std::pair<std::string, Scalar>>& parameters);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  Value parameter(int index);
  Value constant(Type type, double number);
  /// An integer vector whose lane i is `number(i)`.
  Value constants(Type type, const std::function<std::int64_t(int)>& number);
  /// Pointers to constant data, and to memory that lasts for the call. Both start a cache line.
  Value table(const std::vector<std::int8_t>& bytes);
  Value stack(const std::string& name, int bytes);
  Value intrinsic(const std::string& name, Type result, const std::vector<Value>& arguments);
  /// One that returns nothing.
  void effect(const std::string& name, const std::vector<Value>& arguments);

  /// Runs `body` with each i64 of begin, begin + step, ... that is below `end`. Returns the first that is not.
  Value loop(const std::string& name, const Operand& begin, const Operand& end, int step,
             const std::function<void(Value)>& body);
  void branch(Value condition, const std::function<void()>& yes, const std::function<void()>& no = {});

  /// Ends the function, and prints the module.
  std::string finish();

 private:
  friend struct Builder;
  std::unique_ptr<struct Builder> builder_;
};

}  // namespace qj::host
