// Extents: polynomials over symbols, floor divisions and minima, in normal form.
//
// This is the twin of rabbet_runtime/extent/. The two simplify and print alike, so an extent
// crosses between them as text and keeps its identity.

#ifndef RABBET_EXTENT_H
#define RABBET_EXTENT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace rabbet {

/// A symbol, or a floor division or a minimum that does not simplify.
struct Atom;

/// The multiples of `divisor` from `least` to `most`, inclusive.
struct Range {
  int64_t least = 0;
  std::optional<int64_t> most;
  int64_t divisor = 1;

  /// Moves the ends to multiples. Returns false if no size lies between them.
  bool normalise();
};

/// A product of atoms, sorted by their text.
struct Monomial {
  std::vector<std::shared_ptr<const Atom>> factors;

  bool operator<(const Monomial &other) const;
  bool operator==(const Monomial &other) const;
};

/// How large an expression is.
struct Measure {
  size_t terms = 0;       // counting a constant that is not 0
  size_t factors = 0;     // in the longest term
  size_t characters = 0;  // in all of the factors
  unsigned depth = 0;     // of divisions and minima within one another
  double weight = 0;      // the sum of the coefficients' magnitudes
  double innerWeight = 0; // the greatest weight of an operand of one of those
};

/// An integer, or an expression over symbols that are each at least 0.
///
/// Arithmetic never fails. A result past the limits is "too large", which spreads as NaN does, and
/// of which nothing can be proved.
class Extent {
public:
  Extent(int64_t value = 0) : constant(value), tooLarge(value == INT64_MIN) {}
  static Extent symbol(llvm::StringRef name, const Range &range = {});

  bool isTooLarge() const { return tooLarge; }
  std::optional<int64_t> asConstant() const;
  /// Gives each symbol's name, and its text if it has a range.
  using SymbolVisitor = llvm::function_ref<void(llvm::StringRef name, llvm::StringRef ranged)>;
  void forEachSymbol(SymbolVisitor visit) const;
  std::string str() const;
  Measure measure() const;

  Extent operator+(const Extent &other) const;
  Extent operator-(const Extent &other) const { return *this + other * -1; }
  Extent operator*(const Extent &other) const;
  /// Gives 0 for a divisor of 0.
  Extent floorDiv(const Extent &divisor) const;
  Extent min(const Extent &other) const;
  Extent max(const Extent &other) const { return *this + other - min(other); }

  bool operator==(const Extent &other) const;
  bool operator!=(const Extent &other) const { return !(*this == other); }
  /// False means "not proved".
  bool provablyAtLeast(const Extent &other) const;
  bool provablyBelow(const Extent &other) const { return other.provablyAtLeast(*this + 1); }

private:
  using Term = std::pair<Monomial, int64_t>;
  struct Division;

  static Extent of(std::shared_ptr<const Atom> atom);
  static Extent compound(bool isMinimum, const Extent &left, const Extent &right);
  void add(const Monomial &monomial, int64_t coefficient);
  Extent limited() const;
  std::vector<Term> sortedTerms() const;
  std::string groupedStr() const;
  Division divide(const Extent &divisor) const;
  std::array<Extent, 2> cases(const std::shared_ptr<const Atom> &minimum) const;
  bool liesBelow(const Extent &bound) const;
  bool isNonNegative(int &steps) const;
  bool isNonNegativeByCases(int &steps) const;

  std::map<Monomial, int64_t> terms; // no coefficient is 0, and no monomial is empty
  int64_t constant;
  bool tooLarge;
};

llvm::hash_code hash_value(const Extent &extent);

using Shape = std::vector<Extent>;
using ShapeRef = llvm::ArrayRef<Extent>;

Extent product(ShapeRef extents);
std::string str(ShapeRef extents);
inline llvm::hash_code hash_value(const Shape &shape) { return llvm::hash_value(str(shape)); }

} // namespace rabbet

#endif // RABBET_EXTENT_H
