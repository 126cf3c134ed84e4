// Jinja's expression grammar, and the cursor over tokens that the statement parser shares.
#pragma once

#include <string_view>
#include <vector>

#include "text/template/lexer.h"
#include "text/template/syntax.h"

namespace plait::jinja {

class ExpressionParser {
 public:
  // Counts one level of recursion while it lives, and throws when there are too many.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  // These three match names and symbols.
  bool at(std::string_view spelling, size_t ahead = 0) const;
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  [[noreturn]] void unexpected(std::string_view wanted) const;

  Expression name();
  Expression expression();
  // An expression, or a tuple without brackets. `conditional` allows `a if b` at the top.
  Expression expressions(bool conditional = true);
  // The filter after a `|`, applied to `subject`.
  Expression filter(Expression subject);

  // As in Jinja, a filter or test that nobody knows is tolerated under a condition.
  size_t unknown_count() const { return unknown_.size(); }
  void forgive_unknown(size_t keep) { unknown_.resize(keep); }
  void refuse_unknown() const;

 private:
  using Form = Expression::Form;

  void add(Expression& parent, Expression operand) const;
  Expression node(Form form, Expression first) const;
  Expression node(Form form, Expression first, Expression second) const;

  Expression logical(Form form);
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t precedence);
  Expression unary();
  Expression filtered(Expression subject);
  Expression postfix(Expression subject);
  Expression subscript(Expression subject);
  Expression test(Expression subject);
  Expression builtin(Expression subject, Builtin (*find_builtin)(std::string_view));
  Expression primary();
  Expression collection(Form form, std::string_view closer);
  void arguments(Expression& call);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
  std::vector<const Token*> unknown_;
};

Expression constant(Value value);

}  // namespace plait::jinja
