// inputs: 1x6 4x6
#map = affine_map<(d0, d1) -> (d0, d1)>
module attributes {torch.debug_module_name = "DynamicExpand"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<?x6xf32>, %arg1: tensor<?x6xf32>) -> tensor<?x6xf32> {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c0_i64 = arith.constant 0 : i64
    %dim = tensor.dim %arg1, %c0 : tensor<?x6xf32>
    %0 = arith.index_cast %dim : index to i64
    %dim_0 = tensor.dim %arg0, %c0 : tensor<?x6xf32>
    %1 = arith.cmpi slt, %0, %c0_i64 : i64
    %2 = arith.select %1, %dim_0, %dim : index
    %3 = tensor.empty(%2) : tensor<?x6xf32>
    %4 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel"]} outs(%3 : tensor<?x6xf32>) {
    ^bb0(%out: f32):
      %5 = linalg.index 0 : index
      %6 = linalg.index 1 : index
      %7 = arith.cmpi eq, %dim_0, %c1 : index
      %8 = arith.select %7, %c0, %5 : index
      %extracted = tensor.extract %arg0[%8, %6] : tensor<?x6xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x6xf32>
    return %4 : tensor<?x6xf32>
  }
}
