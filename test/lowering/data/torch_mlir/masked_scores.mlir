// inputs: 2x7x16 2x16x7
#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1, d2) -> (d1, d2)>
#map2 = affine_map<(d0, d1, d2) -> ()>
#map3 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module attributes {torch.debug_module_name = "MaskedScores"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<2x7x16xf32>, %arg1: tensor<2x16x7xf32>) -> tensor<2x7x7xf32> {
    %cst = arith.constant dense<-1.000000e+04> : tensor<f32>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant 4.000000e+00 : f32
    %0 = tensor.empty() : tensor<2x7x7xf32>
    %1 = linalg.fill ins(%cst_0 : f32) outs(%0 : tensor<2x7x7xf32>) -> tensor<2x7x7xf32>
    %2 = linalg.batch_matmul ins(%arg0, %arg1 : tensor<2x7x16xf32>, tensor<2x16x7xf32>) outs(%1 : tensor<2x7x7xf32>) -> tensor<2x7x7xf32>
    %3 = tensor.empty() : tensor<7x7xi1>
    %4 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel"]} outs(%3 : tensor<7x7xi1>) {
    ^bb0(%out: i1):
      %6 = linalg.index 0 : index
      %7 = arith.index_cast %6 : index to i64
      %8 = linalg.index 1 : index
      %9 = arith.index_cast %8 : index to i64
      %10 = arith.cmpi sgt, %9, %7 : i64
      linalg.yield %10 : i1
    } -> tensor<7x7xi1>
    %5 = linalg.generic {indexing_maps = [#map1, #map2, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4, %cst, %2 : tensor<7x7xi1>, tensor<f32>, tensor<2x7x7xf32>) outs(%0 : tensor<2x7x7xf32>) {
    ^bb0(%in: i1, %in_2: f32, %in_3: f32, %out: f32):
      %6 = arith.divf %in_3, %cst_1 : f32
      %7 = arith.select %in, %in_2, %6 : f32
      linalg.yield %7 : f32
    } -> tensor<2x7x7xf32>
    return %5 : tensor<2x7x7xf32>
  }
}
