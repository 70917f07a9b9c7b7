#include "Extent.h"

#include "llvm/ADT/StringExtras.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace rabbet {

// The limits of `op.extent-limit`. They are far above those on a tensor's shape, to leave room for
// the grids and buffer sizes that later phases derive from shapes.
constexpr size_t kMaxTerms = 1024;
constexpr size_t kMaxFactors = 64;
constexpr size_t kMaxText = 1 << 20;
constexpr unsigned kMaxDepth = 24;
// A proof branches, so it is cut off. Extents of real models need a few dozen steps.
constexpr int kProofSteps = 400;
constexpr size_t kMaxMinima = 6; // in one step of a proof, which each of them splits in two
constexpr int64_t kLargestSize = int64_t(1) << 47;

struct Atom {
  enum Kind { Symbol, Quotient, Minimum } kind;
  std::string text;
  std::string name; // of a symbol
  Range range;      // of a symbol
  Extent left, right;
  unsigned depth = 0;
  double weight = 0;
  std::string whole; // for a symbol over its own divisor, that symbol's text

  bool isQuotient() const { return kind == Quotient; }
  bool hasRange() const { return range.least || range.most || range.divisor != 1; }
};

using AtomPointer = std::shared_ptr<const Atom>;

/// `whole * divisor + rest` is the dividend.
struct Extent::Division {
  Extent whole, rest;
};

static Extent tooLargeExtent() { return INT64_MIN; }
static bool textBefore(const AtomPointer &a, const AtomPointer &b) { return a->text < b->text; }
static bool sameText(const AtomPointer &a, const AtomPointer &b) { return a->text == b->text; }

/// The order in which a proof replaces atoms. The longest cannot be part of another.
static bool replacedBefore(const AtomPointer &a, const AtomPointer &b) {
  auto rank = [](const AtomPointer &atom) {
    return std::tuple(atom->kind != Atom::Symbol, atom->text.size(), llvm::StringRef(atom->text));
  };
  return rank(a) > rank(b);
}

bool Monomial::operator<(const Monomial &other) const {
  return std::lexicographical_compare(factors.begin(), factors.end(), other.factors.begin(),
                                      other.factors.end(), textBefore);
}

bool Monomial::operator==(const Monomial &other) const {
  return std::equal(factors.begin(), factors.end(), other.factors.begin(), other.factors.end(),
                    sameText);
}

//===--- Construction -----------------------------------------------------------------------===//

static std::string symbolText(llvm::StringRef name) {
  auto isWordCharacter = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  if (!llvm::isDigit(name.front()) && llvm::all_of(name, isWordCharacter) && name != "floordiv")
    return name.str();
  std::string text = "\"";
  for (char c : name) {
    if (llvm::isPrint(c) && c != '"' && c != '\\')
      text += c;
    else
      text += "\\" + llvm::toHex(llvm::StringRef(&c, 1));
  }
  return text + '"';
}

bool Range::normalise() {
  for (int64_t number : {least, most.value_or(0), divisor})
    if (number < 0 || number > kLargestSize || divisor == 0)
      return false;
  least = (least + divisor - 1) / divisor * divisor;
  if (most)
    *most -= *most % divisor;
  return least <= most.value_or(least);
}

static std::string rangeText(const Range &range) {
  std::vector<std::string> parts;
  if (range.least)
    parts.push_back("from " + std::to_string(range.least));
  if (range.most)
    parts.push_back("to " + std::to_string(*range.most));
  if (range.divisor != 1)
    parts.push_back("by " + std::to_string(range.divisor));
  return parts.empty() ? "" : "[" + llvm::join(parts, " ") + "]";
}

Extent Extent::symbol(llvm::StringRef name, const Range &range) {
  auto atom = std::make_shared<Atom>();
  atom->kind = Atom::Symbol;
  atom->text = symbolText(name) + rangeText(range);
  atom->name = name;
  atom->range = range;
  // A multiple of 8 is 8 * (n floordiv 8), so whatever looks at coefficients sees its divisor.
  return range.divisor == 1 ? of(atom) : compound(false, of(atom), range.divisor) * range.divisor;
}

