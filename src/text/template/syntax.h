// A parsed template.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/template/builtins.h"
#include "text/template/value.h"

namespace plait::jinja {

struct Expression {
  enum class Form : uint8_t {
    kConstant,     // value
    kName,         // value is the name.
    kCaptured,     // The text of the block that a chain of filters is applied to.
    kList,         // [operands...]
    kTuple,        // (operands...)
    kDict,         // {operands[0]: operands[1], ...}
    kAttribute,    // operands[0].value
    kItem,         // operands[0][operands[1]]
    kSlice,        // operands[0][operands[1]:operands[2]:operands[3]]
    kCall,         // operands[0](operands[1...]); `words` name the last of them.
    kBuiltin,      // A filter or test on operands[0], called likewise. value is its name.
    kSign,         // operands[0] times value, which is 1 or -1.
    kNot,          // not operands[0]
    kAnd,          // operands[0] and operands[1]
    kOr,           // operands[0] or operands[1]
    kCompute,      // operands[0] words[0] operands[1]
    kCompare,      // operands[0] words[0] operands[1] words[1] ...
    kConditional,  // operands[0] if operands[1] else operands[2]
  };

  Form form = Form::kConstant;
  int height = 0;
  Value value;
  std::vector<Expression> operands;
  List words;
  Builtin builtin = nullptr;  // Null if unknown, which is an error only once it is reached.
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Form : uint8_t {
    kPrint,   // {{ expressions[0] }}, and plain text.
    kIf,      // blocks[i] for the first true expressions[i]. A further block is the `else`.
    kFor,     // for target in expressions[0] if expressions[1]: blocks[0], else blocks[1].
    kSet,     // target = expressions[0], which may filter the text of blocks[0].
    kFilter,  // Prints expressions[0], which filters the text of blocks[0].
    kMacro,   // target(the names in expressions[0] = expressions[1...]): blocks[0].
    kWith,    // blocks[0], in a scope of its own where target = expressions[0].
    kBreak,
    kContinue,
  };

  Form form = Form::kPrint;
  int line = 0;
  Expression target;  // A name, a tuple of targets, or a namespace's attribute.
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

// Throws Error, which gives the line.
Block parse(std::string_view source);

}  // namespace plait::jinja
