module attributes {rabbet.phase = "vector"} {
  func.func private @add_0(tensor<4xf32>) -> tensor<4xf32> attributes {rabbet.extents = #rabbet.shape<[]>, rabbet.flops = #rabbet.extent<0>, rabbet.grid = #rabbet.shape<[1]>, rabbet.scratch = #rabbet.extent<0>}
  func.func @double(%arg0: tensor<4xf32> {rabbet.name = "x"}) -> (tensor<4xf32> {rabbet.name = "y"}) {
    %0 = call @add_0(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
    return %0 : tensor<4xf32>
  }
  module attributes {rabbet.arch = "haswell"} {
    func.func @add_0(%arg0: memref<4xf32> {llvm.noalias}, %arg1: memref<4xf32> {llvm.noalias}, %arg2: index, %arg3: memref<i8> {llvm.noalias}) {
      %c0 = arith.constant 0 : index
      %c0_0 = arith.constant 0 : index
      %0 = vector.load %arg0[%c0_0] {alignment = 4 : i64} : memref<4xf32>, vector<4xf32>
      %1 = arith.addf %0, %0 : vector<4xf32>
      %c0_1 = arith.constant 0 : index
      vector.store %1, %arg1[%c0_1] {alignment = 4 : i64} : memref<4xf32>, vector<4xf32>
      return
    }
  }
}
