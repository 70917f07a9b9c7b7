// inputs: 6x8 6x3
#map = affine_map<(d0, d1) -> (d0, d1)>
module attributes {torch.debug_module_name = "SliceScatterAndFlip"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<6x8xf32>, %arg1: tensor<6x3xf32>) -> tensor<6x8xf32> {
    %c5 = arith.constant 5 : index
    %cst = arith.constant 0.000000e+00 : f32
    %inserted_slice = tensor.insert_slice %arg1 into %arg0[0, 1] [6, 3] [1, 3] : tensor<6x3xf32> into tensor<6x8xf32>
    %0 = tensor.empty() : tensor<6x8xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<6x8xf32>) -> tensor<6x8xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%inserted_slice : tensor<6x8xf32>) outs(%1 : tensor<6x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %3 = linalg.index 0 : index
      %4 = linalg.index 1 : index
      %5 = arith.subi %c5, %3 : index
      %extracted = tensor.extract %inserted_slice[%5, %4] : tensor<6x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<6x8xf32>
    return %2 : tensor<6x8xf32>
  }
}
