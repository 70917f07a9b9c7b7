// RUN: split-file %s %t
// RUN: rabbet-opt %t/met.mlir --split-input-file --verify-diagnostics | FileCheck %s --check-prefix=MET
// RUN: not rabbet-opt %t/unmet.mlir --split-input-file --verify-diagnostics 2>&1 | FileCheck %s

// MET: @fine
// CHECK: unmet.mlir:1:1: error: expected error "never said" was not produced
// CHECK: unmet.mlir:5:3: error: unexpected error: type of return operand

//--- met.mlir
func.func @offset(%x: i32) -> i64 {
  // expected-error @+1 {{type of return operand 0}}
  return %x : i32
}
// -----
func.func @pattern(%x: i32) -> i64 {
  // expected-error-re @below {{operand {{[0-9]+}} ('i32')}}
  return %x : i32
}
// -----
func.func private @twice()  // expected-note {{see existing symbol}}
func.func private @twice()
// expected-error @above {{redefinition}}
// -----
func.func private @fine()

//--- unmet.mlir
// expected-error @+1 {{never said}}
func.func private @fine()
// -----
func.func @silent(%x: i32) -> i64 {
  return %x : i32
}
