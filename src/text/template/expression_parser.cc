#include "text/template/expression_parser.h"

#include <algorithm>
#include <array>

#include "base/format.h"

namespace plait::jinja {
namespace {

// Parsing, evaluating and freeing a tree all recurse. Python's own compiler stops near here too.
constexpr int kMaxNesting = 200;

// Loosest first. Unlike Python's, Jinja's ** groups to the left.
constexpr std::array<std::array<std::string_view, 4>, 4> kArithmetic = {
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};

constexpr auto kComparisons =
    std::to_array<std::string_view>({"==", "!=", "<", "<=", ">", ">=", "in"});

}  // namespace

Expression constant(Value value) { return {.value = std::move(value)}; }

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxNesting) fail_at(parser.peek().line, "the template is nested too deeply");
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view spelling, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == TokenKind::kName || token.kind == TokenKind::kSymbol) &&
         token.spelling == spelling;
}

bool ExpressionParser::accept(std::string_view spelling) {
  if (!at(spelling)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) unexpected(str("'{}'", spelling));
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  const bool quoted = at(peek().spelling);
  fail_at(peek().line,
          str("expected {0}, not {1}{2}{1}", wanted, quoted ? "'" : "", peek().spelling));
}

void ExpressionParser::refuse_unknown() const {
  if (unknown_.empty()) return;
  fail_at(unknown_[0]->line,
          str("the filter or test '{}' is not supported", unknown_[0]->spelling));
}

void ExpressionParser::add(Expression& parent, Expression operand) const {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxNesting) fail_at(peek().line, "the expression is nested too deeply");
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::node(Form form, Expression first) const {
  Expression result{.form = form};
  add(result, std::move(first));
  return result;
}

Expression ExpressionParser::node(Form form, Expression first, Expression second) const {
  Expression result = node(form, std::move(first));
  add(result, std::move(second));
  return result;
}

Expression ExpressionParser::name() {
  if (peek().kind != TokenKind::kName) unexpected("a name");
  return {.form = Form::kName, .value = next().spelling};
}

Expression ExpressionParser::expression() {
  const Level level(*this);
  const size_t known = unknown_count();
  Expression result = logical(Form::kOr);
  while (accept("if")) {
    result = node(Form::kConditional, std::move(result), logical(Form::kOr));
    add(result, accept("else") ? expression() : constant(Value::undefined("the missing else")));
    forgive_unknown(known);
  }
  return result;
}

Expression ExpressionParser::expressions(bool conditional) {
  const auto one = [&] { return conditional ? expression() : logical(Form::kOr); };
  Expression first = one();
  if (!at(",")) return first;
  Expression tuple = node(Form::kTuple, std::move(first));
  while (accept(",") && !at(")") && !at("%}") && !at("}}")) add(tuple, one());
  return tuple;
}

Expression ExpressionParser::logical(Form form) {
  const auto operand = [&] { return form == Form::kOr ? logical(Form::kAnd) : negation(); };
  Expression result = operand();
  while (accept(form == Form::kOr ? "or" : "and"))
    result = node(form, std::move(result), operand());
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(*this);
  return node(Form::kNot, negation());
}

Expression ExpressionParser::comparison() {
  Expression result = node(Form::kCompare, arithmetic(0));
  while (true) {
    if (at("in", 1) && accept("not")) {
      result.words.emplace_back("not " + next().spelling);
    } else if (std::ranges::any_of(kComparisons, [&](auto symbol) { return at(symbol); })) {
      result.words.emplace_back(next().spelling);
    } else {
      return std::move(result.words.empty() ? result.operands[0] : result);
    }
    add(result, arithmetic(0));
  }
}

Expression ExpressionParser::arithmetic(size_t precedence) {
  if (precedence == kArithmetic.size()) return filtered(unary());
  Expression result = arithmetic(precedence + 1);
  while (std::ranges::any_of(kArithmetic[precedence], [&](auto symbol) { return at(symbol); })) {
    const std::string& symbol = next().spelling;
    result = node(Form::kCompute, std::move(result), arithmetic(precedence + 1));
    result.words.emplace_back(symbol);
  }
  return result;
}

Expression ExpressionParser::unary() {
  if (!at("-") && !at("+")) return postfix(primary());
  const Level level(*this);
  const Integer sign = next().spelling == "-" ? -1 : 1;
  Expression result = node(Form::kSign, unary());
  result.value = sign;
  return result;
}

Expression ExpressionParser::filtered(Expression subject) {
  while (true) {
    if (accept("|")) {
      subject = filter(std::move(subject));
    } else if (accept("is")) {
      subject = test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (at("(")) {
      subject = node(Form::kCall, std::move(subject));
      arguments(subject);
    } else if (accept("[")) {
      subject = subscript(std::move(subject));
      expect("]");
    } else if (!accept(".")) {
      return subject;
    } else if (peek().value.is(Kind::kInteger)) {
      subject = node(Form::kItem, std::move(subject), constant(next().value));
    } else {
      subject = node(Form::kAttribute, std::move(subject));
      subject.value = name().value;
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] { return at(":") || at("]") ? constant(Value::none()) : expression(); };
  Expression result = node(Form::kItem, std::move(subject), at(":") ? bound() : expression());
  if (!accept(":")) return result;
  result.form = Form::kSlice;
  add(result, bound());
  accept(":");
  add(result, bound());
  return result;
}

Expression ExpressionParser::builtin(Expression subject,
                                     Builtin (*find_builtin)(std::string_view)) {
  Expression result = node(Form::kBuiltin, std::move(subject));
  const Token* token = &peek();
  result.value = name().value;
  result.builtin = find_builtin(token->spelling);
  if (result.builtin == nullptr) unknown_.push_back(token);
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = builtin(std::move(subject), find_filter);
  if (at("(")) arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression result = builtin(std::move(subject), find_test);
  const bool word = peek().kind == TokenKind::kName && !at("else") && !at("or") && !at("and");
  if (at("(")) {
    arguments(result);
  } else if (word || peek().kind == TokenKind::kLiteral || at("[") || at("{")) {
    add(result, postfix(primary()));  // A single argument needs no brackets.
  }
  return negated ? node(Form::kNot, std::move(result)) : std::move(result);
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(Value::none());
  if (accept("[")) return collection(Form::kList, "]");
  if (accept("{")) return collection(Form::kDict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? Expression{.form = Form::kTuple} : expressions();
    expect(")");
    return inner;
  }
  if (peek().kind == TokenKind::kName) return name();
  if (peek().kind != TokenKind::kLiteral) unexpected("an expression");
  if (peek().value.is_number()) return constant(next().value);
  std::string text;
  while (peek().kind == TokenKind::kLiteral && !peek().value.is_number())
    text += next().value.text();
  return constant(std::move(text));
}

Expression ExpressionParser::collection(Form form, std::string_view closer) {
  Expression result{.form = form};
  while (!at(closer)) {
    add(result, expression());
    if (form == Form::kDict) {
      expect(":");
      add(result, expression());
    }
    if (!accept(",")) break;
  }
  expect(closer);
  return result;
}

void ExpressionParser::arguments(Expression& call) {
  expect("(");
  while (!at(")")) {
    if (at("=", 1) || !call.words.empty()) {
      call.words.push_back(name().value);
      expect("=");
    }
    add(call, expression());
    if (!accept(",")) break;
  }
  expect(")");
}

}  // namespace plait::jinja