Extent Extent::compound(bool isMinimum, const Extent &left, const Extent &right) {
  Measure a = left.measure(), b = right.measure();
  auto atom = std::make_shared<Atom>();
  atom->kind = isMinimum ? Atom::Minimum : Atom::Quotient;
  atom->text = isMinimum ? "min(" + left.str() + ", " + right.str() + ")"
                         : left.groupedStr() + " floordiv " + right.groupedStr();
  atom->left = left;
  atom->right = right;
  atom->depth = std::max(a.depth, b.depth) + 1;
  atom->weight = std::max({a.weight, a.innerWeight, b.weight, b.innerWeight});
  if (!isMinimum && !left.terms.empty()) {
    const AtomPointer &first = left.terms.begin()->first.factors.front();
    if (right == first->range.divisor && left == of(first))
      atom->whole = first->text;
  }
  return of(atom);
}

Extent Extent::of(AtomPointer atom) {
  Extent result;
  result.add(Monomial{{std::move(atom)}}, 1);
  return result.limited();
}

void Extent::add(const Monomial &monomial, int64_t coefficient) {
  int64_t &sum = monomial.factors.empty() ? constant : terms[monomial];
  tooLarge |= __builtin_add_overflow(sum, coefficient, &sum) || sum == INT64_MIN;
  if (sum == 0)
    terms.erase(monomial);
}

Extent Extent::limited() const {
  Measure size = measure();
  bool fits = !tooLarge && size.terms <= kMaxTerms && size.factors <= kMaxFactors &&
              size.characters <= kMaxText && size.depth <= kMaxDepth;
  return fits ? *this : tooLargeExtent();
}

//===--- Inspection -------------------------------------------------------------------------===//

std::optional<int64_t> Extent::asConstant() const {
  return terms.empty() && !tooLarge ? std::optional(constant) : std::nullopt;
}

bool Extent::operator==(const Extent &other) const {
  return !tooLarge && !other.tooLarge && constant == other.constant && terms == other.terms;
}

void Extent::forEachSymbol(SymbolVisitor visit) const {
  for (const auto &[monomial, coefficient] : terms) {
    for (const AtomPointer &atom : monomial.factors) {
      if (atom->kind == Atom::Symbol)
        visit(atom->name, atom->hasRange() ? llvm::StringRef(atom->text) : "");
      atom->left.forEachSymbol(visit);
      atom->right.forEachSymbol(visit);
    }
  }
}

Measure Extent::measure() const {
  Measure size;
  size.terms = terms.size() + (constant != 0);
  size.weight = std::abs(double(constant));
  for (const auto &[monomial, coefficient] : terms) {
    size.factors = std::max(size.factors, monomial.factors.size());
    size.weight += std::abs(double(coefficient));
    for (const AtomPointer &atom : monomial.factors) {
      size.characters += atom->text.size();
      size.depth = std::max(size.depth, atom->depth);
      size.innerWeight = std::max(size.innerWeight, atom->weight);
    }
  }
  return size;
}

/// The terms in printing order: added before subtracted, the constant last.
std::vector<Extent::Term> Extent::sortedTerms() const {
  std::vector<Term> sorted;
  for (bool negative : {false, true})
    for (const auto &term : terms)
      if ((term.second < 0) == negative)
        sorted.push_back(term);
  if (constant)
    sorted.push_back({Monomial(), constant});
  return sorted;
}

