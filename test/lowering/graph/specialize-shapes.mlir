// RUN: rabbet-opt %s --rabbet-specialize-shapes=shapes=batch=2 | FileCheck %s
// RUN: not rabbet-opt %s --rabbet-specialize-shapes=shapes=batch=1,seq=2 2>&1 | FileCheck %s --check-prefix=SHORT

!x = tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
// CHECK: @main(%arg0: tensor<2x?xf32, #rabbet.shape<[2, seq]>>)
// CHECK: rabbet.reshape %arg0 {shape = [2 * seq]}
// SHORT: slice.bounds
func.func @main(%x: !x) -> tensor<3xf32> {
  %0 = rabbet.reshape %x {shape = [batch * seq]} : !x
  %1 = rabbet.slice %0 {starts = [0], sizes = [3], strides = [1]} : tensor<?xf32, #rabbet.shape<[batch * seq]>>
  return %1 : tensor<3xf32>
}
