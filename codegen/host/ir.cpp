#include "codegen/host/ir.hpp"

#include <llvm/IR/Dominators.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/Transforms/Utils/PromoteMemToReg.h>

#include <algorithm>

#include "codegen/host/isa.hpp"

namespace qj::host {
namespace {

using Instruction = llvm::Instruction;

bool is_float(Scalar scalar) { return scalar == Scalar::f16 || scalar == Scalar::f32; }

}  // namespace

/// All of LLVM's state for one Function, and the passage between its values and ours.
struct Builder {
  explicit Builder(Function& function) : owner(function) {}

  static Builder& of(Value value) { return *value.function_->builder_; }
  static llvm::Value* raw(Value value) { return value.raw_; }
  Value wrap(llvm::Value* value, Type type) const { return {&owner, value, type}; }

  llvm::Type* type_of(Type type) {
    llvm::Type* scalar = ir.getIntNTy(bits_of(type.scalar));
    if (is_float(type.scalar)) scalar = type.scalar == Scalar::f16 ? ir.getHalfTy() : ir.getFloatTy();
    if (type.scalar == Scalar::pointer) scalar = ir.getPtrTy();
    return type.lanes == 1 ? scalar : llvm::FixedVectorType::get(scalar, type.lanes);
  }

  llvm::Value* vector_of(Value value) {
    return value.lanes() > 1 ? raw(value)
                             : ir.CreateBitCast(raw(value), llvm::FixedVectorType::get(type_of(value.type()), 1));
  }

  llvm::AllocaInst* allocate(llvm::Type* type, const std::string& name) const {
    llvm::BasicBlock& entry = definition->getEntryBlock();
    return llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type, nullptr, name);
  }

  llvm::BasicBlock* block(const std::string& name) { return llvm::BasicBlock::Create(context, name); }

  /// Blocks join the function when they are entered, so the listing is in the order of the source.
  void enter(llvm::BasicBlock* next) {
    next->insertInto(definition);
    ir.SetInsertPoint(next);
  }

  static Value binary(Value a, const Operand& b, Instruction::BinaryOps integer,
                      Instruction::BinaryOps real = Instruction::BinaryOpsEnd) {
    Builder& builder = of(a);
    llvm::Value* second = raw(b.in(builder.owner, a.type()));
    return builder.wrap(builder.ir.CreateBinOp(is_float(a.type().scalar) ? real : integer, raw(a), second), a.type());
  }

  static Value call(llvm::Intrinsic::ID id, const std::vector<Value>& arguments) {
    Builder& builder = of(arguments.front());
    const Type type = arguments.front().type();
    return builder.wrap(builder.ir.CreateIntrinsic(id, {builder.type_of(type)}, raw(arguments)), type);
  }

  llvm::Value* call_named(const std::string& name, llvm::Type* result, const std::vector<Value>& arguments) {
    std::vector<llvm::Type*> types(arguments.size());
    std::ranges::transform(arguments, types.begin(), [](Value argument) { return raw(argument)->getType(); });
    return ir.CreateCall(module.getOrInsertFunction(name, llvm::FunctionType::get(result, types, false)),
                         raw(arguments));
  }

  static std::vector<llvm::Value*> raw(const std::vector<Value>& values) {
    std::vector<llvm::Value*> all(values.size());
    std::ranges::transform(values, all.begin(), [](Value value) { return raw(value); });
    return all;
  }

  Function& owner;
  llvm::LLVMContext context;
  llvm::Module module{"quantjit", context};
  llvm::IRBuilder<> ir{context};
  llvm::Function* definition = nullptr;
  std::vector<Scalar> parameters;
  std::vector<llvm::AllocaInst*> variables;
};

Value Operand::in(Function& function, Type type) const {
  const auto* number = std::get_if<double>(&operand_);
  return number ? function.constant(type, *number) : std::get<Value>(operand_);
}

// ---- Arithmetic