std::string Extent::str() const {
  if (tooLarge)
    return "<too large>";
  if (terms.empty())
    return std::to_string(constant);
  std::string text;
  for (auto &[monomial, coefficient] : sortedTerms()) {
    std::vector<std::string> factors;
    bool alone = monomial.factors.size() == 1 && coefficient == 1;
    for (const AtomPointer &atom : monomial.factors) {
      if (!atom->isQuotient() || alone) {
        factors.push_back(atom->text);
      } else if (!atom->whole.empty() && coefficient % atom->right.constant == 0) {
        coefficient /= atom->right.constant;
        factors.push_back(atom->whole);
      } else {
        factors.push_back("(" + atom->text + ")");
      }
    }
    if (std::abs(coefficient) != 1 || factors.empty())
      factors.insert(factors.begin(), std::to_string(std::abs(coefficient)));
    if (coefficient < 0)
      text += text.empty() ? "-" : " - ";
    else if (!text.empty())
      text += " + ";
    text += llvm::join(factors, " * ");
  }
  return text;
}

std::string Extent::groupedStr() const {
  bool isSimple = terms.empty() && constant >= 0;
  if (terms.size() == 1 && constant == 0 && terms.begin()->first.factors.size() == 1) {
    const Atom &atom = *terms.begin()->first.factors.front();
    int64_t coefficient = terms.begin()->second;
    isSimple = atom.whole.empty() ? atom.kind == Atom::Symbol && coefficient == 1
                                  : atom.right == coefficient;
  }
  return isSimple ? str() : "(" + str() + ")";
}

llvm::hash_code hash_value(const Extent &extent) { return llvm::hash_value(extent.str()); }

std::string str(ShapeRef extents) {
  std::vector<std::string> texts;
  for (const Extent &extent : extents)
    texts.push_back(extent.str());
  return "[" + llvm::join(texts, ", ") + "]";
}

//===--- Arithmetic -------------------------------------------------------------------------===//

Extent Extent::operator+(const Extent &other) const {
  if (tooLarge || other.tooLarge)
    return tooLargeExtent();
  Extent sum = *this;
  sum.add(Monomial(), other.constant);
  for (const auto &[monomial, coefficient] : other.terms)
    sum.add(monomial, coefficient);
  return sum.limited();
}

Extent Extent::operator*(const Extent &other) const {
  if (tooLarge || other.tooLarge)
    return tooLargeExtent();
  Extent result;
  std::vector<Term> rightTerms = other.sortedTerms();
  for (const auto &[left, a] : sortedTerms()) {
    for (const auto &[right, b] : rightTerms) {
      Monomial monomial;
      std::merge(left.factors.begin(), left.factors.end(), right.factors.begin(),
                 right.factors.end(), std::back_inserter(monomial.factors), textBefore);
      int64_t coefficient;
      if (__builtin_mul_overflow(a, b, &coefficient) || result.terms.size() > 2 * kMaxTerms)
        return tooLargeExtent();
      result.add(monomial, coefficient);
    }
  }
  return result.limited();
}

Extent product(ShapeRef extents) {
  if (llvm::is_contained(extents, 0))
    return 0;
  Extent result = 1;
  for (const Extent &extent : extents)
    result = result * extent;
  return result;
}

static int64_t floorDivide(int64_t a, int64_t b) { return a / b - (a % b && (a < 0) != (b < 0)); }

/// Splits off the evident multiples of `divisor`, which is not 0.
Extent::Division Extent::divide(const Extent &divisor) const {
  if (tooLarge || divisor.tooLarge)
    return {tooLargeExtent(), tooLargeExtent()};
  // Highest degree, then first by name: an order in which long division must end.
  Term lead(Monomial(), divisor.constant);
  for (const auto &term : divisor.terms)
    if (term.first.factors.size() > lead.first.factors.size())
      lead = term;

  Extent whole;
  std::vector<Term> ownTerms = sortedTerms();
  const auto &removed = lead.first.factors;
  for (const auto &[monomial, coefficient] : ownTerms) {
    const auto &factors = monomial.factors;
    Monomial remaining;
    std::set_difference(factors.begin(), factors.end(), removed.begin(), removed.end(),
                        std::back_inserter(remaining.factors), textBefore);
    bool hasLead = remaining.factors.size() + removed.size() == factors.size();
    if (hasLead && (coefficient % lead.second == 0 || factors.empty()))
      whole.add(remaining, floorDivide(coefficient, lead.second));
  }
  Extent rest = *this - whole * divisor;
  if (!divisor.terms.empty() && rest.sortedTerms().size() > ownTerms.size())
    return {0, *this};
  return {whole, rest};
}

