// RUN: rabbet-opt %s --split-input-file --rabbet-declare-state --rabbet-update-state-in-place | FileCheck %s

// An append writes the rows behind the state, and its reader gets a view of the buffer.
// CHECK: rabbet.state {axis = 1 : i64, buffer = 2 : i64, input = 0 : i64, output = 0 : i64, shape = #rabbet.shape<[2, n + 1, 8]>}
// CHECK-LABEL: @append
// CHECK-NOT:  rabbet.concat
// CHECK:      %[[NEXT:.*]] = rabbet.scatter %arg2, {{.*}}disjoint = true
// CHECK:      rabbet.slice %[[NEXT]] {sizes = [2 * n + 2, 8]
// CHECK:      return %[[NEXT]],
!past = tensor<2x?x8xf32, #rabbet.shape<[2, n, 8]>>
!present = tensor<2x?x8xf32, #rabbet.shape<[2, n + 1, 8]>>
func.func @append(%past: !past {rabbet.name = "past"}, %x: tensor<2x1x8xf32>)
    -> (!present {rabbet.name = "present"}, !present) {
  %0 = rabbet.concat %past, %x {axis = 1} : (!past, tensor<2x1x8xf32>) -> !present
  %1 = rabbet.exp %0 : !present
  return %0, %1 : !present, !present
}

// -----

// To prepend moves every element.
// CHECK: rabbet.state {input = 0 : i64, output = 0 : i64}
// CHECK-LABEL: @prepend
// CHECK:      rabbet.concat
!past = tensor<?xf32, #rabbet.shape<[n]>>
!present = tensor<?xf32, #rabbet.shape<[n + 1]>>
func.func @prepend(%past: !past {rabbet.name = "past_key_values.0"}, %x: tensor<1xf32>)
    -> (!present {rabbet.name = "present.0"}) {
  %0 = rabbet.concat %x, %past {axis = 0} : (tensor<1xf32>, !past) -> !present
  return %0 : !present
}