Value Value::operator+(const Operand& other) const {
  if (type_.scalar != Scalar::pointer) return Builder::binary(*this, other, Instruction::Add, Instruction::FAdd);
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreatePtrAdd(raw_, other.in(*function_, {Scalar::i64}).raw_), type_);
}

// clang-format off
Value Value::operator-(const Operand& other) const { return Builder::binary(*this, other, Instruction::Sub, Instruction::FSub); }
Value Value::operator*(const Operand& other) const { return Builder::binary(*this, other, Instruction::Mul, Instruction::FMul); }
Value Value::operator/(const Operand& other) const { return Builder::binary(*this, other, Instruction::SDiv, Instruction::FDiv); }
// clang-format on
Value Value::operator&(const Operand& other) const { return Builder::binary(*this, other, Instruction::And); }
Value Value::operator|(const Operand& other) const { return Builder::binary(*this, other, Instruction::Or); }
Value Value::operator^(const Operand& other) const { return Builder::binary(*this, other, Instruction::Xor); }
Value Value::operator<<(const Operand& bits) const { return Builder::binary(*this, bits, Instruction::Shl); }
Value Value::operator>>(const Operand& bits) const { return Builder::binary(*this, bits, Instruction::LShr); }
Value Value::signed_shift(const Operand& bits) const { return Builder::binary(*this, bits, Instruction::AShr); }

Value Value::operator<(const Operand& other) const {
  Builder& builder = Builder::of(*this);
  const auto less = is_float(type_.scalar) ? llvm::CmpInst::FCMP_OLT : llvm::CmpInst::ICMP_SLT;
  return builder.wrap(builder.ir.CreateCmp(less, raw_, other.in(*function_, type_).raw_), {Scalar::i1, lanes()});
}

Value Value::operator>(const Operand& other) const { return other.in(*function_, type_) < *this; }

Value Value::equals(const Operand& other) const {
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreateICmpEQ(raw_, other.in(*function_, type_).raw_), {Scalar::i1, lanes()});
}

Value Value::count_ones() const { return Builder::call(llvm::Intrinsic::ctpop, {*this}); }

Value Value::min(const Operand& other) const {
  return Builder::call(llvm::Intrinsic::smin, {*this, other.in(*function_, type_)});
}

Value Value::max(const Operand& other) const {
  return Builder::call(llvm::Intrinsic::smax, {*this, other.in(*function_, type_)});
}

Value Value::select(Value yes, const Operand& no) const {
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreateSelect(raw_, yes.raw_, no.in(*function_, yes.type_).raw_), yes.type_);
}

Value multiply_add(Value a, Value b, Value c) { return Builder::call(llvm::Intrinsic::fmuladd, {a, b, c}); }

// ---- Types and lanes

Value Value::to(Scalar scalar) const {
  Builder& builder = Builder::of(*this);
  llvm::Type* target = builder.type_of({scalar, lanes()});
  const auto cast = llvm::CastInst::getCastOpcode(raw_, true, target, true);
  return builder.wrap(builder.ir.CreateCast(cast, raw_, target), {scalar, lanes()});
}

Value Value::widen(Scalar scalar) const {
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreateZExt(raw_, builder.type_of({scalar, lanes()})), {scalar, lanes()});
}

Value Value::as(Scalar scalar) const {
  Builder& builder = Builder::of(*this);
  const Type type{scalar, lanes() * bits_of(type_.scalar) / bits_of(scalar)};
  return builder.wrap(builder.ir.CreateBitCast(raw_, builder.type_of(type)), type);
}

Value Value::fenced() const {
  return Builder::call(llvm::Intrinsic::arithmetic_fence, {as(Scalar::f32)}).as(type_.scalar);
}

