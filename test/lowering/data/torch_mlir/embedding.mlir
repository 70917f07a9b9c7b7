// inputs: 10x12 2x5
#map = affine_map<(d0, d1, d2) -> (d0, d1)>
#map1 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module attributes {torch.debug_module_name = "Embedding"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<10x12xf32>, %arg1: tensor<2x?xi64>) -> tensor<2x?x12xf32> {
    %c1 = arith.constant 1 : index
    %c10 = arith.constant 10 : index
    %c0_i64 = arith.constant 0 : i64
    %dim = tensor.dim %arg1, %c1 : tensor<2x?xi64>
    %0 = tensor.empty(%dim) : tensor<2x?x12xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x?xi64>) outs(%0 : tensor<2x?x12xf32>) {
    ^bb0(%in: i64, %out: f32):
      %2 = arith.index_cast %in : i64 to index
      %3 = linalg.index 2 : index
      %4 = arith.cmpi slt, %2, %c10 : index
      cf.assert %4, "index must be smaller than dim size"
      %5 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %5, "index must be larger or equal to 0"
      %extracted = tensor.extract %arg0[%2, %3] : tensor<10x12xf32>
      linalg.yield %extracted : f32
    } -> tensor<2x?x12xf32>
    return %1 : tensor<2x?x12xf32>
  }
}
