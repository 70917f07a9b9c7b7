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

struct Atom {
  std::string text;
  std::string name; // empty for a quotient
  Extent dividend, divisor;
  unsigned depth = 0;
  double weight = 0;

  bool isQuotient() const { return name.empty(); }
};

using AtomPointer = std::shared_ptr<const Atom>;

/// `whole * divisor + rest` is the dividend.
struct Extent::Division {
  Extent whole, rest;
};

static Extent tooLargeExtent() { return INT64_MIN; }
static bool textBefore(const AtomPointer &a, const AtomPointer &b) { return a->text < b->text; }
static bool sameText(const AtomPointer &a, const AtomPointer &b) { return a->text == b->text; }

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

Extent Extent::symbol(llvm::StringRef name) {
  return of(std::make_shared<Atom>(Atom{symbolText(name), name.str(), 0, 0}));
}

Extent Extent::quotient(const Extent &dividend, const Extent &divisor) {
  Measure a = dividend.measure(), b = divisor.measure();
  unsigned depth = std::max(a.depth, b.depth) + 1;
  double weight = std::max({a.weight, a.innerWeight, b.weight, b.innerWeight});
  std::string text = dividend.groupedStr() + " floordiv " + divisor.groupedStr();
  return of(std::make_shared<Atom>(Atom{text, "", dividend, divisor, depth, weight}));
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

void Extent::forEachSymbol(llvm::function_ref<void(llvm::StringRef)> visit) const {
  for (const auto &[monomial, coefficient] : terms) {
    for (const AtomPointer &atom : monomial.factors) {
      if (!atom->isQuotient())
        visit(atom->name);
      atom->dividend.forEachSymbol(visit);
      atom->divisor.forEachSymbol(visit);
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
  for (const auto &[monomial, coefficient] : sortedTerms()) {
    std::vector<std::string> factors;
    if (std::abs(coefficient) != 1 || monomial.factors.empty())
      factors.push_back(std::to_string(std::abs(coefficient)));
    bool alone = monomial.factors.size() == 1 && coefficient == 1;
    for (const AtomPointer &atom : monomial.factors)
      factors.push_back(alone || !atom->isQuotient() ? atom->text : "(" + atom->text + ")");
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
  if (terms.size() == 1 && constant == 0 && measure().depth == 0)
    isSimple = terms.begin()->first.factors.size() == 1 && terms.begin()->second == 1;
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
        inner.divisor.terms.empty())
      return whole +
             (inner.dividend + inner.divisor * rest.constant).floorDiv(inner.divisor * divisor);
  }
  return whole + quotient(rest, divisor);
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

/// Replaces quotients, one at a time, by the end of their range that makes the sum smallest.
bool Extent::isNonNegative(int &steps) const {
  if (tooLarge || terms.empty())
    return !tooLarge && constant >= 0;
  if (--steps < 0)
    return false;
  auto atomIsNonNegative = [&](const AtomPointer &atom) {
    return atom->dividend.isNonNegative(steps) && atom->divisor.isNonNegative(steps);
  };
  bool allAdded = constant >= 0 && llvm::all_of(terms, [](auto &term) { return term.second > 0; });
  auto factorsAreNonNegative = [&](auto &term) {
    return llvm::all_of(term.first.factors, atomIsNonNegative);
  };
  if (allAdded && llvm::all_of(terms, factorsAreNonNegative))
    return true;

  // The longest quotient cannot be part of another.
  AtomPointer atom;
  auto rank = [](const AtomPointer &a) {
    return std::pair(a->text.size(), llvm::StringRef(a->text));
  };
  for (const auto &[monomial, coefficient] : terms)
    for (const AtomPointer &factor : monomial.factors)
      if (factor->isQuotient() && (!atom || rank(factor) > rank(atom)))
        atom = factor;
  if (!atom)
    return false;
  for (const auto &[monomial, coefficient] : terms)
    if (llvm::count_if(monomial.factors, [&](auto &factor) { return sameText(factor, atom); }) > 1)
      return false;

  auto [slope, rest] = divide(of(atom));
  bool rising = slope.isNonNegative(steps);
  if (!rising && !(slope * -1).isNonNegative(steps))
    return false;
  if (rising && atomIsNonNegative(atom) && rest.isNonNegative(steps))
    return true;

  // d * (n floordiv d) lies between n - d + 1 and n, and an integer above -1 is at least 0.
  const Extent &n = atom->dividend, &d = atom->divisor;
  Extent worst = rising ? n - d + 1 : n;
  if (d.terms.empty())
    return (slope * worst + d * rest + d - 1).isNonNegative(steps);
  auto [multiple, remainder] = slope.divide(d);
  return remainder == 0 && d.isNonNegative(steps) && (multiple * worst + rest).isNonNegative(steps);
}

} // namespace rabbet