Value Value::shuffle(Value second, int lanes, const std::function<int(int)>& source) const {
  Builder& builder = Builder::of(*this);
  std::vector<int> mask(lanes);
  for (int i = 0; i < lanes; ++i) mask[i] = source(i);
  if (lanes == type_.lanes && llvm::ShuffleVectorInst::isIdentityMask(mask, lanes))
    return mask[0] == 0 ? *this : second;
  llvm::Value* result = builder.ir.CreateShuffleVector(builder.vector_of(*this), builder.vector_of(second), mask);
  if (lanes == 1) result = builder.ir.CreateExtractElement(result, std::uint64_t{0});
  return builder.wrap(result, {type_.scalar, lanes});
}

Value Value::shuffle(int lanes, const std::function<int(int)>& source) const {
  return shuffle(function_->constant(type_, 0), lanes, source);
}

Value Value::splat(int lanes) const {
  Builder& builder = Builder::of(*this);
  return lanes == 1 ? *this : builder.wrap(builder.ir.CreateVectorSplat(lanes, raw_), {type_.scalar, lanes});
}

Value Value::slice(int first, int lanes) const {
  return shuffle(lanes, [&](int i) { return first + i; });
}

Value Value::with(int lane, Value scalar) const {
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreateInsertElement(raw_, scalar.raw_, lane), type_);
}

Value Value::pad(int lanes) const {
  return shuffle(lanes, [&](int i) { return std::min(i, type_.lanes); });
}

Value Value::reduce(const std::function<Value(Value, Value)>& combine) const {
  Value rest = *this;
  for (int half = lanes() / 2; half > 0; half /= 2) {
    const Value low = rest.slice(0, half);
    rest = combine(low, rest.slice(half, half));
  }
  return rest;
}

Value concatenate(std::vector<Value> parts) {
  for (std::size_t count = parts.size() / 2; count > 0; count /= 2)
    for (std::size_t i = 0; i < count; ++i)
      parts[i] = parts[2 * i].shuffle(parts[2 * i + 1], 2 * parts[2 * i].lanes(), std::identity{});
  return parts.front();
}

// ---- Memory

Value Value::is_set() const {
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreateIsNotNull(raw_), {Scalar::i1});
}

Value Value::load(Type type) const {
  Builder& builder = Builder::of(*this);
  return builder.wrap(builder.ir.CreateAlignedLoad(builder.type_of(type), raw_, llvm::Align(1)), type);
}

void Value::store(Value value) const { Builder::of(*this).ir.CreateAlignedStore(value.raw_, raw_, llvm::Align(1)); }

void Value::prefetch(int cache_level) const {
  llvm::IRBuilder<>& ir = Builder::of(*this).ir;
  llvm::Value* read = ir.getInt32(0);
  llvm::Value* data = ir.getInt32(1);
  ir.CreateIntrinsic(llvm::Intrinsic::prefetch, {ir.getPtrTy()}, {raw_, read, ir.getInt32(4 - cache_level), data});
}

Variable::Variable(Value initial) : type_(initial.type()) {
  Builder& builder = Builder::of(initial);
  slot_ =
      builder.wrap(builder.variables.emplace_back(builder.allocate(builder.type_of(type_), "v")), {Scalar::pointer});
  set(initial);
}

// ---- Functions

Function::Function(const std::string& name, const std::vector<std::pair<std::string, Scalar>>& parameters)
    : builder_(std::make_unique<Builder>(*this)) {
  std::vector<llvm::Type*> types;
  for (const auto& [label, scalar] : parameters) {
    builder_->parameters.push_back(scalar);
    types.push_back(builder_->type_of({scalar}));
  }
  llvm::Function* function = llvm::Function::Create(llvm::FunctionType::get(builder_->ir.getVoidTy(), types, false),
                                                    llvm::Function::ExternalLinkage, name, builder_->module);
  for (llvm::Argument& argument : function->args()) argument.setName(parameters[argument.getArgNo()].first);
  function->setDoesNotThrow();
  function->addFnAttr("probe-stack", "inline-asm");  // a large frame must not step over the stack's guard page
  builder_->definition = function;
  builder_->enter(builder_->block("entry"));
}