Extent Extent::floorDiv(const Extent &divisor) const {
  if (tooLarge || divisor.tooLarge)
    return tooLargeExtent();
  if (divisor == 0 || *this == 0)
    return 0;
  if (terms.empty() && divisor.terms.empty())
    return floorDivide(constant, divisor.constant);
  if (divisor.terms.empty() && divisor.constant < 0)
    return (*this * -1).floorDiv(divisor * -1);
  auto [whole, rest] = divide(divisor);
  if (rest.tooLarge)
    return rest;
  if (rest == 0 || rest.liesBelow(divisor))
    return whole;
  if (whole != 0 && !divisor.terms.empty()) // long division takes several steps
    return whole + rest.floorDiv(divisor);

  // (g * p + s) floordiv (g * d) is p floordiv d when 0 <= s < g.
  int64_t content = 0;
  for (const auto &[monomial, coefficient] : divisor.sortedTerms())
    content = std::gcd(content, coefficient);
  std::set<int64_t, std::greater<>> commonFactors;
  for (const auto &[monomial, coefficient] : rest.sortedTerms())
    commonFactors.insert(std::gcd(content, coefficient));
  commonFactors.erase(1);
  for (int64_t g : commonFactors) {
    auto [p, s] = rest.divide(g);
    if (s.liesBelow(g))
      return whole + p.floorDiv(divisor.divide(g).whole);
  }

  // (n floordiv a + k) floordiv b is (n + k * a) floordiv (a * b).
  if (divisor.terms.empty() && rest.terms.size() == 1) {
    const auto &[monomial, coefficient] = *rest.terms.begin();
    const Atom &inner = *monomial.factors.front();
    if (coefficient == 1 && monomial.factors.size() == 1 && inner.isQuotient() &&
        inner.right.terms.empty())
      return whole +
             (inner.left + inner.right * rest.constant).floorDiv(inner.right * divisor);
  }
  return whole + compound(false, rest, divisor);
}

Extent Extent::min(const Extent &other) const {
  Extent excess = *this - other;
  if (excess.tooLarge)
    return excess;

  // What the two have in common comes out, so only their difference decides the atom.
  int64_t scale = 0;
  for (const auto &[monomial, coefficient] : excess.sortedTerms())
    scale = std::gcd(scale, coefficient);
  Extent p, q;
  for (const auto &[monomial, coefficient] : excess.sortedTerms())
    (coefficient > 0 ? p : q).add(monomial, std::abs(coefficient) / scale);
  if (p.provablyAtLeast(q))
    return other;
  if (q.provablyAtLeast(p))
    return *this;
  Extent common = *this - p * scale;
  if (std::pair(q.terms.empty(), q.str()) < std::pair(p.terms.empty(), p.str()))
    std::swap(p, q);

  // min(min(x, y) + r, q) is min(x + r, q) if y + r >= q.
  for (auto [side, rival] : {std::pair(&p, &q), std::pair(&q, &p)}) {
    for (const auto &[monomial, coefficient] : side->terms) {
      if (monomial.factors.size() != 1 || monomial.factors.front()->kind != Atom::Minimum)
        continue;
      std::array<Extent, 2> both = side->cases(monomial.factors.front());
      bool rising = side->divide(of(monomial.factors.front())).whole.provablyAtLeast(0);
      for (int kept : {0, 1})
        if (rising && both[1 - kept].provablyAtLeast(*rival))
          return common + both[kept].min(*rival) * scale;
    }
  }
  return common + compound(true, p, q) * scale;
}

