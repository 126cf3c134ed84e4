// Jinja's statements.
#include <algorithm>
#include <utility>

#include "base/format.h"
#include "text/template/expression_parser.h"
#include "text/template/syntax.h"

namespace plait::jinja {
namespace {

using Form = Statement::Form;

class Parser {
 public:
  explicit Parser(std::string_view source) : in_(tokenize(source)) {}

  Block run() {
    Block statements = block({});
    in_.refuse_unknown();
    return statements;
  }

 private:
  // Reads up to the name of one of the `ends` tags, or, if there are none, to the template's end.
  Block block(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Level level(in_);
    Block statements;
    while (in_.peek().kind != TokenKind::kEnd) {
      Statement statement{.line = in_.peek().line};
      if (in_.accept("{{")) {
        statement.expressions.push_back(in_.expressions());
        in_.expect("}}");
      } else if (in_.accept("{%")) {
        if (std::ranges::any_of(ends, [&](auto end) { return in_.at(end); })) return statements;
        tag(statement);
        in_.expect("%}");
      } else {
        statement.expressions.push_back(constant(in_.next().value));
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) in_.unexpected(str("'{}'", ends.end()[-1]));
    return statements;
  }

  // Finishes the open tag and adds the block after it.
  void body(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.expect("%}");
    statement.blocks.push_back(block(ends));
  }

  // The same, for a block that runs apart from any loop around it.
  void closed_body(Statement& statement, std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    body(statement, {end});
    in_.expect(end);
    in_loop_ = in_loop;
  }

  void tag(Statement& statement) {
    const std::string name = in_.name().value.text();
    if (name == "if") {
      conditional(statement);
    } else if (name == "for") {
      loop(statement);
    } else if (name == "set") {
      assignment(statement);
    } else if (name == "macro") {
      macro(statement);
    } else if (name == "with") {
      with(statement);
    } else if (name == "filter" || name == "generation") {
      // `generation` marks the assistant's text for training, and changes none of it.
      statement.form = Form::kFilter;
      const Expression text{.form = Expression::Form::kCaptured};
      statement.expressions.push_back(filters(name == "filter" ? in_.filter(text) : text));
      closed_body(statement, "end" + name);
    } else if (name == "break" || name == "continue") {
      if (!in_loop_) fail_at(statement.line, str("'{}' is outside a loop", name));
      statement.form = name == "break" ? Form::kBreak : Form::kContinue;
    } else {
      fail_at(statement.line, str("the tag '{}' is misplaced or not supported", name));
    }
  }

  void conditional(Statement& statement) {
    statement.form = Form::kIf;
    const size_t known = in_.unknown_count();
    do {
      statement.expressions.push_back(in_.expressions(false));
      body(statement, {"elif", "else", "endif"});
    } while (in_.accept("elif"));
    if (in_.accept("else")) body(statement, {"endif"});
    in_.expect("endif");
    in_.forgive_unknown(known);
  }

  void loop(Statement& statement) {
    statement.form = Form::kFor;
    statement.target = targets();
    in_.expect("in");
    statement.expressions.push_back(in_.expressions(false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    const bool in_loop = std::exchange(in_loop_, true);
    body(statement, {"else", "endfor"});
    in_loop_ = in_loop;
    if (in_.accept("else")) body(statement, {"endfor"});
    in_.expect("endfor");
  }

  void assignment(Statement& statement) {
    statement.form = Form::kSet;
    statement.target = targets();
    if (statement.target.form == Expression::Form::kName && in_.accept(".")) {
      statement.target = {.form = Expression::Form::kAttribute,
                          .value = in_.name().value,
                          .operands = {statement.target}};
    }
    if (in_.accept("=")) {
      statement.expressions.push_back(in_.expressions());
      return;
    }
    statement.expressions.push_back(filters({.form = Expression::Form::kCaptured}));
    closed_body(statement, "endset");
  }

  void macro(Statement& statement) {
    statement.form = Form::kMacro;
    statement.target = in_.name();
    statement.expressions.push_back({.form = Expression::Form::kTuple});
    in_.expect("(");
    while (!in_.at(")")) {
      const Expression parameter = in_.name();
      statement.expressions[0].operands.push_back(parameter);
      statement.expressions.push_back(
          in_.accept("=") ? in_.expression() : constant(Value::undefined(parameter.value)));
      if (!in_.accept(",")) break;
    }
    in_.expect(")");
    closed_body(statement, "endmacro");
  }

  void with(Statement& statement) {
    statement.form = Form::kWith;
    statement.target.form = Expression::Form::kTuple;
    statement.expressions.push_back({.form = Expression::Form::kTuple});
    while (!in_.at("%}")) {
      statement.target.operands.push_back(in_.name());
      in_.expect("=");
      statement.expressions[0].operands.push_back(in_.expression());
      if (!in_.accept(",")) break;
    }
    body(statement, {"endwith"});
    in_.expect("endwith");
  }

  Expression filters(Expression subject) {
    while (in_.accept("|")) subject = in_.filter(std::move(subject));
    return subject;
  }

  Expression targets() {
    const ExpressionParser::Level level(in_);
    Expression tuple{.form = Expression::Form::kTuple};
    do {
      const bool nested = in_.accept("(");
      tuple.operands.push_back(nested ? targets() : in_.name());
      if (nested) in_.expect(")");
    } while (in_.accept(","));
    return std::move(tuple.operands.size() == 1 ? tuple.operands[0] : tuple);
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) { return Parser(source).run(); }

}  // namespace plait::jinja
