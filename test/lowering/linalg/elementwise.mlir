// RUN: rabbet-opt %s --convert-rabbet-to-linalg | FileCheck %s

// CHECK-LABEL: @each_op_is_one_tagged_generic
// CHECK: %[[EMPTY:.*]] = tensor.empty()
// CHECK: %[[FIRST:.*]] = linalg.generic {{.*}} ins(%arg0, %arg1 : {{.*}} outs(%[[EMPTY]] {{.*}}rabbet.op = "add"
// CHECK: linalg.generic {{.*}} ins(%[[FIRST]], %arg0 : {{.*}} outs(%[[EMPTY]] {{.*}}rabbet.op = "add"
// CHECK: arith.addf
func.func @each_op_is_one_tagged_generic(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %0 = rabbet.add %x, %y : tensor<4xf32>
  %1 = rabbet.add %0, %x : tensor<4xf32>
  return %1 : tensor<4xf32>
}

// CHECK-LABEL: @halves_are_computed_in_f32
// CHECK: arith.extf
// CHECK-NEXT: math.exp %{{.*}} : f32
// CHECK-NEXT: arith.truncf %{{.*}} : f32 to bf16
func.func @halves_are_computed_in_f32(%x: tensor<bf16>) -> tensor<bf16> {
  %0 = rabbet.exp %x : tensor<bf16>
  return %0 : tensor<bf16>
}

!n = tensor<?xui8, #rabbet.shape<[n]>>
// CHECK-LABEL: @unsigned_and_symbolic_types_stay
// CHECK: %[[N:.*]] = rabbet.dim {{.*}}n
// CHECK: tensor.empty(%[[N]]) : tensor<?xui8, #rabbet.shape<[n]>>
// CHECK: unrealized_conversion_cast %{{.*}} : ui8 to i8
// CHECK: arith.maxui
// CHECK: unrealized_conversion_cast %{{.*}} : i8 to ui8
func.func @unsigned_and_symbolic_types_stay(%x: !n, %y: !n) -> !n {
  %0 = rabbet.max %x, %y : !n
  return %0 : !n
}

// CHECK-LABEL: @division_never_traps
// CHECK: %[[DIVISOR:.*]] = arith.select
// CHECK-NEXT: arith.divsi %in, %[[DIVISOR]]
func.func @division_never_traps(%x: tensor<4xi32>, %y: tensor<4xi32>) -> tensor<4xi32> {
  %0 = rabbet.div %x, %y : tensor<4xi32>
  return %0 : tensor<4xi32>
}

// CHECK-LABEL: @shift_count_is_masked
// CHECK: arith.cmpi ult
// CHECK: %[[COUNT:.*]] = arith.andi
// CHECK-NEXT: arith.shli %in, %[[COUNT]]
func.func @shift_count_is_masked(%x: tensor<4xi32>, %y: tensor<4xi32>) -> tensor<4xi32> {
  %0 = rabbet.shift_left %x, %y : tensor<4xi32>
  return %0 : tensor<4xi32>
}

// CHECK-LABEL: @float_to_integer_sees_only_values_in_range
// CHECK: %[[SAFE:.*]] = arith.select
// CHECK-NEXT: arith.fptosi %[[SAFE]]
func.func @float_to_integer_sees_only_values_in_range(%x: tensor<4xf32>) -> tensor<4xi32> {
  %0 = rabbet.cast %x {dtype = i32} : tensor<4xf32>
  return %0 : tensor<4xi32>
}

// CHECK-LABEL: @predicates_are_not_confused
// CHECK: arith.cmpf une
// CHECK: arith.cmpf olt
// CHECK: arith.cmpi ult
func.func @predicates_are_not_confused(%x: tensor<f32>, %y: tensor<f32>) -> tensor<i1> {
  %0 = rabbet.compare %x, %y {predicate = "ne"} : tensor<f32>
  %1 = rabbet.compare %x, %y {predicate = "lt"} : tensor<f32>
  %2 = rabbet.compare %0, %1 {predicate = "lt"} : tensor<i1>
  return %2 : tensor<i1>
}