/// The extent with each operand of `minimum` in turn in its place, once in each term.
std::array<Extent, 2> Extent::cases(const AtomPointer &minimum) const {
  auto [slope, rest] = divide(of(minimum));
  return {slope * minimum->left + rest, slope * minimum->right + rest};
}

//===--- Proofs -----------------------------------------------------------------------------===//

bool Extent::provablyAtLeast(const Extent &other) const {
  if (asConstant() && other.asConstant())
    return constant >= other.constant;
  int steps = kProofSteps;
  return (*this - other).isNonNegative(steps);
}

/// Whether `0 <= *this < bound`, provably.
bool Extent::liesBelow(const Extent &bound) const {
  return provablyAtLeast(0) && provablyBelow(bound);
}

/// Replaces atoms, one at a time, by the end of their range that makes the sum smallest.
bool Extent::isNonNegative(int &steps) const {
  if (tooLarge || terms.empty())
    return !tooLarge && constant >= 0;
  if (--steps < 0)
    return false;
  auto atomIsNonNegative = [&](const AtomPointer &atom) {
    return atom->left.isNonNegative(steps) && atom->right.isNonNegative(steps);
  };
  bool allAdded = constant >= 0 && llvm::all_of(terms, [](auto &term) { return term.second > 0; });
  auto factorsAreNonNegative = [&](auto &term) {
    return llvm::all_of(term.first.factors, atomIsNonNegative);
  };
  if (allAdded && llvm::all_of(terms, factorsAreNonNegative))
    return true;

  AtomPointer atom;
  for (const auto &[monomial, coefficient] : terms)
    for (const AtomPointer &factor : monomial.factors)
      if (factor->kind != Atom::Symbol || factor->hasRange())
        atom = !atom || replacedBefore(factor, atom) ? factor : atom;
  if (!atom)
    return false;
  if (atom->kind == Atom::Minimum)
    return isNonNegativeByCases(steps);
  for (const auto &[monomial, coefficient] : terms)
    if (llvm::count_if(monomial.factors, [&](auto &factor) { return sameText(factor, atom); }) > 1)
      return false;

  auto [slope, rest] = divide(of(atom));
  bool rising = slope.isNonNegative(steps);
  if (!rising && !(slope * -1).isNonNegative(steps))
    return false;
  if (rising && atomIsNonNegative(atom) && rest.isNonNegative(steps))
    return true;
  if (atom->kind == Atom::Symbol) {
    std::optional<int64_t> end = rising ? atom->range.least : atom->range.most;
    return end && (slope * *end + rest).isNonNegative(steps);
  }

  // d * (n floordiv d) lies between n - d + 1 and n, and an integer above -1 is at least 0.
  const Extent &n = atom->left, &d = atom->right;
  Extent worst = rising && atom->whole.empty() ? n - d + 1 : n;
  if (d.terms.empty())
    return (slope * worst + d * rest + d - 1).isNonNegative(steps);
  auto [multiple, remainder] = slope.divide(d);
  return remainder == 0 && d.isNonNegative(steps) && (multiple * worst + rest).isNonNegative(steps);
}

/// A minimum equals one of its operands, and exceeds neither.
bool Extent::isNonNegativeByCases(int &steps) const {
  std::set<AtomPointer, decltype(&replacedBefore)> minima(replacedBefore);
  for (const auto &[monomial, coefficient] : terms)
    for (const AtomPointer &factor : monomial.factors)
      if (factor->kind == Atom::Minimum)
        minima.insert(factor);
  if (minima.size() > kMaxMinima)
    return false;
  auto holds = [&](const Extent &extent) { return extent.isNonNegative(steps); };
  for (const AtomPointer &atom : minima)
    if (!holds(divide(of(atom)).whole * -1))
      return llvm::all_of(cases(atom), holds);
  // Those that are subtracted come last, since each case above may need another of their operands.
  return llvm::any_of(cases(*minima.begin()), holds);
}

} // namespace rabbet