Function::~Function() = default;

Value Function::parameter(int index) {
  return builder_->wrap(builder_->definition->getArg(index), {builder_->parameters[index]});
}

Value Function::constant(Type type, double number) {
  if (is_float(type.scalar)) return builder_->wrap(llvm::ConstantFP::get(builder_->type_of(type), number), type);
  return constants(type, [&](int) { return static_cast<std::int64_t>(number); });
}

Value Function::constants(Type type, const std::function<std::int64_t(int)>& number) {
  std::vector<llvm::Constant*> lanes(type.lanes);
  for (int i = 0; i < type.lanes; ++i)
    lanes[i] = builder_->ir.getInt(llvm::APInt(64, number(i)).trunc(bits_of(type.scalar)));
  return builder_->wrap(type.lanes == 1 ? lanes.front() : llvm::ConstantVector::get(lanes), type);
}

Value Function::table(const std::vector<std::int8_t>& bytes) {
  llvm::Constant* data = llvm::ConstantDataArray::get(builder_->context, bytes);
  for (llvm::GlobalVariable& known : builder_->module.globals())
    if (known.getInitializer() == data) return builder_->wrap(&known, {Scalar::pointer});
  auto* global = new llvm::GlobalVariable(builder_->module, data->getType(), true, llvm::GlobalValue::PrivateLinkage,
                                          data, "table");
  global->setAlignment(llvm::Align(kCacheLine));
  return builder_->wrap(global, {Scalar::pointer});
}

Value Function::stack(const std::string& name, int bytes) {
  llvm::AllocaInst* memory = builder_->allocate(llvm::ArrayType::get(builder_->ir.getInt8Ty(), bytes), name);
  memory->setAlignment(llvm::Align(kCacheLine));
  return builder_->wrap(memory, {Scalar::pointer});
}

Value Function::intrinsic(const std::string& name, Type result, const std::vector<Value>& arguments) {
  return builder_->wrap(builder_->call_named(name, builder_->type_of(result), arguments), result);
}

void Function::effect(const std::string& name, const std::vector<Value>& arguments) {
  builder_->call_named(name, builder_->ir.getVoidTy(), arguments);
}

Value Function::loop(const std::string& name, const Operand& begin, const Operand& end, int step,
                     const std::function<void(Value)>& body) {
  const Value limit = end.in(*this, {Scalar::i64});
  const Variable index(begin.in(*this, {Scalar::i64}));
  builder_->variables.back()->setName(name);
  llvm::BasicBlock* inside = builder_->block("each_" + name);
  llvm::BasicBlock* after = builder_->block("after_" + name);
  builder_->ir.CreateCondBr((*index < limit).raw_, inside, after);
  builder_->enter(inside);
  body(*index);
  index.set(*index + step);
  builder_->ir.CreateCondBr((*index < limit).raw_, inside, after);
  builder_->enter(after);
  return *index;
}

void Function::branch(Value condition, const std::function<void()>& yes, const std::function<void()>& no) {
  llvm::BasicBlock* then = builder_->block("then");
  llvm::BasicBlock* otherwise = builder_->block("else");
  llvm::BasicBlock* after = builder_->block("endif");
  builder_->ir.CreateCondBr(condition.raw_, then, otherwise);
  for (const auto& [block, body] : {std::pair{then, &yes}, std::pair{otherwise, &no}}) {
    builder_->enter(block);
    if (*body) (*body)();
    builder_->ir.CreateBr(after);
  }
  builder_->enter(after);
}

std::string Function::finish() {
  builder_->ir.CreateRetVoid();
  llvm::DominatorTree dominators(*builder_->definition);
  llvm::PromoteMemToReg(builder_->variables, dominators);
  std::string text;
  llvm::raw_string_ostream(text) << builder_->module;
  return text;
}

}  // namespace qj::host
