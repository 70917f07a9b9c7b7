// RUN: rabbet-opt %s --rabbet-inline-calls | FileCheck %s --implicit-check-not=call
// RUN: not rabbet-opt %s --rabbet-inline-calls=max-ops=8 2>&1 | FileCheck %s --check-prefix=LIMIT

// LIMIT: more than 8 ops

func.func private @total(%size: tensor<i64>) -> tensor<i64> {
  rabbet.bind %size {symbol = "count"} : tensor<i64>
  %0 = rabbet.extent {value = count + 1}
  return %0 : tensor<i64>
}

func.func private @twice(%x: tensor<i64>) -> tensor<i64> {
  %0 = func.call @total(%x) : (tensor<i64>) -> tensor<i64>
  %1 = func.call @total(%0) : (tensor<i64>) -> tensor<i64>
  return %1 : tensor<i64>
}

// Each copy binds a symbol of its own.
// CHECK-NOT: private
// CHECK: rabbet.bind %arg0 {symbol = "count"}
// CHECK: %[[FIRST:.*]] = rabbet.extent {value = count + 1}
// CHECK: rabbet.bind %[[FIRST]] {symbol = "size0"}
// CHECK: rabbet.extent {value = size0 + 1}
func.func @main(%x: tensor<i64>) -> tensor<i64> {
  %0 = func.call @twice(%x) : (tensor<i64>) -> tensor<i64>
  return %0 : tensor<i64>
}
